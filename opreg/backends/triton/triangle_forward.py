"""The kernels before and after the triangle update's batched product.

Both are persistent: a program keeps BLOCK_N rows of two matrices in shared memory, and loops over tiles. Programs that
share a tile are neighbours, so all but one find it in the L2.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import round_to, runtime_range
from opreg.backends.triton.triangle_tiles import (
    Sizes,
    affine,
    linear,
    load_mask,
    load_matrix,
    load_planes,
    load_rows,
    load_vector,
    locate,
    normalize,
    own_share,
    sigmoid,
    store_planes,
    store_rows,
    tile_count,
)


@triton.jit
def project_in(
    x: tensor, mask: tensor, norm_in_weight: tensor, norm_in_bias: tensor, p_in_weight: tensor, p_in_bias: tensor,
    g_in_weight: tensor, g_in_bias: tensor, operands: tensor, sizes: Sizes, eps: tl.float32, C: constexpr,
    D: constexpr, BLOCK_C: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    """From x to the planes of a and b, padding included."""
    DTYPE: constexpr = x.dtype.element_ty
    col = tl.arange(0, BLOCK_C)
    channel, first, step = own_share(2 * D, BLOCK_N)
    scale, shift = load_vector(norm_in_weight, col, C), load_vector(norm_in_bias, col, C)
    p, g = load_matrix(p_in_weight, channel, col, 2 * D, C), load_matrix(g_in_weight, channel, col, 2 * D, C)
    for tile in runtime_range(first, tile_count(sizes, BLOCK_M), step):
        pair, exists = locate(tile, sizes, BLOCK_M)
        keep = load_mask(mask, pair, exists)
        n = affine(normalize(load_rows(x, pair, exists, col, C), exists, eps, C)[0], scale, shift, DTYPE)
        gate = sigmoid(linear(n, g, g_in_bias, channel, 2 * D, PRECISION)) * keep
        value = linear(n, p, p_in_bias, channel, 2 * D, PRECISION)
        store_planes(operands, tile, channel, sizes, round_to(value * gate, DTYPE), 2 * D)


@triton.jit
def project_out(
    x: tensor, sums: tensor, norm_in_weight: tensor, norm_in_bias: tensor, norm_out_weight: tensor,
    norm_out_bias: tensor, p_out_weight: tensor, p_out_bias: tensor, g_out_weight: tensor, g_out_bias: tensor,
    y: tensor, sizes: Sizes, eps: tl.float32, C: constexpr, D: constexpr, BLOCK_C: constexpr, BLOCK_D: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    """From x and the planes of the sums to the result. Normalising x again saves writing it, or the gate."""
    DTYPE: constexpr = x.dtype.element_ty
    col, hidden = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    channel, first, step = own_share(C, BLOCK_N)
    scale_in, shift_in = load_vector(norm_in_weight, col, C), load_vector(norm_in_bias, col, C)
    scale_out, shift_out = load_vector(norm_out_weight, hidden, D), load_vector(norm_out_bias, hidden, D)
    p, g = load_matrix(p_out_weight, channel, hidden, C, D), load_matrix(g_out_weight, channel, col, C, C)
    current = first  # equal to `tile`, whose rows' addresses would otherwise wait in registers for several stages
    for tile in runtime_range(first, tile_count(sizes, BLOCK_M), step):
        pair, exists = locate(tile, sizes, BLOCK_M)
        rows, s = load_rows(x, pair, exists, col, C), load_planes(sums, tile, hidden, sizes, D, BLOCK_M)
        pair, exists = locate(current, sizes, BLOCK_M)
        current += step
        n = affine(normalize(rows, exists, eps, C)[0], scale_in, shift_in, DTYPE)
        gate = sigmoid(linear(n, g, g_out_bias, channel, C, PRECISION))
        m = affine(normalize(s, exists, eps, D)[0], scale_out, shift_out, DTYPE)
        store_rows(y, pair, exists, channel, linear(m, p, p_out_bias, channel, C, PRECISION) * gate, C)
