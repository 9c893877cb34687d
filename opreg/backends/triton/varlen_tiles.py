"""How the kernels of packed and paged attention find their tiles, and what a tile's scores are.

A *row* is one query head of one token. The rows that read one key head are numbered token by token, and a tile holds
`block_m` of them, so the heads of a group share each load of k and v (GQA packing).

The host does not know the lengths. It launches enough programs for any, and each finds its sequence on the GPU. The
tokens before the first boundary and after the last count as two more sequences, which have nothing to attend to.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import as_multiple, cast_all, round_to, row_pointers, tanh

SEARCH_WIDTH = constexpr(128)  # boundaries that a program compares at once


class Config(NamedTuple):
    """What a kernel is compiled for."""

    block_m: int  # rows
    block_n: int  # keys
    group: int
    head_dim: int
    head_dim_v: int
    vec: int  # the vector width of the tensors that have rows
    kv_vec: int
    has_sinks: bool
    int32_index: bool  # for offsets within a sequence


class Sizes(NamedTuple):
    sequences: int
    tokens: int
    keys: int  # of all sequences or, in a cache, the most that one can have
    kv_heads: int
    before: int  # the keys that a query sees before its own position
    after: int


class Sequence(NamedTuple):
    """One sequence, and one of its key heads."""

    first_query: tensor  # its place among all the tokens
    queries: tensor
    first_key: tensor
    keys: tensor
    kv_head: tensor


@triton.jit
def as_int32(sizes: Sizes) -> Sizes:
    return Sizes(*cast_all(sizes, tl.int32))


@triton.jit
def clamped(value: tensor, highest: tensor) -> tensor:
    """An index from memory, in int32. A bad one fails an assert, but other threads may get to use it first."""
    return tl.minimum(tl.maximum(value, 0), highest).to(tl.int32)


@triton.jit
def _start(boundaries: tensor, stride: tensor, b: tensor, sequences: tensor, tokens: tensor) -> tensor:
    """Where sequence b starts, for b from -1 on."""
    start = tl.load(boundaries + b.to(tl.int64) * stride, (b >= 0) & (b <= sequences), 0)
    return tl.where(b > sequences, tokens, clamped(start, tokens))


@triton.jit
def span(boundaries: tensor, stride: tensor, b: tensor, sequences: tensor, tokens: tensor) -> tl.tuple:
    """The first token of sequence b, and its length."""
    start = _start(boundaries, stride, b, sequences, tokens)
    return start, tl.maximum(_start(boundaries, stride, b + 1, sequences, tokens) - start, 0)


@triton.jit
def find_tile(
    boundaries: tensor, stride: tensor, tile: tensor, sequences: tensor, tokens: tensor, PER_TOKEN: constexpr,
    BLOCK: constexpr,
) -> tl.tuple:  # fmt: skip
    """The sequence that has this tile, and the tile's first row in it. The row may lie past the sequence's end.

    Sequence b's first tile is number `first row // BLOCK + b + 1`. That leaves each enough tiles, with no prefix sum.
    """
    b, candidates = tl.full((), -1, tl.int32), sequences + 2
    while candidates > 1:
        step = tl.cdiv(candidates, SEARCH_WIDTH)
        ahead = tl.arange(0, SEARCH_WIDTH) * step
        firsts = _start(boundaries, stride, b + ahead, sequences, tokens) * PER_TOKEN // BLOCK + b + ahead + 1
        skipped = tl.max(tl.where((ahead < candidates) & (firsts <= tile), ahead, 0))
        b, candidates = b + skipped, tl.minimum(step, candidates - skipped)
    first_tile = _start(boundaries, stride, b, sequences, tokens) * PER_TOKEN // BLOCK + b + 1
    return b, tl.maximum(tile - first_tile, 0) * BLOCK


@triton.jit
def assert_boundary(boundaries: tensor, stride: tensor, b: tensor, tokens: tensor) -> None:
    boundary = boundaries + b.to(tl.int64) * stride
    previous, current = tl.load(boundary - stride, b > 0, 0), tl.load(boundary)
    tl.device_assert((previous <= current) & (current <= tokens), "cu_seqlens must rise from 0 to the tokens at most")


@triton.constexpr_function
def padded(head_dim: int) -> int:
    """The width of a tile for heads of this size."""
    return max(triton.next_power_of_2(head_dim), 16)


@triton.jit
def accumulator(ROWS: constexpr, HEAD_DIM: constexpr) -> tensor:
    return tl.zeros((ROWS, padded(HEAD_DIM)), tl.float32)


@triton.jit
def token_and_head(seq: Sequence, row: tensor, CONFIG: constexpr) -> tl.tuple:
    """Each row's token within its sequence, and its query head."""
    row = row.to(tl.uint32)  # which divides more cheaply
    return (row // CONFIG.group).to(tl.int32), seq.kv_head * CONFIG.group + (row % CONFIG.group).to(tl.int32)


@triton.jit
def _index(number: tensor, CONFIG: constexpr) -> tensor:
    return tl.cast(number, tl.int32 if CONFIG.int32_index else tl.int64)


@triton.jit
def head_pointers(
    base: tensor, offset: tensor, stride: tensor, in_bounds: tensor, SIZE: constexpr, VEC: constexpr
) -> tl.tuple:
    """Pointers to the heads of SIZE channels that start at `offset`, one for each row of a tile, and their mask."""
    channel = tl.arange(0, padded(SIZE))[None, :]
    return row_pointers(base, offset[:, None], channel, stride, VEC), in_bounds[:, None] & (channel < SIZE)


@triton.jit
def _pointers(
    base: tensor, strides: tl.tuple, first: tensor, token: tensor, head: tensor, count: tensor, SIZE: constexpr,
    VEC: constexpr, CONFIG: constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers into a `[tokens, heads, SIZE]` tensor, for the sequence of `count` tokens that starts at `first`."""
    start = as_multiple(first.to(tl.int64) * strides[0], VEC if VEC > 0 else 1)
    offset = token * _index(strides[0], CONFIG) + head * _index(strides[1], CONFIG)
    return head_pointers(base + start, offset, strides[2], token < count, SIZE, VEC)


@triton.jit
def load_rows(
    base: tensor, strides: tl.tuple, seq: Sequence, row: tensor, SIZE: constexpr, CONFIG: constexpr
) -> tensor:
    token, head = token_and_head(seq, row, CONFIG)
    pointers, in_bounds = _pointers(base, strides, seq.first_query, token, head, seq.queries, SIZE, CONFIG.vec, CONFIG)
    return tl.load(pointers, in_bounds, 0.0)


@triton.jit
def store_rows(
    base: tensor, strides: tl.tuple, seq: Sequence, row: tensor, values: tensor, SIZE: constexpr, CONFIG: constexpr
) -> None:
    token, head = token_and_head(seq, row, CONFIG)
    pointers, in_bounds = _pointers(base, strides, seq.first_query, token, head, seq.queries, SIZE, CONFIG.vec, CONFIG)
    tl.store(pointers, round_to(values, base.dtype.element_ty), in_bounds)


@triton.jit
def key_pointers(
    base: tensor, strides: tl.tuple, seq: Sequence, key: tensor, SIZE: constexpr, CONFIG: constexpr
) -> tl.tuple:
    return _pointers(base, strides, seq.first_key, key, seq.kv_head, seq.keys, SIZE, CONFIG.kv_vec, CONFIG)


@triton.jit
def load_keys(
    base: tensor, strides: tl.tuple, seq: Sequence, key: tensor, SIZE: constexpr, CONFIG: constexpr
) -> tensor:
    pointers, in_bounds = key_pointers(base, strides, seq, key, SIZE, CONFIG)
    return tl.load(pointers, in_bounds, 0.0)


@triton.jit
def per_row(seq: Sequence, row: tensor, sizes: Sizes, CONFIG: constexpr) -> tl.tuple:
    """Each row's offset in a dense `[tokens, heads]` tensor, and whether it is in the sequence."""
    token, head = token_and_head(seq, row, CONFIG)
    return (seq.first_query + token).to(tl.int64) * (sizes.kv_heads * CONFIG.group) + head, token < seq.queries


@triton.jit
def log_sums_of(row_stats: tensor, sizes: Sizes, CONFIG: constexpr) -> tensor:
    """The second half of `row_stats`, after each row's row_max."""
    return row_stats + tl.cast(sizes.tokens, tl.int64) * sizes.kv_heads * CONFIG.group


@triton.jit
def position(seq: Sequence, row: tensor, CONFIG: constexpr) -> tensor:
    """The key that a row's query is aligned with."""
    return token_and_head(seq, row, CONFIG)[0] + (seq.keys - seq.queries)


@triton.jit
def end_positions(seq: Sequence, row0: tensor, CONFIG: constexpr) -> tl.tuple:
    """The positions of a tile's first and last query."""
    return position(seq, row0, CONFIG), tl.minimum(position(seq, row0 + CONFIG.block_m - 1, CONFIG), seq.keys - 1)


@triton.jit
def visible_keys(seq: Sequence, row0: tensor, sizes: Sizes, CONFIG: constexpr) -> tl.tuple:
    """The start and the end of the keys that some query of a tile sees."""
    first, last = end_positions(seq, row0, CONFIG)
    return tl.maximum(first - sizes.before, 0), tl.minimum(last + sizes.after + 1, seq.keys)


@triton.jit
def masked(
    scores: tensor, seq: Sequence, row0: tensor, key0: tensor, sizes: Sizes, KEY_AXIS: constexpr, CONFIG: constexpr
) -> tensor:
    """A tile's scores, with -inf where the query does not see the key. Most tiles of a long sequence need no mask."""
    first, last = end_positions(seq, row0, CONFIG)
    last_key = key0 + CONFIG.block_n - 1
    if (last_key > tl.minimum(first + sizes.after, seq.keys - 1)) | (key0 < last - sizes.before):
        own = tl.expand_dims(position(seq, row0 + tl.arange(0, CONFIG.block_m), CONFIG), KEY_AXIS)
        key = tl.expand_dims(key0 + tl.arange(0, CONFIG.block_n), 1 - KEY_AXIS)
        is_seen = (key >= own - sizes.before) & (key <= tl.minimum(own + sizes.after, seq.keys - 1))
        scores = tl.where(is_seen, scores, -float("inf"))
    return scores


@triton.jit
def scaled(qk: tensor, scale: tensor, softcap: tensor) -> tensor:
    return qk * scale if softcap is None else softcap * tanh(qk * (scale / softcap))


@triton.jit
def times(scale: tensor, scale_in_memory: tensor) -> tensor:
    """A number, times the only element of a tensor if there is one."""
    return scale if scale_in_memory is None else scale * tl.load(scale_in_memory).to(tl.float32)
