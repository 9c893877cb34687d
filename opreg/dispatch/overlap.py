"""Whether strided tensors share bytes, decided exactly.

Two tensors overlap if some whole multiples of their strides add up to the gap between their pointers. Taken from
the largest stride down, real views leave one or two candidates at each step. Only contrived ones exhaust the
search, and for those the answer is None.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

SEARCH_STEPS = 10_000

Term = tuple[int, int, int]  # a stride in bytes, and the lowest and highest multiple of it


class Footprint(NamedTuple):
    """The bytes of a tensor that is not empty, relative to its pointer."""

    dims: tuple[tuple[int, int], ...]  # (stride in bytes, size) for the element's bytes and each dim above size 1

    @staticmethod
    def of(tensor: Tensor) -> "Footprint":
        item = tensor.element_size()
        dims = [(stride * item, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
        return Footprint(((1, item), *dims))

    @property
    def span(self) -> int:
        return 1 + sum(stride * (size - 1) for stride, size in self.dims)

    def overlaps(self, other: "Footprint", gap: int) -> bool | None:
        """Whether this shares a byte with `other`, whose pointer is `gap` bytes higher."""
        mine = [(stride, 0, size - 1) for stride, size in self.dims]
        theirs = [(stride, 1 - size, 0) for stride, size in other.dims]
        return _reachable(mine + theirs, gap)

    def overlaps_itself(self) -> bool | None:
        """Whether two different elements share a byte."""
        smaller: list[Term] = []
        reach, verdict = 0, False
        for stride, size in sorted(self.dims):
            if stride <= reach:  # else one step along this dimension clears all the smaller ones
                found = stride == 0 or _reachable([(stride, 1, size - 1), *smaller], 0)
                if found:
                    return True
                verdict = verdict or found is None
            smaller.append((stride, 1 - size, size - 1))
            reach += stride * (size - 1)
        return None if verdict else False


def _reachable(terms: Iterable[Term], target: int) -> bool | None:
    merged: dict[int, tuple[int, int]] = {}
    for stride, low, high in terms:
        if stride:
            before = merged.get(stride, (0, 0))
            merged[stride] = before[0] + low, before[1] + high

    # Each level also knows the least and the most that the levels after it can add.
    levels: list[tuple[int, int, int, int, int]] = []
    least = most = 0
    for stride, (low, high) in sorted(merged.items()):
        levels.insert(0, (stride, low, high, least, most))
        least, most = least + stride * low, most + stride * high

    pending, steps = [(0, target)], 0
    while pending:
        depth, rest = pending.pop()
        if depth == len(levels):
            return True  # the last level's bounds leave a rest of zero
        stride, low, high, least, most = levels[depth]
        multiples = range(max(low, -((most - rest) // stride)), min(high, (rest - least) // stride) + 1)
        if multiples and all(level[0] == 1 for level in levels[depth + 1 :]):
            return True  # single bytes can make up any rest within the bounds
        steps += len(multiples)
        if steps > SEARCH_STEPS:
            return None
        pending += [(depth + 1, rest - stride * multiple) for multiple in multiples]
    return False
