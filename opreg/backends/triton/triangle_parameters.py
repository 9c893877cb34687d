"""The gradients of a layer norm's parameters, and of those of the linear layers that read its result.

They come from the two sums over the positions, G and t, that ops/triangle_steps.py describes.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import add_product, round_to, runtime_range
from opreg.backends.triton.triangle_tiles import (
    Sizes,
    below,
    load_matrix,
    load_planes,
    load_vector,
    own_share,
    plane,
    store_rows,
    tile_count,
)


@triton.jit
def position_sums(
    left: tensor, right: tensor, partials: tensor, sizes: Sizes, LEFT_START: constexpr, RIGHT_START: constexpr,
    HEIGHT: constexpr, WIDTH: constexpr, BLOCK_W: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
    PRECISION: constexpr,
) -> None:  # fmt: skip
    """One split's part of G, with t as a last column. The splits take tiles in turn, to read neighbouring memory."""
    row, split, splits = own_share(HEIGHT, BLOCK_N)
    col = tl.arange(0, BLOCK_W)
    products, totals = tl.zeros((BLOCK_N, BLOCK_W), tl.float32), tl.zeros((BLOCK_N, 16), tl.float32)
    ones = tl.full((BLOCK_M, 16), 1, tl.float32).to(left.dtype.element_ty)  # the tensor cores have time to spare
    for tile in runtime_range(split, tile_count(sizes, BLOCK_M), splits):
        d = load_planes(plane(left, LEFT_START, sizes), tile, row, sizes, HEIGHT, BLOCK_M).T
        z = load_planes(plane(right, RIGHT_START, sizes), tile, col, sizes, WIDTH, BLOCK_M)
        products, totals = add_product(products, d, z, PRECISION), add_product(totals, d, ones, PRECISION)
    pointers = partials + (split * HEIGHT + row) * (WIDTH + 1)
    tl.store(pointers[:, None] + col[None, :], products, below(row, HEIGHT)[:, None] & below(col, WIDTH)[None, :])
    tl.store(pointers + WIDTH, tl.sum(totals, 1) / 16, below(row, HEIGHT))


@triton.jit
def _store_vector(base: tensor, col: tensor, values: tensor, wanted: tensor) -> None:
    if base is not None:
        tl.store(base + col, round_to(values, base.dtype.element_ty), wanted)


@triton.jit
def linear_gradients(
    totals: tensor, norm_weight: tensor, norm_bias: tensor, matrix: tensor, d_matrix: tensor, d_bias: tensor,
    running: tensor, d_norm_weight: tensor, d_norm_bias: tensor, START: constexpr, HEIGHT: constexpr,
    WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """One linear layer's gradients, from the rows of `totals` at START. The norm's add up in `running`, [2, WIDTH]."""
    col = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_bounds = below(col, WIDTH)
    scale, shift = load_vector(norm_weight, col, WIDTH), load_vector(norm_bias, col, WIDTH)
    d_scale, d_shift = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    if START > 0:
        d_scale, d_shift = tl.load(running + col, in_bounds), tl.load(running + WIDTH + col, in_bounds)
    for first in range(0, HEIGHT, BLOCK_M):
        row = first + tl.arange(0, BLOCK_M)
        exists, pointers = below(row, HEIGHT), totals + (START + row) * (WIDTH + 1)
        products = tl.load(pointers[:, None] + col[None, :], exists[:, None] & in_bounds[None, :], 0)
        total = tl.load(pointers + WIDTH, exists, 0)
        weights = load_matrix(matrix, row, col, HEIGHT, WIDTH).to(tl.float32)
        d_scale += tl.sum(weights * products, 0)
        d_shift += tl.sum(weights * total[:, None], 0)
        if d_matrix is not None:
            store_rows(d_matrix, row, exists, col, products * scale + total[:, None] * shift, WIDTH)
        _store_vector(d_bias, row, total, exists & (tl.program_id(0) == 0))
    _store_vector(running, col, d_scale, in_bounds)
    _store_vector(running, WIDTH + col, d_shift, in_bounds)
    _store_vector(d_norm_weight, col, d_scale, in_bounds)
    _store_vector(d_norm_bias, col, d_shift, in_bounds)
