"""Which pairs a program of the experts' kernels works on, and the sums over a token's pairs.

Every intermediate tensor has a row for each pair, in the pairs' own order. Only their numbers are sorted. The row of a
pair without an expert is neither written nor read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import as_multiple, round_to, row_pointers, runtime_range

FEW_PAIRS = constexpr(128)  # up to here a program finds its pairs by itself, and the forward needs no sort


class Routing(NamedTuple):
    """The sizes and strides of `experts` and `weights`."""

    pairs: int
    expert_count: int
    experts_strides: tuple[int, ...]
    weights_strides: tuple[int, ...]


@triton.jit
def _at_pair(base: tensor, strides: tl.tuple, pair: tensor, TOP_K: constexpr) -> tensor:
    return base + pair // TOP_K * strides[0] + pair % TOP_K * strides[1]


@triton.jit
def expert_of(experts: tensor, routing: Routing, pair: tensor, TOP_K: constexpr) -> tensor:
    """Each pair's expert, or the number of experts if it has none."""
    expert = tl.load(_at_pair(experts, routing.experts_strides, pair, TOP_K), pair < routing.pairs, -1)
    return tl.where((expert >= 0) & (expert < routing.expert_count), expert, routing.expert_count).to(tl.int32)


@triton.jit
def weight_of(weights: tensor, routing: Routing, pair: tensor, exists: tensor, TOP_K: constexpr) -> tensor:
    return tl.load(_at_pair(weights, routing.weights_strides, pair, TOP_K), exists, 0).to(tl.float32)


@triton.jit
def before(index: tensor, end: tensor, VEC: constexpr) -> tensor:
    """`index < end`, in a form that shows the compiler that no vector is split."""
    return index < as_multiple(tl.cast(end, tl.int32), VEC if VEC > 0 else 1)


@triton.jit
def dense_pointers(base: tensor, row: tensor, col: tensor, width: tensor, VEC: constexpr) -> tensor:
    """Pointers to those rows and columns of a contiguous matrix."""
    return row_pointers(base, row[:, None].to(tl.int64) * width, col[None, :], 1, VEC)


@triton.jit
def sort_pairs(
    experts: tensor, order: tensor, starts: tensor, routing: Routing, TOP_K: constexpr, BLOCK: constexpr
) -> None:
    """A stable counting sort, with a program for each expert. Expert e gets `order[starts[e] : starts[e + 1]]`."""
    expert, pairs = tl.program_id(0), tl.cast(routing.pairs, tl.int32)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in runtime_range(0, pairs, BLOCK):
        earlier += (expert_of(experts, routing, first + tl.arange(0, BLOCK), TOP_K) < expert).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(starts, 0, expert == 0)
    for first in runtime_range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_mine = (expert_of(experts, routing, pair, TOP_K) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_mine, 0) - 1, pair, is_mine != 0)
        end += tl.sum(is_mine)
    tl.store(starts + expert + 1, end)


@triton.jit
def find_pairs(
    tile: tensor, experts: tensor, order: tensor, starts: tensor, routing: Routing, TOP_K: constexpr,
    EXPERTS: constexpr, BLOCK: constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's expert, its BLOCK pairs, and how many of those exist, which may be 0 or less. The others are pair 0.

    With a sort, expert e's tiles are numbered from `starts[e] // BLOCK + e`, which leaves room for all of them. Without
    one there is a tile for each pair, and every BLOCK-th pair of an expert takes those that follow it.
    """
    lane = tl.arange(0, BLOCK)
    if order is None:
        everyone = tl.arange(0, FEW_PAIRS)
        expert = expert_of(experts, routing, tile, TOP_K)
        is_mine = (expert_of(experts, routing, everyone, TOP_K) == expert).to(tl.int32)
        skipped = tl.sum(tl.where(everyone < tile, is_mine, 0))
        count = tl.where((skipped % BLOCK == 0) & (expert < routing.expert_count), tl.sum(is_mine) - skipped, 0)
        place = tl.where(is_mine != 0, tl.cumsum(is_mine, 0) - 1 - skipped, -1)
        pair = tl.sum(tl.where(place[None, :] == lane[:, None], everyone[None, :], 0), 1)
    else:
        each = tl.arange(0, EXPERTS)
        exists = each < routing.expert_count
        expert = tl.sum((exists & (tl.load(starts + each, exists, 0) // BLOCK + each <= tile)).to(tl.int32)) - 1
        start = tl.load(starts + expert)
        first = start + (tile - expert - start // BLOCK) * BLOCK
        count = tl.load(starts + expert + 1) - first
        pair = tl.load(order + first + lane, lane < count, 0)
    return expert.to(tl.int64), pair, count


@triton.jit
def sum_by_token(
    rows: tensor, out: tensor, experts: tensor, weights: tensor, routing: Routing, width: tensor, TOP_K: constexpr,
    CHOICES: constexpr, BLOCK: constexpr, VEC: constexpr,
) -> None:  # fmt: skip
    """Add up the rows of each token's pairs, with their `weights` if given. CHOICES is TOP_K, up to a power of two."""
    tiles = tl.cast(tl.cdiv(width, BLOCK), tl.int32)
    token, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    choice, col = tl.arange(0, CHOICES), tile * BLOCK + tl.arange(0, BLOCK)
    pair = token * TOP_K + choice
    routed = (choice < TOP_K) & (expert_of(experts, routing, pair, TOP_K) < routing.expert_count)
    in_row = before(col, width, VEC)
    terms = tl.load(dense_pointers(rows, pair, col, width, VEC), routed[:, None] & in_row[None, :], 0).to(tl.float32)
    if weights is not None:
        terms *= weight_of(weights, routing, pair, routed, TOP_K)[:, None]
    pointers = row_pointers(out, token.to(tl.int64) * width, col, 1, VEC)
    tl.store(pointers, round_to(tl.sum(terms, 0), out.dtype.element_ty), in_row)
