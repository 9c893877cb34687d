"""Attention that never stores its scores.

Each gradient is a sum along another axis: dq over keys, dk and dv over queries, and a bias's over the matrices that
share it. So each has a pass of its own that works the probabilities out again. That needs no atomics and no workspace
the size of the scores, and repeats bit for bit.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.attention_operands import (
    BIAS0,
    BIAS1,
    DELTA,
    FIRST,
    GRAD,
    MASK,
    OPERANDS,
    OUT,
    REMAINDER,
    SECOND,
    SHARED,
    STATISTICS,
    WHOLE,
    K,
    Q,
    V,
    pointers_into,
    read_heads,
    read_line,
    read_tile,
    write_heads,
    write_line,
)
from opreg.backends.triton.common import dot, narrow

LOG2E = constexpr(1.4426950408889634)


@triton.jit
def _product(a: tensor, b: tensor) -> tensor:
    return dot(a, tl.trans(b), tl.zeros((a.shape[0], b.shape[0]), tl.float32), False)


@triton.jit
def _scores(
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
def _queries(
    call: tl.tuple, query: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr
) -> tl.tuple:
    """For the backward: q, the incoming gradient and the statistics. Past the last query, probabilities are 0."""
    peak = read_line(call, STATISTICS, 0, query, sizes[0], 0.0, READINGS)
    logarithm = read_line(call, STATISTICS, 1, query, sizes[0], float("inf"), READINGS)
    q = read_heads(call, Q, query, sizes[0], sizes[2], D, READINGS)
    return q, read_heads(call, GRAD, query, sizes[0], sizes[3], DV, READINGS), peak, logarithm


@triton.jit
def _deltas(call: tl.tuple, query: tensor, sizes: tl.tuple, READINGS: constexpr) -> tensor:
    return read_line(call, DELTA, 0, query, sizes[0], 0.0, READINGS)


@triton.jit
def _keys(call: tl.tuple, key: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr) -> tl.tuple:
    return read_heads(call, K, key, sizes[1], sizes[2], D, READINGS), read_heads(
        call, V, key, sizes[1], sizes[3], DV, READINGS
    )


@triton.jit
def _gradients(
    call: tl.tuple, queries: tl.tuple, keys: tl.tuple, delta: tensor, query: tensor, key: tensor, sizes: tl.tuple,
    scale: tensor, READINGS: constexpr, CAUSAL: constexpr, AXIS: constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's probabilities, and the factors that turn them into its scores' gradient. Keys go along AXIS."""
    q, grad, peak, logarithm = queries
    k, v = keys
    products, weights = (_product(q, k), _product(grad, v)) if AXIS == 1 else (_product(k, q), _product(v, grad))
    query, key = tl.expand_dims(query, AXIS), tl.expand_dims(key, 1 - AXIS)
    scores = _scores(call, products, query, key, sizes, scale, READINGS, CAUSAL) - tl.expand_dims(peak, AXIS)
    probabilities = tl.exp2(tl.fma(scores, LOG2E, tl.expand_dims(logarithm, AXIS) * -1.0))
    return probabilities, weights - tl.expand_dims(delta, AXIS)


@triton.jit
def _forward(
    call: tl.tuple, query: tensor, end: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries = sizes[0]
    held = read_heads(call, Q, query, queries, sizes[2], D, READINGS)
    # The peak stays finite, so a row with nothing left has terms of 0 and not NaN.
    peak, total = tl.full((M,), -3.4028234663852886e38, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, DV), tl.float32)
    for left in range(0, end, N):
        key = left + tl.arange(0, N)
        kv = _keys(call, key, sizes, D, DV, READINGS)
        scores = _scores(call, _product(held, kv[0]), query[:, None], key[None, :], sizes, scale, READINGS, CAUSAL)
        higher = tl.maximum(peak, tl.max(scores, 1))
        terms, shrink = tl.exp2((scores - higher[:, None]) * LOG2E), tl.exp2((peak - higher) * LOG2E)
        sums = dot(narrow(terms, T), kv[1], sums * shrink[:, None], False)
        peak, total = higher, tl.fma(total, shrink, tl.sum(terms, 1))
    nothing = total == 0
    total = tl.where(nothing, 1.0, total)
    result = sums * (1 / total)[:, None]
    write_heads(call, OUT, query, queries, sizes[3], result, READINGS)
    if READINGS[REMAINDER] >= 0:
        write_heads(call, REMAINDER, query, queries, sizes[3], result - narrow(result, T).to(tl.float32), READINGS)
    if READINGS[STATISTICS] >= 0:
        write_line(call, STATISTICS, 0, query, queries, tl.where(nothing, 0.0, peak), READINGS)
        write_line(call, STATISTICS, 1, query, queries, tl.where(nothing, float("inf"), tl.log2(total)), READINGS)


