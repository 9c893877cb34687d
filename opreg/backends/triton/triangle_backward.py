"""The backward of `project_out` and of `project_in`. A program takes one tile, and loops over the matrices' rows.

ops/triangle_steps.py says what each leaves in `work`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import dot, round_to
from opreg.backends.triton.triangle_tiles import (
    Sizes,
    affine,
    gate_backward,
    linear,
    load_mask,
    load_matrix,
    load_planes,
    load_rows,
    load_vector,
    locate,
    normalize,
    normalize_backward,
    plane,
    store_planes,
    store_rows,
)


@triton.jit
def project_out_backward(
    grad: tensor, x: tensor, sums: tensor, norm_in_weight: tensor, norm_in_bias: tensor, norm_out_weight: tensor,
    norm_out_bias: tensor, p_out_weight: tensor, p_out_bias: tensor, g_out_weight: tensor, g_out_bias: tensor,
    d_sums: tensor, work: tensor, sizes: Sizes, eps: tl.float32, C: constexpr, D: constexpr, BLOCK_C: constexpr,
    BLOCK_D: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, PRECISION: constexpr, FOR_PARAMETERS: constexpr,
) -> None:  # fmt: skip
    DTYPE: constexpr = x.dtype.element_ty
    tile, col, hidden = tl.program_id(0), tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    pair, exists = locate(tile, sizes, BLOCK_M)
    rows, s = load_rows(x, pair, exists, col, C), load_planes(sums, tile, hidden, sizes, D, BLOCK_M)
    scale_in, shift_in = load_vector(norm_in_weight, col, C), load_vector(norm_in_bias, col, C)
    scale_out, shift_out = load_vector(norm_out_weight, hidden, D), load_vector(norm_out_bias, hidden, D)
    n = affine(normalize(rows, exists, eps, C)[0], scale_in, shift_in, DTYPE)
    normalized, mean, rstd = normalize(s, exists, eps, D)
    m = affine(normalized, scale_out, shift_out, DTYPE)
    if FOR_PARAMETERS:
        store_planes(plane(work, C, sizes), tile, hidden, sizes, round_to(normalized, DTYPE), D)

    d_m = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, C, BLOCK_N):
        channel = first + tl.arange(0, BLOCK_N)
        p, g = load_matrix(p_out_weight, channel, hidden, C, D), load_matrix(g_out_weight, channel, col, C, C)
        incoming = load_rows(grad, pair, exists, channel, C)
        logit = linear(n, g, g_out_bias, channel, C, PRECISION)
        d_value, d_logit = gate_backward(incoming, linear(m, p, p_out_bias, channel, C, PRECISION), logit, DTYPE)
        store_planes(work, tile, channel, sizes, d_logit, C)
        if FOR_PARAMETERS:
            store_planes(plane(work, C + D, sizes), tile, channel, sizes, d_value, C)
        d_m = dot(d_value, p, d_m, PRECISION)

    # The L2 still has the tile, and holding it through the loop would spill registers.
    s = load_planes(sums, tile, hidden, sizes, D, BLOCK_M)
    d_s = normalize_backward(d_m * load_vector(norm_out_weight, hidden, D), s, mean, rstd, D)
    store_planes(d_sums, tile, hidden, sizes, round_to(d_s, d_sums.dtype.element_ty), D)


@triton.jit
def project_in_backward(
    d_operands: tensor, factor: tensor, x: tensor, mask: tensor, norm_in_weight: tensor, norm_in_bias: tensor,
    p_in_weight: tensor, p_in_bias: tensor, g_in_weight: tensor, g_in_bias: tensor, g_out_weight: tensor, dx: tensor,
    normalized_x: tensor, work: tensor, sizes: Sizes, eps: tl.float32, C: constexpr, D: constexpr, BLOCK_C: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, PRECISION: constexpr, FOR_PARAMETERS: constexpr,
) -> None:  # fmt: skip
    """`d_operands` is yet to be multiplied by `factor`, if there is one. If it is None, it is in `work` from C on."""
    DTYPE: constexpr = x.dtype.element_ty
    tile, col = tl.program_id(0), tl.arange(0, BLOCK_C)
    pair, exists = locate(tile, sizes, BLOCK_M)
    source = plane(work, C, sizes) if d_operands is None else d_operands
    keep = load_mask(mask, pair, exists)
    if factor is not None:
        keep *= tl.load(factor)
    normalized, mean, rstd = normalize(load_rows(x, pair, exists, col, C), exists, eps, C)
    n = affine(normalized, load_vector(norm_in_weight, col, C), load_vector(norm_in_bias, col, C), DTYPE)
    if FOR_PARAMETERS:
        store_planes(normalized_x, tile, col, sizes, round_to(normalized, DTYPE), C)

    d_n = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for first in range(0, 2 * D, BLOCK_N):
        channel = first + tl.arange(0, BLOCK_N)
        p, g = load_matrix(p_in_weight, channel, col, 2 * D, C), load_matrix(g_in_weight, channel, col, 2 * D, C)
        incoming = load_planes(source, tile, channel, sizes, 2 * D, BLOCK_M)
        logit = linear(n, g, g_in_bias, channel, 2 * D, PRECISION)
        value = linear(n, p, p_in_bias, channel, 2 * D, PRECISION)
        d_value, d_logit = gate_backward(incoming * keep, value, logit, DTYPE)
        if FOR_PARAMETERS:
            store_planes(plane(work, C, sizes), tile, channel, sizes, d_value, 2 * D)
            store_planes(plane(work, C + 2 * D, sizes), tile, channel, sizes, d_logit, 2 * D)
        if dx is not None:
            d_n = dot(d_logit, g, dot(d_value, p, d_n, PRECISION), PRECISION)

    if dx is not None:
        for first in range(0, C, BLOCK_N):
            channel = first + tl.arange(0, BLOCK_N)
            d_gate = load_planes(work, tile, channel, sizes, C, BLOCK_M)
            d_n = dot(d_gate, load_matrix(g_out_weight, channel, col, C, C), d_n, PRECISION)
        rows = load_rows(x, pair, exists, col, C)
        d_rows = normalize_backward(d_n * load_vector(norm_in_weight, col, C), rows, mean, rstd, C)
        store_rows(dx, pair, exists, col, d_rows, C)
