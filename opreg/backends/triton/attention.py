"""Attention that never stores its scores.

Each gradient is a sum along another axis: dq over keys, dk and dv over queries, and a bias's over the matrices that
share it. So each has a pass of its own that works the probabilities out again. That needs no atomics and no workspace
the size of the scores, and repeats bit for bit.

An *operand* is a pointer or None, and its walk: a batch's strides as in rows.py, the step from token to token, and the
step along the last dimension.
READINGS has each operand's RUN (-1 if it is absent), and then whether each varies from row to row.
"""

from math import gcd, prod
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.accelerator import Gpu
from opreg.backends.schedule import ceil_div, ceil_pow2
from opreg.backends.triton.common import dot, matrix_tile, narrow
from opreg.backends.triton.launcher import Launch, register
from opreg.backends.triton.rows import column_sums, offset_of
from opreg.contract import Blank
from opreg.dispatch.call import Call
from opreg.forms.attention import Attention, last_step
from opreg.forms.rows import access_width
from opreg.ops.attention import attention, attention_backward, attention_for_training, sdpa_is_as_fast

LARGEST_HEAD = 128
# By the bytes in a head, up to: queries and keys in a tile, and pipeline stages. All fit 99 KB of shared memory.
TILES = {128: (64, 64, 3), 256: (64, 32, 2), 512: (32, 32, 1)}
PROGRAMS_PER_MULTIPROCESSOR = 4

LOG2E = constexpr(1.4426950408889634)
# The order of the operands. The last two are what a pass writes.
Q, K, V, MASK, BIAS0, BIAS1, OUT, STATISTICS, GRAD, DELTA, FIRST, SECOND, OPERANDS = map(constexpr, range(13))


@triton.jit
def _at(
    call: tl.tuple, WHICH: constexpr, row: tensor, column: tensor, lengths: tl.tuple, READINGS: constexpr
) -> tl.tuple:
    """Pointers to elements of operand WHICH's matrix, and which are inside it."""
    bases, walks, batch, shape = call
    walk = walks[WHICH]
    steps = walk[len(walk) - 2], walk[len(walk) - 1]
    if not READINGS[WHICH + OPERANDS]:
        row = tl.zeros((1, 1), tl.int32)
    return matrix_tile(bases[WHICH], offset_of(batch, walk, shape), steps, row, column, lengths, True, READINGS[WHICH])


@triton.jit
def _load(
    call: tl.tuple, WHICH: constexpr, row: tensor, column: tensor, lengths: tl.tuple, READINGS: constexpr
) -> tensor:
    pointers, inside = _at(call, WHICH, row, column, lengths, READINGS)
    return tl.load(pointers, inside, 0)


@triton.jit
def _heads(
    call: tl.tuple, WHICH: constexpr, token: tensor, tokens: tensor, size: tensor, D: constexpr, READINGS: constexpr
) -> tensor:
    return _load(call, WHICH, token[:, None], tl.arange(0, D)[None, :], (tokens, size), READINGS)


@triton.jit
def _store(
    call: tl.tuple, WHICH: constexpr, token: tensor, tokens: tensor, size: tensor, values: tensor, READINGS: constexpr
) -> None:
    pointers, inside = _at(
        call, WHICH, token[:, None], tl.arange(0, values.shape[1])[None, :], (tokens, size), READINGS
    )
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), inside)


@triton.jit
def _per_query(call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor) -> tensor:
    """Pointers into one line of the statistics, or of delta."""
    bases, walks, batch, shape = call
    return bases[WHICH] + offset_of(batch, walks[WHICH], shape) + line * walks[WHICH][len(walks[WHICH]) - 2] + query


@triton.jit
def _scores(
    call: tl.tuple, q: tensor, k: tensor, query: tensor, key: tensor, lengths: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr,
) -> tensor:  # fmt: skip
    row, column = query[:, None], key[None, :]
    scores = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32), False)
    if READINGS[BIAS0] >= 0:
        scores = tl.fma(scores, scale, _load(call, BIAS0, row, column, lengths, READINGS).to(tl.float32))
    else:
        scores *= scale
    if READINGS[BIAS1] >= 0:
        scores += _load(call, BIAS1, row, column, lengths, READINGS).to(tl.float32)
    if READINGS[MASK] >= 0:  # noqa: SIM108
        kept = _load(call, MASK, row, column, lengths, READINGS) != 0  # which is false past the last key
    else:
        kept = column < lengths[1]
    if CAUSAL:
        kept = kept & (column <= row + (lengths[1] - lengths[0]))
    return tl.where(kept, scores, -float("inf"))