@triton.jit
def _query_gradients(
    call: tl.tuple, query: tensor, end: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries = sizes[0]
    held = _queries(call, query, sizes, D, DV, READINGS)
    result = read_heads(call, OUT, query, queries, sizes[3], DV, READINGS).to(tl.float32)
    if READINGS[REMAINDER] >= 0:
        result += read_heads(call, REMAINDER, query, queries, sizes[3], DV, READINGS).to(tl.float32)
    deltas, sums = tl.sum(result * held[1].to(tl.float32), 1), tl.zeros((M, D), tl.float32)
    if READINGS[REMAINDER] < 0:  # a row's score gradients should add up to 0, so their sum is delta's error
        excess = tl.zeros((M,), tl.float32)
        for left in range(0, end, N):
            key = left + tl.arange(0, N)
            kv = _keys(call, key, sizes, D, DV, READINGS)
            tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL, 1)
            excess += tl.sum(tile[0] * tile[1], 1)
        deltas += excess
    write_line(call, DELTA, 0, query, queries, deltas, READINGS)
    for left in range(0, end, N):
        key = left + tl.arange(0, N)
        kv = _keys(call, key, sizes, D, DV, READINGS)
        tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL, 1)
        sums = dot(narrow(tile[0] * tile[1], T), kv[0], sums, False)
    write_heads(call, FIRST, query, queries, sizes[2], sums * scale, READINGS)


@triton.jit
def _add_product(sums: tensor, a: tensor, b: tensor) -> tensor:
    if a.dtype == tl.float32:  # noqa: SIM108
        # One chain over all of a group's queries would lose digits. Triton would fold a plain `+` back into it.
        sums = tl.fma(dot(a, b, tl.zeros_like(sums), False), 1.0, sums)
    else:
        sums = dot(a, b, sums, False)
    return sums


