"""Attention that never stores its scores.

Each gradient is a sum along another axis: dq over keys, dk and dv over queries, and a bias's over the matrices that
share it. So each has a pass of its own that works the probabilities out again. That needs no atomics and no workspace
the size of the scores, and repeats bit for bit.

An *operand* is a pointer or None, and its walk: a batch's strides as in rows.py, the step from token to token, and the
step along the last dimension. A *call* is the operands' pointers, their walks, the batch's shape, a matrix's number and
that of the first in its group. READINGS has each operand's RUN (-1 if it is absent); then whether each varies from row
to row; then whether each is transposed; and last WHOLE and SHARED.
"""

from math import gcd, prod
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.accelerator import Gpu
from opreg.backends.schedule import ceil_div, ceil_pow2
from opreg.backends.triton.attention_bias import arranged
from opreg.backends.triton.common import dot, matrix_tile, multiple, narrow
from opreg.backends.triton.launcher import Launch, register
from opreg.backends.triton.rows import column_sums, offset_of
from opreg.contract import Blank
from opreg.dispatch.call import Call
from opreg.forms.attention import Attention, last_step
from opreg.forms.rows import access_width
from opreg.ops.attention import attention, attention_backward, attention_for_training, sdpa_is_as_fast

LARGEST_HEAD = 128
# For each pass, by the bytes in a head, up to: queries and keys in a tile, pipeline stages and registers. All fit 99 KB
# of shared memory.
_Tiles = dict[int, tuple[int, int, int, int | None]]
_WIDE: _Tiles = {256: (64, 32, 2, None), 512: (32, 32, 1, None)}
TILES: dict[str, _Tiles] = {
    "forward": {64: (128, 32, 3, 128), 128: (64, 64, 3, None), **_WIDE},
    "dq": {128: (64, 32, 3, None), **_WIDE},
    "dkv": {64: (32, 128, 3, None), 128: (32, 64, 3, None), 256: (32, 64, 2, None), 512: (32, 32, 1, None)},
    "dbias": {64: (64, 64, 3, 168), 128: (64, 64, 2, None), **_WIDE},
}
PROGRAMS_PER_MULTIPROCESSOR = 6  # whole waves, whether two or three fit

LOG2E = constexpr(1.4426950408889634)
# The order of the operands. The last two are what a pass writes.
Q, K, V, MASK, BIAS0, BIAS1, OUT, STATISTICS, REMAINDER, GRAD, DELTA, FIRST, SECOND, OPERANDS = map(
    constexpr, range(14)
)
# Whether all tiles lie inside their matrices, and the operand that a group shares, which is then loaded only once.
WHOLE, SHARED = constexpr(39), constexpr(40)


@triton.jit
def _at(
    call: tl.tuple, WHICH: constexpr, row: tensor, column: tensor, lengths: tl.tuple, READINGS: constexpr
) -> tl.tuple:
    """Pointers to elements of operand WHICH's matrix, and which are inside it."""
    bases, walks, shape, batch, first = call
    walk = walks[WHICH]
    start = offset_of(first if READINGS[SHARED] == WHICH else batch, walk, shape)
    steps = walk[len(walk) - 2], walk[len(walk) - 1]
    if not READINGS[WHICH + OPERANDS]:
        row = tl.zeros((1, 1), tl.int32)
    return matrix_tile(
        bases[WHICH], start, steps, row, column, lengths, not READINGS[WHICH + 2 * OPERANDS], READINGS[WHICH]
    )


@triton.jit
def _load(
    call: tl.tuple, WHICH: constexpr, row: tensor, column: tensor, lengths: tl.tuple, READINGS: constexpr
) -> tensor:
    pointers, inside = _at(call, WHICH, row, column, lengths, READINGS)
    return tl.load(pointers) if READINGS[WHOLE] else tl.load(pointers, inside, 0)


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
def _per_query(
    call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor, queries: tensor, READINGS: constexpr
) -> tl.tuple:
    """Pointers into one line of the statistics, or of delta, and which are inside it."""
    bases, walks, shape, batch, _ = call
    RUN: constexpr = READINGS[WHICH] if READINGS[WHICH] > 0 else 1
    start = offset_of(batch, walks[WHICH], shape) + line * walks[WHICH][len(walks[WHICH]) - 2]
    return bases[WHICH] + multiple(start, RUN) + query, (query < multiple(queries, RUN)) | READINGS[WHOLE]


@triton.jit
def _read_line(
    call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor, queries: tensor, past: constexpr,
    READINGS: constexpr,
) -> tensor:  # fmt: skip
    pointers, inside = _per_query(call, WHICH, line, query, queries, READINGS)
    return tl.load(pointers, inside, past)