@triton.jit
def _queries(
    call: tl.tuple, query: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr
) -> tl.tuple:
    """For the backward: q, the incoming gradient and the statistics. Past the last query, probabilities are 0."""
    peak = tl.load(_per_query(call, STATISTICS, 0, query), query < sizes[0], 0.0)
    logarithm = tl.load(_per_query(call, STATISTICS, 1, query), query < sizes[0], float("inf"))
    q, grad = (
        _heads(call, Q, query, sizes[0], sizes[2], D, READINGS),
        _heads(call, GRAD, query, sizes[0], sizes[3], DV, READINGS),
    )
    return q, grad, peak[:, None], logarithm[:, None]


@triton.jit
def _keys(call: tl.tuple, key: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr) -> tl.tuple:
    return _heads(call, K, key, sizes[1], sizes[2], D, READINGS), _heads(call, V, key, sizes[1], sizes[3], DV, READINGS)


@triton.jit
def _gradients(
    call: tl.tuple, queries: tl.tuple, keys: tl.tuple, delta: tensor, query: tensor, key: tensor, sizes: tl.tuple,
    scale: tensor, READINGS: constexpr, CAUSAL: constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's probabilities, and the gradient of its scores."""
    q, grad, peak, logarithm = queries
    scores = _scores(call, q, keys[0], query, key, (sizes[0], sizes[1]), scale, READINGS, CAUSAL)
    probabilities = tl.exp2(tl.fma(scores - peak, LOG2E, -logarithm))
    return probabilities, probabilities * (dot(grad, tl.trans(keys[1]), tl.zeros_like(scores), False) - delta[:, None])


@triton.jit
def _forward(
    call: tl.tuple, query: tensor, end: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries, keys = sizes[0], sizes[1]
    held = _heads(call, Q, query, queries, sizes[2], D, READINGS)
    # The peak stays finite, so a row with nothing left has terms of 0 and not NaN.
    peak, total = tl.full((M,), -3.4028234663852886e38, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, DV), tl.float32)
    for left in range(0, end, N):
        key = left + tl.arange(0, N)
        kv = _keys(call, key, sizes, D, DV, READINGS)
        scores = _scores(call, held, kv[0], query, key, (queries, keys), scale, READINGS, CAUSAL)
        higher = tl.maximum(peak, tl.max(scores, 1))
        terms, shrink = tl.exp2((scores - higher[:, None]) * LOG2E), tl.exp2((peak - higher) * LOG2E)
        sums = dot(narrow(terms, T), kv[1], sums * shrink[:, None], False)
        peak, total = higher, tl.fma(total, shrink, tl.sum(terms, 1))
    nothing = total == 0
    total = tl.where(nothing, 1.0, total)
    _store(call, OUT, query, queries, sizes[3], sums * (1 / total)[:, None], READINGS)
    tl.store(_per_query(call, STATISTICS, 0, query), tl.where(nothing, 0.0, peak), query < queries)
    tl.store(_per_query(call, STATISTICS, 1, query), tl.where(nothing, float("inf"), tl.log2(total)), query < queries)


@triton.jit
def _query_gradients(
    call: tl.tuple, query: tensor, end: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    """Delta is grad · out, but out was rounded. Where the values have much in common, that error can outgrow dq.

    A row's score gradients should add up to 0, so their excess is delta's error. It corrects dq, and delta for the
    passes that follow.
    """
    queries = sizes[0]
    held = _queries(call, query, sizes, D, DV, READINGS)
    result = _heads(call, OUT, query, queries, sizes[3], DV, READINGS)
    deltas, excess = tl.sum(result.to(tl.float32) * held[1].to(tl.float32), 1), tl.zeros((M,), tl.float32)
    sums, mean_key = tl.zeros((M, D), tl.float32), tl.zeros((M, D), tl.float32)
    for left in range(0, end, N):
        key = left + tl.arange(0, N)
        kv = _keys(call, key, sizes, D, DV, READINGS)
        probabilities, d_scores = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL)
        sums = dot(narrow(d_scores, T), kv[0], sums, False)
        mean_key = dot(narrow(probabilities, T), kv[0], mean_key, False)
        excess += tl.sum(d_scores, 1)
    tl.store(_per_query(call, DELTA, 0, query), deltas + excess, query < queries)
    _store(call, FIRST, query, queries, sizes[2], (sums - excess[:, None] * mean_key) * scale, READINGS)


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
    own = bases, walks, program.to(tl.int64) * members, shape
    kv, dk, dv = (
        _keys(own, key, sizes, D, DV, READINGS),
        tl.zeros((N, D), tl.float32),
        tl.zeros((N, DV), tl.float32),
    )
    for member in range(members):
        call = bases, walks, own[2] + member, shape
        for top in range(tl.maximum(left + queries - keys, 0) // M * M if CAUSAL else 0, queries, M):
            query = top + tl.arange(0, M)
            held = _queries(call, query, sizes, D, DV, READINGS)
            deltas = tl.load(_per_query(call, DELTA, 0, query), query < queries, 0.0)
            tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL)
            dv = _add_product(dv, tl.trans(narrow(tile[0], T)), held[1])
            dk = _add_product(dk, tl.trans(narrow(tile[1], T)), held[0])
    _store(own, FIRST, key, keys, sizes[2], dk * scale, READINGS)
    _store(own, SECOND, key, keys, sizes[3], dv, READINGS)


@triton.jit
def _bias_gradient(
    operands: tl.tuple, program: tensor, left: tensor, members: tensor, parts: tensor, part_size: tensor,
    sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries, keys = sizes[0], sizes[1]
    bases, walks, shape = operands
    key = left + tl.arange(0, N)
    # A bias that the queries share is summed over all their tiles too.
    BY_QUERY: constexpr = READINGS[FIRST + OPERANDS]
    tiles = tl.cdiv(queries, M)
    spread, inner = (tiles, 1) if BY_QUERY else (1, tiles)
    top, program = program % spread * M, (program // spread).to(tl.int64)
    part, start = program % parts, program // parts * members
    sums = tl.zeros((M, N), tl.float32)
    for step in range(part, members * inner, parts):
        call, query = (
            (bases, walks, start + step // inner, shape),
            top + tl.cast(step % inner, tl.int32) * M + tl.arange(0, M),
        )
        held, kv = _queries(call, query, sizes, D, DV, READINGS), _keys(call, key, sizes, D, DV, READINGS)
        deltas = tl.load(_per_query(call, DELTA, 0, query), query < queries, 0.0)
        sums += _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL)[1]
    row = (top + tl.arange(0, M))[:, None]
    pointers, inside = _at((bases, walks, start, shape), FIRST, row, key[None, :], (queries, keys), READINGS)
    terms = sums if BY_QUERY else tl.sum(sums, 0, keep_dims=True)
    tl.store(pointers + part * part_size, narrow(terms, pointers.dtype.element_ty), inside)


@triton.jit
def attention_pass(
    q: tensor, k: tensor, v: tensor, mask: tensor, bias0: tensor, bias1: tensor, out: tensor, statistics: tensor,
    grad: tensor, delta: tensor, first: tensor, second: tensor,
    w0: tl.tuple, w1: tl.tuple, w2: tl.tuple, w3: tl.tuple, w4: tl.tuple, w5: tl.tuple, w6: tl.tuple, w7: tl.tuple,
    w8: tl.tuple, w9: tl.tuple, w10: tl.tuple, w11: tl.tuple,
    shape: tl.tuple, sizes: tl.tuple, members: tensor, parts: tensor, part_size: tensor, scale: tensor,
    PASS: constexpr, READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr,
) -> None:  # fmt: skip
    """`sizes` is the queries, the keys and both head sizes. A group of `members` matrices adds up to one result."""
    bases = q, k, v, mask, bias0, bias1, out, statistics, grad, delta, first, second
    walks = w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11
    queries, keys = tl.cast(sizes[0], tl.int32), tl.cast(sizes[1], tl.int32)
    sizes = queries, keys, tl.cast(sizes[2], tl.int32), tl.cast(sizes[3], tl.int32)
    T: constexpr = q.dtype.element_ty
    program = tl.program_id(0)

    if PASS == "forward" or PASS == "dq":
        top = program % tl.cdiv(queries, M) * M
        call, query = (bases, walks, (program // tl.cdiv(queries, M)).to(tl.int64), shape), top + tl.arange(0, M)
        end = tl.minimum(keys, top + M + keys - queries) if CAUSAL else keys
        if PASS == "forward":
            _forward(call, query, end, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T)
        else:
            _query_gradients(call, query, end, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T)
    else:
        left, rest, operands = program % tl.cdiv(keys, N) * N, program // tl.cdiv(keys, N), (bases, walks, shape)
        if PASS == "dkv":
            _key_gradients(operands, rest, left, members, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T)
        else:
            _bias_gradient(
                operands, rest, left, members, parts, part_size, sizes, scale, READINGS, CAUSAL, M, N, D, DV, T
            )


def _run(tensor: Any, walk: tuple[int, ...]) -> int:
    if tensor is None:
        return -1
    width = access_width((tensor, walk))
    return width and gcd(tensor.shape[-1], width)


def _launch(form: Attention, name: str, gpu: Gpu, delta: Any = None, written: Any = (None, None)) -> list[Launch]:
    (queries, keys), size, value_size = form.lengths, form.q.shape[-1], form.v.shape[-1]
    d, dv = max(ceil_pow2(size), 16), max(ceil_pow2(value_size), 16)
    m, n, stages = next(tile for most, tile in TILES.items() if max(d, dv) * form.q.element_size() <= most)
    biases = (*form.biases, None, None)[:2]
    tensors = [form.q, form.k, form.v, form.mask, *biases, form.out, form.statistics, form.grad, delta, *written]
    rows, members = form.batches(tensors, written[0] if name in ("dkv", "dbias") else None)
    walks = [(*strides, last_step(tensor)) for tensor, strides in zip(tensors, rows.strides)]
    like_scores = (MASK.value, BIAS0.value, BIAS1.value, FIRST.value if name == "dbias" else None)
    by_row = [i not in like_scores or walk[-2] != 0 for i, walk in enumerate(walks)]
    readings = (*map(_run, tensors, walks), *by_row)

    groups, parts, part_size, sums = rows.count // max(members, 1), 1, 0, []
    blocks = groups * ceil_div(queries, m)
    if name == "dkv":
        blocks = prod(form.k.shape[:-2]) * ceil_div(keys, n)
    if name == "dbias":
        by_query, part_size = by_row[FIRST.value], prod(written[0].shape)
        blocks = (blocks if by_query else groups) * ceil_div(keys, n)
        steps = members * (1 if by_query else ceil_div(queries, m))
        parts = min(steps, ceil_div(gpu.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR, max(blocks, 1)))
        if form.q.numel() == 0 or last_step(written[0]) == 0:
            parts = 0  # a softmax ignores what is the same for all keys, and the sum of no parts is 0
        if parts != 1:
            tensors[FIRST.value] = Blank((parts, part_size), torch.float32)
            sums = [column_sums(tensors[FIRST.value], written[0], None)]
    constants = {"PASS": name, "READINGS": readings, "CAUSAL": form.causal, "M": m, "N": n, "D": d, "DV": dv}
    shape, sizes = (rows.count, 2, *rows.sizes), (queries, keys, size, value_size)
    integers: Any = (*walks, shape, sizes, members, parts, part_size)
    return [
        Launch(attention_pass, constants, blocks * parts, 4, tensors, integers, (form.scale,), stages=stages),
        *sums,
    ]


def schedule(form: Attention, gpu: Gpu) -> list[Launch]:
    if form.grad is None:
        return _launch(form, "forward", gpu)
    dq, dk, dv, *d_biases = form.outputs
    delta = Blank((*form.q.shape[:-2], 1, form.q.shape[-2]), torch.float32)
    launches = _launch(form, "dq", gpu, delta, (dq, None)) + _launch(form, "dkv", gpu, delta, (dk, dv))
    return launches + [
        launch for blank in d_biases if blank for launch in _launch(form, "dbias", gpu, delta, (blank, None))
    ]


def _declines(call: Call) -> str | None:
    size = max(call.form.q.shape[-1], call.form.v.shape[-1])
    if max(call.form.lengths) >= 1 << 30:
        return "a sequence has 2^30 tokens or more"
    return f"the head size is {size}, and the kernel takes up to {LARGEST_HEAD}" if size > LARGEST_HEAD else None


register([attention, attention_for_training, attention_backward], schedule, declines=_declines, slower=sdpa_is_as_fast)
