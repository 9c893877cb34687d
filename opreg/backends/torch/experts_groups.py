"""Two ways to bring each expert's pairs together, for the fallback of `moe_experts`.

Where it can, the fallback reads the routing on the host and takes one expert at a time. A tracer or a CUDA graph cannot
wait for the routing. They get a single group, which is a batch of padded blocks whose shape is known in advance.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.accelerator import is_capturing
from opreg.backends.torch.varlen import has_values
from opreg.problems.experts import Experts

MOST_COPIED = 1 << 22  # elements of gate_up. Up to here, copying the matrices costs less than waiting for the GPU


class Groups:
    """A stable sort of the pairs by expert. Those without one come last.

    A pair's row is moved, and never added to another's, so that gradients do not depend on the order of atomic sums.
    """

    slots: Tensor  # each pair's row among the groups' rows. A pair without an expert gets the one after the last

    def __init__(self, problem: Experts) -> None:
        experts, count = problem.experts, problem.expert_count
        self.shape, self.count = experts.shape, count
        self.routed = (experts >= 0) & (experts < count)
        self.keys = experts.long().where(self.routed, count).reshape(-1)
        self.order = self.keys.argsort(stable=True)
        self.ranks = self.order.argsort()
        self.sizes = self.keys.new_zeros(count + 1).scatter_add(0, self.keys, torch.ones_like(self.keys))[:count]

    def rows(self, x: Tensor) -> Sequence[Tensor]:
        """Each group's rows of `x`, which is `[T, K, C]` or `[T, 1, C]`."""
        return self._rows(x.expand(*self.shape, x.shape[2]).reshape(self.keys.shape[0], x.shape[2]))

    def by_pair(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `rows`, with zeros for the pairs that have no expert."""
        width = parts[0].shape[-1]
        rows = [x if x.ndim == 2 else x.reshape(x.shape[0] * x.shape[1], width) for x in parts]
        return torch.cat([*rows, rows[0].new_zeros(1, width)]).index_select(0, self.slots).reshape(*self.shape, width)

    def _rows(self, x: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def own(self, parameter: Tensor) -> Sequence[Tensor]:
        """Each group's part of a tensor that has an entry for each expert."""
        raise NotImplementedError

    def by_expert(self, parts: Sequence[Tensor]) -> Tensor:
        """The gradient of `own`."""
        raise NotImplementedError

    def without_padding(self, x: Tensor) -> Tensor:
        """A group's rows, with zeros in those that stand for no pair."""
        return x


class OneByOne(Groups):
    """A group for each expert that has a pair."""

    def __init__(self, problem: Experts) -> None:
        super().__init__(problem)
        sizes = self.sizes.tolist()
        self.used = [expert for expert, size in enumerate(sizes) if size] or [0]
        self.lengths = [sizes[expert] for expert in self.used]
        self.slots = self.ranks.clamp(max=sum(sizes))

    def _rows(self, x: Tensor) -> Sequence[Tensor]:
        return x.index_select(0, self.order[: sum(self.lengths)]).split(self.lengths)

    def own(self, parameter: Tensor) -> Sequence[Tensor]:
        each = parameter.unbind()  # the backward of each `parameter[expert]` would fill a whole tensor
        return [each[expert] for expert in self.used]

    def by_expert(self, parts: Sequence[Tensor]) -> Tensor:
        found, zeros = dict(zip(self.used, parts)), torch.zeros_like(parts[0])
        return torch.stack([found.get(expert, zeros) for expert in range(self.count)])


class Blocks(Groups):
    """One group, of blocks that each belong to one expert.

    A block is longer than the mean number of an expert's pairs. So fewer than E blocks are full, and at most E are not.
    """

    def __init__(self, problem: Experts) -> None:
        super().__init__(problem)
        pairs, count, device = problem.pairs, self.count, self.keys.device
        length = pairs // max(count, 1) + 2  # never 1, which a tracer would treat as a special case
        blocks = min(pairs, 2 * count)
        spans = (self.sizes + length - 1) // length
        ends = spans.cumsum(0)
        self.owners = (torch.arange(blocks, device=device)[:, None] >= ends[:-1]).sum(1)
        shifts = F.pad((ends - spans) * length - (self.sizes.cumsum(0) - self.sizes), (0, 1))
        self.slots = torch.where(self.keys < count, self.ranks + shifts.index_select(0, self.keys), blocks * length)
        sources = self.keys.new_full((blocks * length + 1,), pairs)
        self.sources = sources.scatter(0, self.slots, torch.arange(pairs, device=device))[:-1]
        self.is_pair = (self.sources < pairs).reshape(blocks, length, 1)

    def _rows(self, x: Tensor) -> Sequence[Tensor]:
        return [F.pad(x, (0, 0, 0, 1)).index_select(0, self.sources).reshape(*self.is_pair.shape[:2], x.shape[1])]

    def own(self, parameter: Tensor) -> Sequence[Tensor]:
        return [parameter[self.owners]]  # on a GPU its backward sorts, where that of `index_select` adds atomically

    def by_expert(self, parts: Sequence[Tensor]) -> Tensor:
        (x,) = parts
        return x.new_zeros(self.count, *x.shape[1:]).index_put((self.owners,), x, accumulate=True)

    def without_padding(self, x: Tensor) -> Tensor:
        return x.where(self.is_pair, 0)


def group(problem: Experts) -> Groups:
    x = problem.x
    if not (has_values(x) and problem.expert_count):
        return Blocks(problem)
    waits = not x.is_cuda or (problem.gate_up.numel() > MOST_COPIED and not is_capturing(x.device))
    return OneByOne(problem) if waits else Blocks(problem)