@triton.jit
def _write_line(
    call: tl.tuple, WHICH: constexpr, line: constexpr, query: tensor, queries: tensor, values: tensor,
    READINGS: constexpr,
) -> None:  # fmt: skip
    pointers, inside = _per_query(call, WHICH, line, query, queries, READINGS)
    tl.store(pointers, values, inside)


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
        scores = tl.fma(products, scale, _load(call, BIAS0, query, key, sizes, READINGS).to(tl.float32))
    else:
        scores = products * scale
    if READINGS[BIAS1] >= 0:
        scores += _load(call, BIAS1, query, key, sizes, READINGS).to(tl.float32)
    if READINGS[SHARED] == MASK:
        pass  # the pass for dk and dv applies it once, to its results
    elif READINGS[MASK] >= 0:  # it reads as 0 past the last key
        scores = tl.where(_load(call, MASK, query, key, sizes, READINGS) != 0, scores, -float("inf"))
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
    peak = _read_line(call, STATISTICS, 0, query, sizes[0], 0.0, READINGS)
    logarithm = _read_line(call, STATISTICS, 1, query, sizes[0], float("inf"), READINGS)
    q = _heads(call, Q, query, sizes[0], sizes[2], D, READINGS)
    return q, _heads(call, GRAD, query, sizes[0], sizes[3], DV, READINGS), peak, logarithm


@triton.jit
def _deltas(call: tl.tuple, query: tensor, sizes: tl.tuple, READINGS: constexpr) -> tensor:
    return _read_line(call, DELTA, 0, query, sizes[0], 0.0, READINGS)


@triton.jit
def _keys(call: tl.tuple, key: tensor, sizes: tl.tuple, D: constexpr, DV: constexpr, READINGS: constexpr) -> tl.tuple:
    return _heads(call, K, key, sizes[1], sizes[2], D, READINGS), _heads(call, V, key, sizes[1], sizes[3], DV, READINGS)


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
    held = _heads(call, Q, query, queries, sizes[2], D, READINGS)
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
    _store(call, OUT, query, queries, sizes[3], result, READINGS)
    if READINGS[REMAINDER] >= 0:
        _store(call, REMAINDER, query, queries, sizes[3], result - narrow(result, T).to(tl.float32), READINGS)
    if READINGS[STATISTICS] >= 0:
        _write_line(call, STATISTICS, 0, query, queries, tl.where(nothing, 0.0, peak), READINGS)
        _write_line(call, STATISTICS, 1, query, queries, tl.where(nothing, float("inf"), tl.log2(total)), READINGS)


@triton.jit
def _query_gradients(
    call: tl.tuple, query: tensor, end: tensor, sizes: tl.tuple, scale: tensor,
    READINGS: constexpr, CAUSAL: constexpr, M: constexpr, N: constexpr, D: constexpr, DV: constexpr, T: constexpr,
) -> None:  # fmt: skip
    queries = sizes[0]
    held = _queries(call, query, sizes, D, DV, READINGS)
    result = _heads(call, OUT, query, queries, sizes[3], DV, READINGS).to(tl.float32)
    if READINGS[REMAINDER] >= 0:
        result += _heads(call, REMAINDER, query, queries, sizes[3], DV, READINGS).to(tl.float32)
    deltas, sums = tl.sum(result * held[1].to(tl.float32), 1), tl.zeros((M, D), tl.float32)
    if READINGS[REMAINDER] < 0:  # a row's score gradients should add up to 0, so their sum is delta's error
        excess = tl.zeros((M,), tl.float32)
        for left in range(0, end, N):
            key = left + tl.arange(0, N)
            kv = _keys(call, key, sizes, D, DV, READINGS)
            tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL, 1)
            excess += tl.sum(tile[0] * tile[1], 1)
        deltas += excess
    _write_line(call, DELTA, 0, query, queries, deltas, READINGS)
    for left in range(0, end, N):
        key = left + tl.arange(0, N)
        kv = _keys(call, key, sizes, D, DV, READINGS)
        tile = _gradients(call, held, kv, deltas, query, key, sizes, scale, READINGS, CAUSAL, 1)
        sums = dot(narrow(tile[0] * tile[1], T), kv[0], sums, False)
    _store(call, FIRST, query, queries, sizes[2], sums * scale, READINGS)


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
        kept = _load(own, MASK, key, key[:, None], sizes, READINGS) != 0
        dk, dv = tl.where(kept, dk, 0.0), tl.where(kept, dv, 0.0)
    _store(own, FIRST, key, keys, sizes[2], dk * scale, READINGS)
    _store(own, SECOND, key, keys, sizes[3], dv, READINGS)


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
    pointers, inside = _at((bases, walks, shape, first, first), FIRST, row, key[None, :], sizes, READINGS)
    terms = sums if BY_QUERY else tl.sum(sums, 0, keep_dims=True)
    tl.store(pointers + part * part_size, narrow(terms, pointers.dtype.element_ty), inside)


@triton.jit
def _as(numbers: tl.tuple, TYPE: constexpr) -> tl.tuple:
    result = ()  # type: Any
    for i in tl.static_range(len(numbers)):
        result = result + (tl.cast(numbers[i], TYPE),)  # noqa: RUF005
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
    walks = ()  # type: Any
    for i in tl.static_range(OPERANDS):
        walks = walks + (_as(strides[i * LENGTH : (i + 1) * LENGTH], INDEX),)  # noqa: RUF005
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


