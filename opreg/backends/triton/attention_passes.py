"""FlashAttention with a mask and biases: the scores are never stored. A tile has BLOCK_M queries and BLOCK_N keys.

Each gradient is a sum along another axis: dq over keys, dk and dv over queries, and dbias over the matrices that share
the bias. So each has a pass of its own that recomputes the probabilities. That needs no atomics and no workspace the
size of the scores, and is deterministic. Where determinism is not asked for, the dq pass adds up one dbias by atomics.
"""
# Triton grows tuples in unrolled loops.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.attention_operands import (
    DELTA,
    LOG_SUM,
    MASK,
    OUT,
    REMAINDER,
    RESULT0,
    RESULT1,
    ROW_MAX,
    ROW_STATS,
    Matrices,
    Q,
    Sizes,
    load_tile,
    load_tokens,
    operand_pointers,
    store_per_query,
    store_tokens,
)
from opreg.backends.triton.attention_tiles import (
    add_dot,
    dot_transposed,
    load_delta,
    load_kv,
    load_queries,
    masked_scores,
    recompute,
)
from opreg.backends.triton.common import LOG2E, cast_all, dot, round_to, runtime_range
from opreg.backends.triton.online_softmax import add_keys, no_keys_yet, total
from opreg.backends.triton.rows import Shape


@triton.jit
def _forward(
    at: Matrices, query: tensor, key_end: tensor, sizes: Sizes, scale: tensor, CONFIG: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_D: constexpr, BLOCK_DV: constexpr,
) -> None:  # fmt: skip
    q = load_tokens(at, Q, query, sizes.seqlen_q, sizes.head_dim, BLOCK_D, CONFIG)
    acc, row_max, row_sums = no_keys_yet(BLOCK_M, BLOCK_DV)
    for key0 in runtime_range(0, key_end, BLOCK_N):
        key = key0 + tl.arange(0, BLOCK_N)
        k, v = load_kv(at, key, sizes, BLOCK_D, BLOCK_DV, CONFIG)
        scores = masked_scores(at, dot_transposed(q, k), query[:, None], key[None, :], sizes, scale, CONFIG)
        acc, row_max, row_sums = add_keys(acc, row_max, row_sums, scores, v, LOG2E)
    row_sum = total(row_sums)
    all_masked = row_sum == 0
    row_sum = tl.where(all_masked, 1.0, row_sum)
    out = acc * (1 / row_sum)[:, None]
    store_tokens(at, OUT, query, sizes.seqlen_q, sizes.head_dim_v, out, CONFIG)
    if CONFIG.present[REMAINDER]:
        remainder = out - round_to(out, q.dtype).to(tl.float32)
        store_tokens(at, REMAINDER, query, sizes.seqlen_q, sizes.head_dim_v, remainder, CONFIG)
    if CONFIG.present[ROW_STATS]:
        store_per_query(at, ROW_STATS, ROW_MAX, query, sizes, tl.where(all_masked, 0.0, row_max), CONFIG)
        log_sum = tl.where(all_masked, float("inf"), tl.log2(row_sum))
        store_per_query(at, ROW_STATS, LOG_SUM, query, sizes, log_sum, CONFIG)


@triton.jit
def _compute_delta(
    at: Matrices, queries: tl.tuple, query: tensor, key_end: tensor, sizes: Sizes, scale: tensor, CONFIG: constexpr,
    BLOCK_N: constexpr, BLOCK_D: constexpr, BLOCK_DV: constexpr,
) -> tensor:  # fmt: skip
    """Each query's delta = grad · out, which is also stored for the later passes."""
    out = load_tokens(at, OUT, query, sizes.seqlen_q, sizes.head_dim_v, BLOCK_DV, CONFIG).to(tl.float32)
    if CONFIG.present[REMAINDER]:
        out += load_tokens(at, REMAINDER, query, sizes.seqlen_q, sizes.head_dim_v, BLOCK_DV, CONFIG).to(tl.float32)
    delta = tl.sum(out * queries[1].to(tl.float32), 1)
    if not CONFIG.present[REMAINDER]:  # a row's score gradients should add up to 0, so their sum is delta's error
        error = tl.zeros_like(delta)
        for key0 in runtime_range(0, key_end, BLOCK_N):
            key = key0 + tl.arange(0, BLOCK_N)
            kv = load_kv(at, key, sizes, BLOCK_D, BLOCK_DV, CONFIG)
            p, dp = recompute(at, queries, kv, delta, query, key, sizes, scale, CONFIG, 1)
            error += tl.sum(p * dp, 1)
        delta += error
    store_per_query(at, DELTA, 0, query, sizes, delta, CONFIG)
    return delta


