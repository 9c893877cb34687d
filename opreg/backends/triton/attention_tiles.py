"""One tile of attention's scores or of their gradients, and the operands that it takes."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.attention_operands import (
    BIAS0,
    BIAS1,
    DELTA,
    GRAD,
    MASK,
    SHARED,
    STATISTICS,
    WHOLE,
    K,
    Q,
    V,
    read_heads,
    read_line,
    read_tile,
)
from opreg.backends.triton.common import LOG2E, dot


@triton.jit
def product(a: tensor, b: tensor) -> tensor:
    return dot(a, tl.trans(b), tl.zeros((a.shape[0], b.shape[0]), tl.float32))


@triton.jit
def scores_of(
    call: tl.tuple, products: tensor, query: tensor, key: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr,
) -> tensor:  # fmt: skip
    """Of `query` and `key`, one is a column of numbers and the other a row."""
    if READINGS[BIAS0] >= 0:
        scores = tl.fma(products, scale, read_tile(call, BIAS0, query, key, sizes, READINGS).to(tl.float32))
    else:
        scores = products * scale
    if READINGS[BIAS1] >= 0:
        scores += read_tile(call, BIAS1, query, key, sizes, READINGS).to(tl.float32)
    if READINGS[SHARED] == MASK:
        pass  # the pass for dk and dv applies it once, to its results
    elif READINGS[MASK] >= 0:  # it reads as 0 past the last key
        scores = tl.where(read_tile(call, MASK, query, key, sizes, READINGS) != 0, scores, -float("inf"))
    elif not READINGS[WHOLE]:
        scores = tl.where(key < sizes[1], scores, -float("inf"))
    if CAUSAL:
        scores = tl.where(key <= query + (sizes[1] - sizes[0]), scores, -float("inf"))
    return scores


@triton.jit
def read_queries(
    call: tl.tuple, query: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr
) -> tl.tuple:
    """For the backward: q, the incoming gradient and the statistics. Past the last query, probabilities are 0."""
    peak = read_line(call, STATISTICS, 0, query, sizes[0], 0.0, READINGS)
    logarithm = read_line(call, STATISTICS, 1, query, sizes[0], float("inf"), READINGS)
    q = read_heads(call, Q, query, sizes[0], sizes[2], D, READINGS)
    return q, read_heads(call, GRAD, query, sizes[0], sizes[3], DV, READINGS), peak, logarithm


@triton.jit
def read_deltas(call: tl.tuple, query: tensor, sizes: tl.tuple, READINGS: constexpr) -> tensor:
    return read_line(call, DELTA, 0, query, sizes[0], 0.0, READINGS)


@triton.jit
def read_keys(
    call: tl.tuple, key: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr
) -> tl.tuple:
    k = read_heads(call, K, key, sizes[1], sizes[2], D, READINGS)
    return k, read_heads(call, V, key, sizes[1], sizes[3], DV, READINGS)


@triton.jit
def gradients(
    call: tl.tuple, queries: tl.tuple, keys: tl.tuple, delta: tensor, query: tensor, key: tensor, sizes: tl.tuple,
    scale: tensor, READINGS: constexpr, CAUSAL: constexpr, AXIS: constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's probabilities, and the factors that turn them into its scores' gradient. Keys go along AXIS."""
    q, grad, peak, logarithm = queries
    k, v = keys
    products, weights = (product(q, k), product(grad, v)) if AXIS == 1 else (product(k, q), product(v, grad))
    query, key = tl.expand_dims(query, AXIS), tl.expand_dims(key, 1 - AXIS)
    scores = scores_of(call, products, query, key, sizes, scale, READINGS, CAUSAL) - tl.expand_dims(peak, AXIS)
    probabilities = tl.exp2(tl.fma(scores, LOG2E, tl.expand_dims(logarithm, AXIS) * -1.0))
    return probabilities, weights - tl.expand_dims(delta, AXIS)