def _run(tensor: Any, walk: tuple[int, ...], transposed: bool) -> int:
    if tensor is None:
        return -1
    width = access_width((tensor, (*walk[:-2], walk[-1], walk[-2]) if transposed else walk))
    return width and gcd(tensor.shape[-2 if transposed else -1], width)


def _launch(
    form: Attention,
    name: str,
    gpu: Gpu,
    biases: list[Any],
    delta: Any = None,
    written: Any = (None, None),
    shared: int = -1,
) -> list[Launch]:
    (queries, keys), size, value_size = form.lengths, form.q.shape[-1], form.v.shape[-1]
    d, dv = max(ceil_pow2(size), 16), max(ceil_pow2(value_size), 16)
    # float32 does without the tensor cores, and takes the smallest tiles.
    head_bytes = 512 if form.q.dtype == torch.float32 else 2 * max(d, dv)
    m, n, stages, registers = next(tile for most, tile in TILES[name].items() if head_bytes <= most)
    m, n = (size // 2 if size == 128 and -length % size >= 64 else size for size, length in ((m, queries), (n, keys)))
    biases = [*biases, None, None][:2]
    tensors = [form.q, form.k, form.v, form.mask, *biases, form.out, form.statistics, form.remainder, form.grad]
    tensors += [delta, *written]
    rows, members = form.batches(tensors, written[0] if name in ("dkv", "dbias") else None)
    walks = [(*strides, last_step(tensor)) for tensor, strides in zip(tensors, rows.strides)]
    like_scores = (MASK.value, BIAS0.value, BIAS1.value, FIRST.value if name == "dbias" else None)
    by_row = [i not in like_scores or walk[-2] != 0 for i, walk in enumerate(walks)]
    if name == "dkv" and form.mask is not None and not by_row[MASK.value] and members == 1:
        shared = MASK.value
    whole = (queries % m, keys % n, size, value_size) == (0, 0, d, dv)
    transposed = [i in (BIAS0.value, BIAS1.value) and walk[-2] == 1 != walk[-1] for i, walk in enumerate(walks)]
    readings = (*map(_run, tensors, walks, transposed), *by_row, *transposed, whole, shared)
    reach = (max(queries, keys, d, dv) + 128) * max(sum(walk[-2:]) for walk in walks)

    groups, parts, part_size, sums = rows.count // max(members, 1), 1, 0, []
    blocks = groups * ceil_div(queries, m)
    if name == "dkv":
        blocks = prod(form.k.shape[:-2]) * ceil_div(keys, n)
    if name == "dbias":
        by_query, part_size = by_row[FIRST.value], prod(written[0].shape)
        blocks = (blocks if by_query else groups) * ceil_div(keys, n)
        steps = members * (1 if by_query else ceil_div(queries, m))
        parts = min(steps, max(gpu.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR // max(blocks, 1), 1))
        if form.q.numel() == 0 or last_step(written[0]) == 0:
            parts = 0  # a softmax ignores what is the same for all keys, and the sum of no parts is 0
        if parts != 1:
            tensors[FIRST.value] = Blank((parts, part_size), torch.float32)
            sums = [column_sums(tensors[FIRST.value], written[0], None)]
    constants = {"PASS": name, "READINGS": readings, "CAUSAL": form.causal, "M": m, "N": n, "D": d, "DV": dv}
    constants["NARROW"] = rows.index_dtype(max(reach, rows.count * queries)) == torch.int32
    shape, sizes = (rows.count, 2, *rows.sizes), (queries, keys, size, value_size)
    integers: Any = (sum(walks, ()), shape, sizes, members, parts, part_size)
    return [
        Launch(
            attention_pass,
            constants,
            blocks * parts,
            4,
            tensors,
            integers,
            (form.scale,),
            stages=stages,
            registers=registers,
        ),
        *sums,
    ]


def schedule(form: Attention, gpu: Gpu) -> list[Launch]:
    biases, launches = arranged(form, transposed=False)
    if form.grad is None:
        return launches + _launch(form, "forward", gpu, biases)
    dq, dk, dv, *d_biases = form.outputs
    delta = Blank((*form.q.shape[:-2], 1, form.q.shape[-2]), torch.float32)
    flipped, flipping = arranged(form, transposed=True)
    launches += flipping + _launch(form, "dq", gpu, biases, delta, (dq, None))
    launches += _launch(form, "dkv", gpu, flipped, delta, (dk, dv))
    for i, blank in enumerate(d_biases):
        launches += _launch(form, "dbias", gpu, biases, delta, (blank, None), BIAS0.value + i) if blank else []
    return launches


def _declines(call: Call) -> str | None:
    size = max(call.form.q.shape[-1], call.form.v.shape[-1])
    if max(call.form.lengths) >= 1 << 30:
        return "a sequence has 2^30 tokens or more"
    return f"the head size is {size}, and the kernel takes up to {LARGEST_HEAD}" if size > LARGEST_HEAD else None


register([attention, attention_for_training, attention_backward], schedule, declines=_declines, slower=sdpa_is_as_fast)