@triton.jit
def _dq(
    operands: tl.tuple, program: tensor, query: tensor, key_end: tensor, group_size: tensor, sizes: Sizes,
    scale: tensor, CONFIG: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_D: constexpr, BLOCK_DV: constexpr,
    BLOCK_B: constexpr,
) -> None:  # fmt: skip
    """dq for BLOCK_B matrices of a group. Their terms of any dbias are added first, which saves atomics."""
    programs = tl.cdiv(group_size, BLOCK_B)
    group_start, b0 = program // programs * group_size, program % programs * BLOCK_B
    batches, queries, deltas, dq = (), (), (), ()
    for b in tl.static_range(BLOCK_B):
        # Past the group's end the last matrix repeats. It stores the same dq again, and adds nothing to dbias.
        batches += (group_start + tl.minimum(b0 + b, group_size - 1),)
        at = Matrices(operands, batches[b], group_start)
        queries += (load_queries(at, query, sizes, BLOCK_D, BLOCK_DV, CONFIG),)
        deltas += (_compute_delta(at, queries[b], query, key_end, sizes, scale, CONFIG, BLOCK_N, BLOCK_D, BLOCK_DV),)
        dq += (tl.zeros((BLOCK_M, BLOCK_D), tl.float32),)
    for key0 in runtime_range(0, key_end, BLOCK_N):
        key, new_dq, d_bias = key0 + tl.arange(0, BLOCK_N), (), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for b in tl.static_range(BLOCK_B):
            current = Matrices(operands, batches[b], group_start)  # reusing `at` would carry it through the loop
            kv = load_kv(current, key, sizes, BLOCK_D, BLOCK_DV, CONFIG)
            p, dp = recompute(current, queries[b], kv, deltas[b], query, key, sizes, scale, CONFIG, 1)
            ds = p * dp
            new_dq += (dot(round_to(ds, kv[0].dtype), kv[0], dq[b]),)
            d_bias = ds if b == 0 else tl.fma(ds, (b0 + b < group_size).to(tl.float32), d_bias)
        dq = new_dq
        if CONFIG.present[RESULT1]:
            pointers, in_bounds = operand_pointers(current, RESULT1, query[:, None], key[None, :], sizes, CONFIG)
            tl.atomic_add(pointers, d_bias, in_bounds | CONFIG.even, sem="relaxed")
    for b in tl.static_range(BLOCK_B):
        at = Matrices(operands, batches[b], group_start)
        store_tokens(at, RESULT0, query, sizes.seqlen_q, sizes.head_dim, dq[b] * scale, CONFIG)


@triton.jit
def _dkv(
    operands: tl.tuple, group: tensor, key0: tensor, group_size: tensor, sizes: Sizes, scale: tensor,
    CONFIG: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_D: constexpr, BLOCK_DV: constexpr,
) -> None:  # fmt: skip
    """dk and dv for a tile of keys, summed over the queries of all the heads that share them (GQA)."""
    key, group_start = key0 + tl.arange(0, BLOCK_N), group * group_size
    first = Matrices(operands, group_start, group_start)
    kv = load_kv(first, key, sizes, BLOCK_D, BLOCK_DV, CONFIG)
    dk, dv = tl.zeros((BLOCK_N, BLOCK_D), tl.float32), tl.zeros((BLOCK_N, BLOCK_DV), tl.float32)
    for batch in runtime_range(group_start, group_start + group_size):
        at = Matrices(operands, batch, group_start)
        start = tl.maximum(key0 + sizes.seqlen_q - sizes.seqlen_k, 0) // BLOCK_M * BLOCK_M if CONFIG.causal else 0
        for query0 in runtime_range(start, sizes.seqlen_q, BLOCK_M):
            query = query0 + tl.arange(0, BLOCK_M)
            queries = load_queries(at, query, sizes, BLOCK_D, BLOCK_DV, CONFIG)
            q, grad, delta = queries[0], queries[1], load_delta(at, query, sizes, CONFIG)
            p, dp = recompute(at, queries, kv, delta, query, key, sizes, scale, CONFIG, 0)
            dv = add_dot(dv, round_to(p, q.dtype), grad)
            dk = add_dot(dk, round_to(p * dp, q.dtype), q)
    if CONFIG.shared == MASK:
        kept = load_tile(first, MASK, key, key[:, None], sizes, CONFIG) != 0
        dk, dv = tl.where(kept, dk, 0.0), tl.where(kept, dv, 0.0)
    store_tokens(first, RESULT0, key, sizes.seqlen_k, sizes.head_dim, dk * scale, CONFIG)
    store_tokens(first, RESULT1, key, sizes.seqlen_k, sizes.head_dim_v, dv, CONFIG)