@triton.jit
def _key_gradients(
    operands: tl.tuple, program: tensor, left: tensor, members: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries, keys = sizes[0], sizes[1]
    bases, walks, shape = operands
    key = left + tl.arange(0, N)
    first = program * members
    own = bases, walks, shape, first, first
    kv = _keys(own, key, sizes, D, DV, READINGS)
    dk, dv = tl.zeros((N, D), tl.float32), tl.zeros((N, DV), tl.float32)
    for batch in range(first, first + members):
        call = bases, walks, shape, batch, first
        for top in range(tl.maximum(left + queries - keys, 0) // M * M if CAUSAL else 0, queries, M):
            query = top + tl.arange(0, M)
            held, deltas = _queries(call, query, sizes, D, DV, READINGS), _deltas(call, query, sizes, READINGS)
            tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL, 0)
            dv = _add_product(dv, narrow(tile[0], T), held[1])
            dk = _add_product(dk, narrow(tile[0] * tile[1], T), held[0])
    if READINGS[SHARED] == MASK:
        kept = read_tile(own, MASK, key, key[:, None], sizes, READINGS) != 0
        dk, dv = tl.where(kept, dk, 0.0), tl.where(kept, dv, 0.0)
    write_heads(own, FIRST, key, keys, sizes[2], dk * scale, READINGS)
    write_heads(own, SECOND, key, keys, sizes[3], dv, READINGS)


@triton.jit
def _bias_gradient(
    operands: tl.tuple, program: tensor, left: tensor, members: tensor, parts: tensor, part_size: tensor,
    sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries = sizes[0]
    bases, walks, shape = operands
    key = left + tl.arange(0, N)
    # A bias that the queries share is summed over all their tiles too.
    BY_QUERY: constexpr = READINGS[FIRST + OPERANDS]
    tiles = tl.cdiv(queries, M)
    top, program = (program % tiles * M, program // tiles) if BY_QUERY else (0, program)
    part, first = program % parts, program // parts * members
    sums = tl.zeros((M, N), tl.float32)
    for step in range(part, members if BY_QUERY else members * tiles, parts):
        call = bases, walks, shape, first + (step if BY_QUERY else step // tiles), first
        query = tl.cast(top if BY_QUERY else step % tiles * M, tl.int32) + tl.arange(0, M)
        held, kv = _queries(call, query, sizes, D, DV, READINGS), _keys(call, key, sizes, D, DV, READINGS)
        deltas = _deltas(call, query, sizes, READINGS)
        tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL, 1)
        sums = tl.fma(tile[0], tile[1], sums)
    row = (top + tl.arange(0, M))[:, None]
    pointers, inside = pointers_into((bases, walks, shape, first, first), FIRST, row, key[None, :], sizes, READINGS)
    terms = sums if BY_QUERY else tl.sum(sums, 0, keep_dims=True)
    tl.store(pointers + part * part_size, narrow(terms, pointers.dtype.element_ty), inside)


@triton.jit
def _as(numbers: tl.tuple, TYPE: constexpr) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(numbers)):
        result = result + (tl.cast(numbers[i], TYPE),)  # type: ignore[assignment]  # noqa: RUF005
    return result


@triton.jit
def attention_pass(
    q: tensor, k: tensor, v: tensor, mask: tensor, bias0: tensor, bias1: tensor, out: tensor, statistics: tensor,
    remainder: tensor, grad: tensor, delta: tensor, first: tensor, second: tensor,
    strides: tl.tuple, shape: tl.tuple, sizes: tl.tuple, members: tensor, parts: tensor, part_size: tensor,
    scale: tensor, PASS: constexpr, READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr,
    D: constexpr, DV: constexpr, NARROW: constexpr,
) -> None:  # fmt: skip
    """`sizes` is the queries, the keys and both head sizes. A group of `members` matrices adds up to one result."""
    bases = q, k, v, mask, bias0, bias1, out, statistics, remainder, grad, delta, first, second
    T: constexpr = q.dtype.element_ty
    INDEX: constexpr = tl.int32 if NARROW else tl.int64
    LENGTH: constexpr = len(shape) + 1
    walks = ()
    for i in tl.static_range(OPERANDS):
        walks = walks + (_as(strides[i * LENGTH : (i + 1) * LENGTH], INDEX),)  # type: ignore[assignment]  # noqa: RUF005
    shape, sizes, members, parts = (
        _as(shape, INDEX),
        _as(sizes, tl.int32),
        tl.cast(members, INDEX),
        tl.cast(parts, INDEX),
    )
    queries, keys, program = sizes[0], sizes[1], tl.program_id(0)

    if PASS == "forward" or PASS == "dq":
        top, batch = program % tl.cdiv(queries, M) * M, (program // tl.cdiv(queries, M)).to(INDEX)
        call, query = (bases, walks, shape, batch, batch), top + tl.arange(0, M)
        end = tl.minimum(keys, top + M + keys - queries) if CAUSAL else keys
        if PASS == "forward":
            _forward(call, query, end, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T)
        else:
            _query_gradients(call, query, end, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T)
    else:
        left, rest = program % tl.cdiv(keys, N) * N, (program // tl.cdiv(keys, N)).to(INDEX)
        operands = bases, walks, shape
        if PASS == "dkv":
            _key_gradients(operands, rest, left, members, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T)
        else:
            _bias_gradient(
                operands, rest, left, members, parts, part_size, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T
            )
