"""Comparing results, for the matrix and the benchmarks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from opreg.tools.judge import TOLERANCE

_logs: list[list[float]] = []


@contextmanager
def errors_seen() -> Iterator[list[float]]:
    """The worst error of each comparison that passes inside the block, as a share of its tolerance."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def worst_error(actual: Tensor, expected: Tensor) -> tuple[float, int]:
    """The largest error, relative as in `TOLERANCE`, and its flat index. NaN and infinity must match exactly."""
    if not actual.numel():
        return 0.0, 0
    wide = torch.float32 if actual.element_size() == 2 else torch.float64
    actual, expected = actual.detach().to(wide), expected.detach().to(wide)
    size = expected.nan_to_num(0, 0, 0).abs()
    typical = torch.linalg.vector_norm(size, dtype=torch.float64) / size.numel() ** 0.5
    error = ((actual - expected).abs() / (size + typical)).nan_to_num(torch.inf, torch.inf)
    error = error.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0)
    worst, index = error.flatten().max(0)
    return worst.item(), int(index)


def assert_close(
    actual: Sequence[Tensor | None], expected: Sequence[Tensor | None], dtype: torch.dtype, what: str = "result"
) -> None:
    """Compare tensors pairwise, at the tolerance of `dtype` or of the tensor's own dtype if that is coarser."""
    assert len(actual) == len(expected), f"{len(actual)} {what}s, but expected {len(expected)}"
    for i, (got, wanted) in enumerate(zip(actual, expected)):
        if got is None or wanted is None:  # autograd may leave out a gradient of zeros
            assert all(tensor is None or not tensor.any() for tensor in (got, wanted)), f"{what} {i} is missing"
            continue
        assert got.shape == wanted.shape, f"{what} {i} has shape {got.shape}, but expected {wanted.shape}"
        assert wanted.dtype in (got.dtype, torch.float64), f"{what} {i} is {got.dtype}, but expected {wanted.dtype}"
        error, index = worst_error(got, wanted.to(got.dtype))
        allowed = max(TOLERANCE[dtype], TOLERANCE.get(got.dtype, 0))
        if error > allowed:
            place = tuple(map(int, torch.unravel_index(torch.tensor(index), got.shape)))
            raise AssertionError(
                f"{what} {i} is {got[place].item()} at {list(place)}, but expected {wanted[place].item()}: "
                f"an error of {error:.2g}, where {allowed:.2g} is allowed"
            )
        for log in _logs:
            log.append(error / allowed)


def assert_same_bits(actual: Sequence[Tensor | None], expected: Sequence[Tensor | None], what: str) -> None:
    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got is not None and wanted is not None:
            assert got.dtype == wanted.dtype and got.shape == wanted.shape, f"{what}: tensor {i} is of another kind"
            assert torch.equal(_bytes(got), _bytes(wanted)), f"{what}: tensor {i} differs"
        else:
            assert got is wanted, f"{what}: tensor {i} is missing"


def assert_same_strides(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, wanted in zip(actual, expected, strict=True):
        steps = zip(got.shape, got.stride(), wanted.stride())
        same = not got.numel() or all(size == 1 or mine == theirs for size, mine, theirs in steps)
        assert same, f"a result has strides {got.stride()}, but expected {wanted.stride()}"


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