@triton.jit
def _dbias(
    operands: tl.tuple, program: tensor, key0: tensor, group_size: tensor, splits: tensor, split_stride: tensor,
    sizes: Sizes, scale: tensor, CONFIG: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_D: constexpr,
    BLOCK_DV: constexpr,
) -> None:  # fmt: skip
    """A tile of dbias, summed over one split of its group, and over the queries too if they share the bias."""
    key = key0 + tl.arange(0, BLOCK_N)
    PER_QUERY: constexpr = CONFIG.has_rows[RESULT0]
    tiles = tl.cdiv(sizes.seqlen_q, BLOCK_M)
    query0, program = (program % tiles * BLOCK_M, program // tiles) if PER_QUERY else (0, program)
    split, group_start = program % splits, program // splits * group_size
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for i in runtime_range(split, group_size if PER_QUERY else group_size * tiles, splits):
        at = Matrices(operands, group_start + (i if PER_QUERY else i // tiles), group_start)
        query = tl.cast(query0 if PER_QUERY else i % tiles * BLOCK_M, tl.int32) + tl.arange(0, BLOCK_M)
        queries = load_queries(at, query, sizes, BLOCK_D, BLOCK_DV, CONFIG)
        kv, delta = load_kv(at, key, sizes, BLOCK_D, BLOCK_DV, CONFIG), load_delta(at, query, sizes, CONFIG)
        p, dp = recompute(at, queries, kv, delta, query, key, sizes, scale, CONFIG, 1)
        acc = tl.fma(p, dp, acc)
    first, row = Matrices(operands, group_start, group_start), (query0 + tl.arange(0, BLOCK_M))[:, None]
    pointers, in_bounds = operand_pointers(first, RESULT0, row, key[None, :], sizes, CONFIG)
    d_bias = acc if PER_QUERY else tl.sum(acc, 0, keep_dims=True)
    tl.store(pointers + split * split_stride, round_to(d_bias, pointers.dtype.element_ty), in_bounds)


@triton.jit
def attention_pass(
    q: tensor, k: tensor, v: tensor, mask: tensor, bias0: tensor, bias1: tensor, out: tensor, row_stats: tensor,
    remainder: tensor, grad: tensor, delta: tensor, result0: tensor, result1: tensor,
    strides: tl.tuple, batches: Shape, sizes: Sizes, group_size: tensor, splits: tensor, split_stride: tensor,
    scale: tl.float32, PASS: constexpr, CONFIG: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
    BLOCK_D: constexpr, BLOCK_DV: constexpr, BLOCK_B: constexpr, INT32_INDEX: constexpr,
) -> None:  # fmt: skip
    """The forward, or one PASS of the backward. `strides` has those of all the operands, one after another."""
    bases = q, k, v, mask, bias0, bias1, out, row_stats, remainder, grad, delta, result0, result1
    INDEX: constexpr = tl.int32 if INT32_INDEX else tl.int64
    EACH: constexpr = len(batches.sizes) + 3  # with the offset, and the two strides within a matrix
    all_strides = ()
    for i in tl.static_range(len(strides) // EACH):
        all_strides += (cast_all(strides[i * EACH : (i + 1) * EACH], INDEX),)
    operands = bases, all_strides, cast_all(batches.sizes, INDEX)
    seqlen_q, seqlen_k, head_dim, head_dim_v = cast_all(sizes, tl.int32)
    sizes = Sizes(seqlen_q, seqlen_k, head_dim, head_dim_v)
    group_size, splits, program = tl.cast(group_size, INDEX), tl.cast(splits, INDEX), tl.program_id(0)

    if PASS != "dkv" and PASS != "dbias":
        tiles = tl.cdiv(seqlen_q, BLOCK_M)
        query0, rest = program % tiles * BLOCK_M, (program // tiles).to(INDEX)
        query = query0 + tl.arange(0, BLOCK_M)
        end = tl.minimum(seqlen_k, query0 + BLOCK_M + seqlen_k - seqlen_q) if CONFIG.causal else seqlen_k
        if PASS == "forward":
            at = Matrices(operands, rest, rest)
            _forward(at, query, end, sizes, scale, CONFIG, BLOCK_M, BLOCK_N, BLOCK_D, BLOCK_DV)
        else:
            _dq(
                operands,
                rest,
                query,
                end,
                group_size,
                sizes,
                scale,
                CONFIG,
                BLOCK_M,
                BLOCK_N,
                BLOCK_D,
                BLOCK_DV,
                BLOCK_B,
            )
    else:
        tiles = tl.cdiv(seqlen_k, BLOCK_N)
        key0, rest = program % tiles * BLOCK_N, (program // tiles).to(INDEX)
        if PASS == "dkv":
            _dkv(operands, rest, key0, group_size, sizes, scale, CONFIG, BLOCK_M, BLOCK_N, BLOCK_D, BLOCK_DV)
        else:
            _dbias(
                operands, rest, key0, group_size, splits, split_stride, sizes, scale, CONFIG,
                BLOCK_M, BLOCK_N, BLOCK_D, BLOCK_DV,
            )  # fmt: skip
