"""The triangle update's sums over k, and their gradients: batched products of planes, by cuBLAS."""

import torch
from torch import Tensor

from opreg.problems.matmul import multiplies_into_float32

LARGEST_GRADIENT = 2.0**15  # in float16, after scaling


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    a, b, out = a.flatten(0, 1), b.flatten(0, 1), out.flatten(0, 1)
    if out.dtype == a.dtype:
        torch.bmm(a, b, out=out)
    elif multiplies_into_float32(a.device, a.dtype):
        torch.bmm(a, b, out.dtype, out=out)
    else:
        torch.bmm(a.float(), b.float(), out=out)


def sum_triangles(operands: Tensor, sums: Tensor, is_outgoing: bool) -> None:
    a, b = operands.chunk(2)
    _multiply(*((a, b.mT) if is_outgoing else (a.mT, b)), sums)


def sum_triangles_backward(d_sums: Tensor, operands: Tensor, out: Tensor, start: int, is_outgoing: bool) -> None:
    """Write the gradients of a and b to the channels of `out` from `start` on. `d_sums` may have spare channels."""
    a, b = operands.chunk(2)
    d, (d_a, d_b) = d_sums[: len(a)], out[start : start + len(operands)].chunk(2)
    _multiply(*((d, b) if is_outgoing else (b, d.mT)), d_a)
    _multiply(*((d.mT, a) if is_outgoing else (a, d)), d_b)


def scale_into_float16(d_sums: Tensor, out: Tensor, factor: Tensor) -> None:
    """Write `d_sums / factor` to the first channels of `out`, with a factor that fills float16's range.

    The gradient of a normalised sum is as small as the sum is large, so it would otherwise underflow.
    """
    largest = torch.linalg.vector_norm(d_sums, torch.inf).nan_to_num_(LARGEST_GRADIENT, LARGEST_GRADIENT)
    torch.clamp(largest / LARGEST_GRADIENT, min=torch.finfo(factor.dtype).tiny, out=factor)
    torch.div(d_sums, factor, out=out[: len(d_sums)])
