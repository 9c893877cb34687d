"""What the triangle update's kernels do to a tile: BLOCK_M neighbouring positions of the planes, by some channels.

A *position* is a place in the padded planes, counted through the whole batch. A *pair* is a row of x. A tile in the
padding reads x as zeros, and has a mask of zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import INTERPRETED, LOG2E, NVIDIA, as_multiple, dot, round_to


class Sizes(NamedTuple):
    n: int
    padded: int  # a plane's side
    reciprocal: int  # 2^32 / padded, rounded up
    positions: int  # a multiple of 256, so no tile is partial or spans two matrices


@triton.jit
def locate(tile: tensor, sizes: Sizes, BLOCK_M: constexpr) -> tl.tuple:
    """The pair at each of a tile's positions, and whether there is one."""
    n, padded = tl.cast(sizes.n, tl.int32), tl.cast(sizes.padded, tl.int32)
    line = tile * BLOCK_M // padded
    batch, j = line // padded, tile * BLOCK_M - line * padded + tl.arange(0, BLOCK_M)
    wraps = tl.umulhi(j.to(tl.uint32), tl.cast(sizes.reciprocal, tl.uint32)).to(tl.int32)  # j // padded
    i, j = line - batch * padded + wraps, j - wraps * padded
    return (batch * n + i) * n + j, (i < n) & (j < n)


@triton.jit
def tile_count(sizes: Sizes, BLOCK_M: constexpr) -> tensor:
    return tl.cast(sizes.positions // BLOCK_M, tl.int32)


@triton.jit
def below(index: tensor, COUNT: constexpr) -> tensor:
    """index < COUNT, for an aligned block of indices that starts below COUNT. Whole blocks need no test."""
    return tl.full(index.shape, 1, tl.int1) if COUNT // index.shape[0] * index.shape[0] == COUNT else index < COUNT


@triton.jit
def load_rows(base: tensor, row: tensor, exists: tensor, col: tensor, WIDTH: constexpr) -> tensor:
    pointers = base + row.to(tl.int64)[:, None] * WIDTH + col[None, :]
    return tl.load(pointers, exists[:, None] & below(col, WIDTH)[None, :], 0)


@triton.jit
def store_rows(base: tensor, row: tensor, exists: tensor, col: tensor, values: tensor, WIDTH: constexpr) -> None:
    pointers = base + row.to(tl.int64)[:, None] * WIDTH + col[None, :]
    tl.store(pointers, round_to(values, base.dtype.element_ty), exists[:, None] & below(col, WIDTH)[None, :])


@triton.jit
def load_matrix(base: tensor, row: tensor, col: tensor, HEIGHT: constexpr, WIDTH: constexpr) -> tensor:
    return load_rows(base, row, below(row, HEIGHT), col, WIDTH)


@triton.jit
def load_vector(base: tensor, col: tensor, WIDTH: constexpr) -> tensor:
    return tl.load(base + col, below(col, WIDTH), 0).to(tl.float32)[None, :]


@triton.jit
def plane(base: tensor, channel: tensor, sizes: Sizes) -> tensor:
    return base + channel * as_multiple(sizes.positions, 256)


@triton.jit
def load_planes(
    base: tensor, tile: tensor, channel: tensor, sizes: Sizes, COUNT: constexpr, BLOCK_M: constexpr
) -> tensor:
    position = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    return tl.load(plane(base, channel[None, :], sizes) + position[:, None], below(channel, COUNT)[None, :], 0)


@triton.jit
def store_planes(base: tensor, tile: tensor, channel: tensor, sizes: Sizes, values: tensor, COUNT: constexpr) -> None:
    position = tile * values.shape[0] + tl.arange(0, values.shape[0])
    pointers = plane(base, channel[None, :], sizes) + position[:, None]
    tl.store(pointers, values, below(channel, COUNT)[None, :])


@triton.jit
def load_mask(mask: tensor, pair: tensor, exists: tensor) -> tensor:
    return (exists if mask is None else tl.load(mask + pair, exists, 0)).to(tl.float32)[:, None]


@triton.jit
def _centered(rows: tensor, mean: tensor, WIDTH: constexpr) -> tensor:
    return tl.where(below(tl.arange(0, rows.shape[1]), WIDTH)[None, :], rows.to(tl.float32) - mean, 0)


@triton.jit
def normalize(rows: tensor, exists: tensor, eps: tensor, WIDTH: constexpr) -> tl.tuple:
    """The rows with mean 0 and variance 1, and their means and rstds. In the padding rstd is 0, even if eps is."""
    mean = tl.sum(rows.to(tl.float32), 1, keep_dims=True) * (1 / WIDTH)
    centered = _centered(rows, mean, WIDTH)
    variance = tl.sum(centered * centered, 1, keep_dims=True) * (1 / WIDTH)
    rstd = tl.rsqrt(variance + tl.where(exists, eps, float("inf"))[:, None])
    return centered * rstd, mean, rstd


@triton.jit
def normalize_backward(grad: tensor, rows: tensor, mean: tensor, rstd: tensor, WIDTH: constexpr) -> tensor:
    centered = _centered(rows, mean, WIDTH)
    offset = tl.sum(grad, 1, keep_dims=True) * (-1 / WIDTH) * rstd
    slope = tl.sum(grad * centered, 1, keep_dims=True) * rstd * rstd * (-1 / WIDTH) * rstd
    return tl.fma(centered, slope, tl.fma(grad, rstd, offset))


@triton.jit
def affine(normalized: tensor, weight: tensor, bias: tensor, DTYPE: constexpr) -> tensor:
    return round_to(tl.fma(normalized, weight, bias), DTYPE)


@triton.jit
def linear(
    rows: tensor, matrix: tensor, bias: tensor, channel: tensor, COUNT: constexpr, PRECISION: constexpr
) -> tensor:
    """rows · matrixᵀ + bias[channel], in float32."""
    result = dot(rows, matrix.T, tl.zeros((rows.shape[0], matrix.shape[0]), tl.float32), PRECISION)
    if bias is not None:
        result += load_vector(bias, channel, COUNT)
    return result


@triton.jit
def sigmoid(x: tensor) -> tensor:
    """On NVIDIA's GPUs this is four instructions. `tl.sigmoid` takes twice as many, to keep subnormal results."""
    denominator = 1 + tl.exp2(x * -LOG2E)
    if NVIDIA and not INTERPRETED:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    else:
        result = 1 / denominator
    return result


@triton.jit
def gate_backward(grad: tensor, value: tensor, logit: tensor, DTYPE: constexpr) -> tl.tuple:
    """The gradients of `value` and `logit` in value · sigmoid(logit)."""
    gate = sigmoid(logit)
    d_value = grad * gate
    return round_to(d_value, DTYPE), round_to(d_value * tl.fma(-value, gate, value), DTYPE)


@triton.jit
def own_share(COUNT: constexpr, BLOCK_N: constexpr) -> tl.tuple:
    """This program's channels among COUNT, its first tile, and the step to its next."""
    GROUPS: constexpr = (COUNT + BLOCK_N - 1) // BLOCK_N
    channel = tl.program_id(0) % GROUPS * BLOCK_N + tl.arange(0, BLOCK_N)
    return channel, tl.program_id(0) // GROUPS, tl.num_programs(0) // GROUPS
