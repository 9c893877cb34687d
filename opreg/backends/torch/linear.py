"""A linear layer, plain or quantized, and the steps around it, in torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, for_cublas, quantization, without_autocast
from opreg.backends.torch.activation import gated
from opreg.backends.torch.cpu import BLOCK
from opreg.core.spec import arithmetic_dtype
from opreg.problems.linear import FEW_TOKENS, Biases, Weights, layers, result_dtype
from opreg.problems.quantization import Block

Dequantize = Callable[[Tensor, Tensor, Block, torch.dtype], Tensor]
# Takes `quantized_linear`'s arguments by position.
QuantizedLinear = Callable[[Tensor, Tensor, Tensor, Tensor | None, Block, Tensor | None, torch.dtype | None], Tensor]

# The elements of a weight that a GPU dequantizes at a time, for a few tokens and for many.
DECODE_CHUNK, PREFILL_CHUNK = 1 << 21, 1 << 27
CPU_ROWS_PER_TOKEN = 2  # with fewer rows at a time, a CPU would spend its time on packing x again


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(for_cublas(x), for_cublas(weight), bias)


def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, block: Block, x_scale: Tensor | None,
    dtype: torch.dtype | None, dequantize: Dequantize = quantization.dequantize, rows: int | None = None,
) -> Tensor:  # fmt: skip
    """The product with the weight dequantized whole, or `rows` rows at a time."""
    dtype = result_dtype(x, bias, x_scale, dtype)
    if x_scale is not None:
        x = _dequantized_x(x, x_scale, block[1], dtype, dequantize)
        bias = None if bias is None else cast(bias, x.dtype)
    weight = weight.detach()  # codes have no gradient, though a module may hold fp8 ones in a parameter that asks
    chunks = [(weight, scale, bias)] if rows is None else _chunks(weight, scale, bias, block[0], rows)
    with without_autocast(x):
        results = [linear(x, dequantize(q, scales, block, x.dtype), biases) for q, scales, biases in chunks]
        return cast(torch.cat(results, -1) if len(results) > 1 else results[0], dtype)


def _dequantized_x(x: Tensor, scale: Tensor, side: int | None, dtype: torch.dtype, dequantize: Dequantize) -> Tensor:
    """`x` in the dtype to multiply in. That is never float16, whose range may hold the result and not x · scale."""
    if dtype == torch.float16 or scale.dtype == torch.float64:
        dtype = arithmetic_dtype(scale)
    rows, scales = (torch.atleast_2d(y).flatten(0, -2) for y in (x.detach(), scale))
    return dequantize(rows, scales, (None, None) if scale.numel() == 1 else (1, side), dtype).view(x.shape)


def _chunks(
    weight: Tensor, scale: Tensor, bias: Tensor | None, side: int | None, rows: int
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Cut a layer into at most `rows` rows at a time: whole blocks of `side` rows, or a part of one."""
    count = len(weight)
    if count <= rows:
        return [(weight, scale, bias)]
    side, scale, start, chunks = side or count, scale if scale.ndim == 2 else scale.reshape(1, 1), 0, []
    while start < count:
        end = start + rows // side * side if rows >= side else min(start + rows, (start // side + 1) * side)
        scales = scale[start // side : (end - 1) // side + 1]
        chunks.append((weight[start:end], scales, None if bias is None else bias[start:end]))
        start = end
    return chunks


def in_chunks(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, block: Block, x_scale: Tensor | None,
    dtype: torch.dtype | None, dequantize: Dequantize = quantization.dequantize,
) -> Tensor:  # fmt: skip
    """`quantized_linear` for eager calls. It holds little of the dequantized weight, and a CPU keeps that in cache."""
    k = max(x.shape[-1], 1)
    tokens = x.numel() // k
    if x.is_cpu:
        rows = max(BLOCK // k, CPU_ROWS_PER_TOKEN * tokens)
    else:
        rows = (DECODE_CHUNK if tokens <= FEW_TOKENS else PREFILL_CHUNK) // k // 128 * 128
    return quantized_linear(x, weight, scale, bias, block, x_scale, dtype, dequantize, max(rows, 8))


def fused_linear(
    x: Tensor, weight: Weights, bias: Biases, scale: Weights | None, block: Block, gate: str | None,
    residual: Tensor | None, quantized: QuantizedLinear = quantized_linear,
) -> Tensor:  # fmt: skip
    with without_autocast(x):
        results = [
            linear(x, matrix, biases) if scales is None else quantized(x, matrix, scales, biases, block, None, None)
            for matrix, biases, scales in layers(weight, bias, scale)
        ]
        if gate is not None:
            y = gated(gate, results[0], results[1] if len(results) > 1 else None, None)
        else:
            y = torch.cat(results, -1) if len(results) > 1 else results[0]
        return y if residual is None else y + residual
