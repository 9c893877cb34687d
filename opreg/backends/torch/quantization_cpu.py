"""`dequantize` for eager calls on a CPU, where most of the time goes to converting the codes."""

import torch
from torch import Tensor

from opreg.backends.torch import cast
from opreg.backends.torch.cpu import blocks
from opreg.backends.torch.quantization import from_blocks, in_blocks, over_blocks
from opreg.problems.quantization import INT4_OFFSET, Block

FP8_IN_HALF = 256  # an fp8 number is this many times the float16 that has its sign, exponent and mantissa


def _int4_as_int8(q: Tensor) -> Tensor:
    """Each byte's nibbles as two bytes, without the strided copies that interleaving them would take."""
    if not q.numel():  # whose strides may not allow the view
        return q.new_empty(*q.shape[:-1], 2 * q.shape[-1], dtype=torch.int8)
    pairs = q.to(torch.int16, memory_format=torch.contiguous_format)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.int8).sub_(INT4_OFFSET)


def fp8_as_half(q: Tensor) -> Tensor:
    """The values, from integer operations on vectors. torch converts fp8 one element at a time."""
    bits = q.view(torch.int8).to(torch.int16).bitwise_left_shift_(7)
    is_nan = (bits & 0x3F80).add_(0x80).bitwise_and_(0x4000)  # only seven ones carry into the exponent's top bit
    return bits.bitwise_and_(~0x4000).bitwise_or_(is_nan).view(torch.float16).mul_(FP8_IN_HALF)


def dequantize(q: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    is_fp8, wide = q.dtype == torch.float8_e4m3fn, torch.float64 if dtype == torch.float64 else torch.float32
    if q.dtype == torch.uint8:
        q = _int4_as_int8(q)
    codes, scales = in_blocks(q.view(torch.int8), block), over_blocks(cast(scale, wide), q.shape, block)
    y = codes.new_empty(codes.shape, dtype=dtype)
    for target, source, factors in blocks([y, codes, scales]):
        values = fp8_as_half(source) if is_fp8 else source
        if dtype == wide:
            target.copy_(values).mul_(factors)
        else:
            target.copy_(values.to(wide).mul_(factors))
    return from_blocks(y, q.shape).contiguous()
