"""Quantizing and dequantizing in plain torch. The kernels give the same bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg import torch_private
from opreg.backends.torch import cast
from opreg.problems.quantization import FORMATS, INT4_OFFSET, SMALLEST_SCALE, Block, Format, scale_shape

_FP8 = FORMATS["fp8"].dtype
_FP8_NAN = 0x7F
# Where torch converts fp8, on NVIDIA cards of any age too. Other devices may only be able to hold its bytes.
_CONVERTS_FP8 = ("cpu", "cuda", "meta")


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def fp8_bits(x: Tensor) -> Tensor:
    """The bytes of the fp8 numbers nearest to `x`, which is float32 and not beyond ±448, without fp8 arithmetic."""
    bits = x.view(torch.int32)
    exponent = ((bits >> 23 & 0xFF) - 127).clamp(-6, 8)  # below 2^-6, fp8 is subnormal
    steps = (x.abs() * _power_of_two(3 - exponent)).round().int()
    return ((exponent + 6) * 8 + steps + (bits >> 24 & 0x80)).masked_fill(x.isnan(), _FP8_NAN).to(torch.uint8)


def fp8_values(bits: Tensor) -> Tensor:
    """The fp8 numbers with these bytes, as float32, without fp8 arithmetic."""
    size = bits.int() & 0x7F
    exponent = (size >> 3).clamp(min=1) - 7
    x = (size - (exponent + 6) * 8) * _power_of_two(exponent - 3)
    return torch.where(bits > 0x7F, -x, x).masked_fill(size == _FP8_NAN, torch.nan)


def decode(q: Tensor, dtype: torch.dtype) -> Tensor:
    """The unpacked, unscaled values of `q`. Every floating dtype of 16 bits or more holds them exactly."""
    if q.dtype == torch.uint8:
        q = torch.stack((q & 0xF, q >> 4), -1).flatten(-2).to(torch.int8) - INT4_OFFSET
    elif q.dtype == _FP8 and q.device.type not in _CONVERTS_FP8:
        q = fp8_values(q.view(torch.uint8))
    return q.to(dtype)


def _encode(x: Tensor, format: Format) -> Tensor:
    """The codes for float32 quotients, which it overwrites. NaN has one code in fp8, and is 0 in the other formats."""
    x = x.clamp_(-format.largest, format.largest).nan_to_num_(torch.nan if format.has_nan else 0)
    if format.has_nan:
        return x.to(_FP8) if x.device.type in _CONVERTS_FP8 else fp8_bits(x).view(_FP8)
    q = x.round_().to(torch.int8)
    if format.per_byte == 1:
        return q
    nibbles = q.add_(INT4_OFFSET).to(torch.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def in_blocks(x: Tensor, block: Block) -> Tensor:
    """`x` as `[..., row blocks, rows, column blocks, columns]`, with zeros to fill the blocks at its edges."""
    sizes, counts = x.shape[-2:], scale_shape(x.shape[-2:], block)
    sides = [size if side is None or (side > 1 and side > size) else side for size, side in zip(sizes, block)]
    below, right = (count * side - size for count, side, size in zip(counts, sides, sizes))
    x = pad(x, (0, right, 0, below)) if below or right else x
    return x.unflatten(-1, (counts[1], sides[1])).unflatten(-3, (counts[0], sides[0]))


def from_blocks(x: Tensor, shape: torch.Size) -> Tensor:
    return x.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def over_blocks(scale: Tensor, shape: torch.Size, block: Block) -> Tensor:
    """`scale` in the shape that broadcasts against the blocks of a tensor of this shape."""
    return scale.reshape(scale_shape(shape, block))[..., None, :, None]


def _amax(blocks: Tensor) -> Tensor:
    if not blocks.numel():
        return blocks.sum((-3, -1), keepdim=True)
    return torch.maximum(blocks.amax((-3, -1), keepdim=True), blocks.amin((-3, -1), keepdim=True).neg_())


def quantize(x: Tensor, format: Format, block: Block, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales. It works in place on one float32 temporary, since a CPU is slow to allocate more."""
    blocks, is_copy = in_blocks(cast(x.detach(), torch.float32), block), x.dtype != torch.float32
    if scale is None:
        amax = _amax(blocks)
        # The divisor is a tensor, because a GPU multiplies by the reciprocal of a number.
        scale = (amax / amax.new_full((), format.largest)).clamp(min=SMALLEST_SCALE).masked_fill_(amax == 0, 1)
        quotients = (Tensor.div_ if is_copy else Tensor.div)(blocks, scale.nan_to_num_(torch.nan, torch.nan))
    else:
        scale = over_blocks(scale.detach(), x.shape, block).to(torch.float32, copy=True)
        finite = (Tensor.nan_to_num_ if is_copy else Tensor.nan_to_num)(blocks, torch.nan, torch.nan, torch.nan)
        has_nan = None if format.has_nan else _amax(finite).isnan()
        quotients = finite.div_(scale) if torch_private.is_eager() else finite / scale  # vmap may batch only the scale
        scale = scale if has_nan is None else scale.masked_fill(has_nan, torch.nan)
    return _encode(from_blocks(quotients, x.shape), format).contiguous(), scale.squeeze((-3, -1)).contiguous()


def dequantize(q: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """q · scale in float32, or in float64 for that `dtype`, rounded to `dtype`. The result is contiguous."""
    x = decode(q, torch.float64 if dtype == torch.float64 else torch.float32)
    product = in_blocks(x, block) * over_blocks(cast(scale, x.dtype), x.shape, block)
    return cast(from_blocks(product, x.shape), dtype).contiguous()
