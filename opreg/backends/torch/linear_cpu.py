"""`quantized_linear` for eager calls on a CPU, where most of the time goes to converting the weight."""

import torch
from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import cast
from opreg.backends.torch.linear import in_chunks
from opreg.backends.torch.quantization_cpu import dequantize
from opreg.problems.quantization import Block

MOST_INT8PACK_TOKENS = 24  # beyond this, torch's int8 kernel is slower than converting for a GEMM
INT8PACK_ALIGNMENT = 32  # it reads whole aligned vectors of both operands, and does not check that it may
GRADIENT_COLUMNS = 1024  # of the weight, converted at a time. Narrower strips are slow to read


def is_int8_by_rows(weight: Tensor, block: Block) -> bool:
    """Whether a row's int8 codes share a scale, which can then multiply the tokens and not the weight."""
    return weight.dtype == torch.int8 and block[1] is None and block[0] in (1, None)


def _unscaled(q: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    return q.to(dtype)


def _int8_sums(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ in bfloat16, whose range holds it before it is scaled."""
    k = x.shape[-1]
    is_aligned = weight.is_contiguous() and not (k | weight.data_ptr()) % INT8PACK_ALIGNMENT
    ones = x.new_ones(len(weight))
    if torch_private.int8pack_mm and is_aligned and weight.numel() and 0 < x.numel() <= MOST_INT8PACK_TOKENS * k:
        rows = x.clone(memory_format=torch.contiguous_format).view(-1, k)
        return torch_private.int8pack_mm(rows, weight, ones).view(*x.shape[:-1], -1)
    return in_chunks(x, weight, ones[:, None], None, (1, None), None, None, _unscaled)


def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, block: Block, x_scale: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    if x.dtype != torch.bfloat16 or not is_int8_by_rows(weight, block):
        return in_chunks(x, weight, scale, bias, block, x_scale, dtype, dequantize)
    y = _int8_sums(x, weight).float().mul_(scale.reshape(-1))
    return cast(y if bias is None else y.add_(bias), x.dtype)


def int8_gradient(grad: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """The gradient of x, if the weight `is_int8_by_rows`. Not for float16, whose range may not hold grad · scale."""
    scaled = cast(grad * scale.reshape(-1), grad.dtype)
    return torch.cat([scaled @ strip.to(grad.dtype) for strip in weight.split(GRADIENT_COLUMNS, 1)], -1)
