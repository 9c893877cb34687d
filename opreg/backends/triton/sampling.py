"""Drawing tokens. A program takes one row, and searches for the lowest kept logit instead of sorting.

Each step of a search is a pass over the row. So where few tokens can be kept, they are first copied to a *shortlist*,
in order, and the same code then runs on that. Masses are integers, as in the fallback.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import LOG2E
from opreg.backends.triton.sampling_search import (
    LOWEST,
    UNSET_BITS,
    Masses,
    Row,
    gather,
    kept_mass,
    kth_largest,
    load_block,
    threshold,
    total_mass,
)
from opreg.kernels import Gpu, TensorSpec
from opreg.kernels.triton import Launch, Value, register
from opreg.ops.sampling import sample
from opreg.problems.sampling import MAX_TEMPERATURE, Sampling

WARPS = {512: 2, 4096: 16}  # by the block size
REGISTERS = 64  # two of the largest programs then share an SM, which repays a few spills
HOTTEST = constexpr(MAX_TEMPERATURE)
BET = constexpr(128)  # the tokens that top-p alone is first tried on


class Options(NamedTuple):
    uniform: tensor
    top_k: tensor  # 0 if it is off
    top_p: tensor
    min_p: tensor


@triton.jit
def _share(total: tensor, fraction: tensor) -> tensor:
    """`fraction` of an integer, in float64. The fraction is held from 0 to 1, and NaN counts as 0."""
    return total.to(tl.float64) * tl.where(fraction > 0, tl.minimum(fraction, 1.0), 0.0).to(tl.float64)


@triton.jit
def _most_above(total: tensor, top_p: tensor) -> tensor:
    """The most mass that may lie above a token that top-p keeps."""
    return tl.minimum(tl.maximum(tl.ceil(_share(total, top_p)).to(tl.int64), 1), total) - 1


@triton.jit
def _scan(row: Row, BLOCK: constexpr) -> tl.tuple:
    """The maximum at each place in a block over all the row's blocks, and the index of the first largest logit."""
    maxima, starts, col0 = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.int32), 0
    x = load_block(row, 0, BLOCK)
    while col0 < row.width:
        prefetched = load_block(row, col0 + BLOCK, BLOCK)
        maxima, starts = tl.maximum(maxima, x), tl.where(x > maxima, col0, starts)
        x = prefetched
        col0 += BLOCK
    return maxima, tl.min(tl.where(maxima == tl.max(maxima), starts + tl.arange(0, BLOCK), row.width))


@triton.jit
def _append(mask: tensor, count: tensor) -> tl.tuple:
    """The slots of the elements in `mask`, in a list that has `count`, and its new count."""
    return count + tl.cumsum(mask.to(tl.int32), 0) - 1, count + tl.sum(mask.to(tl.int32))


@triton.jit
def _shortlist(
    row: Row, maxima: tensor, bound: tensor, logits: tensor, indices: tensor, BLOCK: constexpr, LIST_BLOCK: constexpr
) -> tensor:
    """Copy the tokens of at least `bound` in order. Returns their count, which exceeds BLOCK if they do not fit.

    It reads only the places in each block whose maximum reaches the bound. Those are listed after the `indices`.
    """
    places, reaches = indices + BLOCK, (maxima >= bound) & (maxima > LOWEST)
    slots, place_count = _append(reaches, 0)
    tl.store(places + slots, tl.arange(0, BLOCK), reaches)
    tl.debug_barrier()
    count, done, candidates = 0, 0, place_count * tl.cdiv(row.width, BLOCK)
    while (done < candidates) & (count <= BLOCK):
        candidate = done + tl.arange(0, LIST_BLOCK)
        col = candidate // place_count * BLOCK + tl.load(places + candidate % place_count)
        x = gather(row, col)
        listed = (x >= bound) & (x > LOWEST)
        slot, count = _append(listed, count)
        tl.store(logits + slot, x, listed & (slot < BLOCK))
        tl.store(indices + slot, col, listed & (slot < BLOCK))
        done += LIST_BLOCK
    tl.debug_barrier()
    return count


@triton.jit
def _draw(
    row: Row, masses: Masses, options: Options, floor: tensor, most_above: tensor, BLOCK: constexpr, UNSET: constexpr
) -> tensor:
    """Filter a row or a shortlist, and draw a position in it. Under top-p alone the caller gives `most_above`."""
    if options.top_k > 0:
        floor = threshold(row, masses, floor, options.top_k - 1, False, BLOCK, UNSET)
    if options.top_p < 1:
        if options.top_k > 0:
            most_above = _most_above(total_mass(row, masses, floor, 0, BLOCK), options.top_p)
        floor = threshold(row, masses, floor, most_above, True, BLOCK, UNSET)
    least = tl.ceil(_share(masses.unit.to(tl.int64), options.min_p)).to(tl.int64)
    total = total_mass(row, masses, floor, least, BLOCK)
    rest, col0 = tl.minimum(_share(total, options.uniform).to(tl.int64), total - 1), 0
    mass = kept_mass(load_block(row, 0, BLOCK), masses, floor, least)
    passed = tl.sum(mass)
    while passed <= rest:
        rest -= passed
        col0 += BLOCK
        mass = kept_mass(load_block(row, col0, BLOCK), masses, floor, least)
        passed = tl.sum(mass)
    return col0 + tl.sum((tl.cumsum(mass, 0) <= rest).to(tl.int32))


@triton.jit
def _option(rows: tensor, stride: tensor, value: tensor, index: tensor, DTYPE: constexpr = tl.float32) -> tensor:
    return tl.cast(value, DTYPE) if rows is None else tl.load(rows + index * stride).to(DTYPE)


@triton.jit
def sample_rows(
    logits: tensor, tokens: tensor, listed_logits: tensor, listed_indices: tensor, uniforms: tensor,
    temperatures: tensor, top_ks: tensor, top_ps: tensor, min_ps: tensor, strides: tl.tuple, option_strides: tl.tuple,
    width: tensor, temperature: tl.float32, top_k: tensor, top_p: tl.float32, min_p: tl.float32, unit: tl.float32,
    BLOCK: constexpr, LIST_BLOCK: constexpr, UNSET: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = Row(logits + index * strides[0], tl.cast(strides[1], tl.int64), tl.cast(width, tl.int32))
    temperature = _option(temperatures, option_strides[1], temperature, index)
    top_k = _option(top_ks, option_strides[2], top_k, index, tl.int64)
    options = Options(
        _option(uniforms, option_strides[0], 0.0, index),
        tl.where((top_k > 0) & (top_k < row.width), top_k, 0),
        _option(top_ps, option_strides[3], top_p, index),
        _option(min_ps, option_strides[4], min_p, index),
    )
    maxima, token = _scan(row, BLOCK)
    highest = tl.max(maxima)

    if (temperature > 0) & (highest > LOWEST):
        divisor = tl.minimum(tl.maximum(temperature, tl.full((), 1 / HOTTEST, tl.float32)), HOTTEST)
        masses = Masses(highest, tl.div_rn(1.0, divisor) * LOG2E, tl.cast(unit, tl.float32))
        has_top_k, has_top_p = options.top_k > 0, options.top_p < 1
        floor, most_above, token = tl.full((), LOWEST, tl.float32), tl.cast(0, tl.int64), -1
        if has_top_p & ~has_top_k:
            most_above = _most_above(total_mass(row, masses, floor, 0, BLOCK), options.top_p)

        # Under top-p alone a shortlist is a bet that the row is peaked.
        if (row.width > BLOCK) & tl.where(has_top_k, options.top_k <= BLOCK // 2, has_top_p):
            short_logits, short_indices = listed_logits + index * BLOCK, listed_indices + index * 2 * BLOCK
            bound = kth_largest(maxima, tl.where(has_top_k, options.top_k, BET), UNSET)
            count = _shortlist(row, maxima, bound, short_logits, short_indices, BLOCK, LIST_BLOCK)
            listed = Row(short_logits, 1, tl.minimum(count, BLOCK))
            if (count <= BLOCK) & (total_mass(listed, masses, bound, 0, LIST_BLOCK) > most_above):
                token = tl.load(short_indices + _draw(listed, masses, options, bound, most_above, LIST_BLOCK, UNSET))
        if token < 0:
            token = _draw(row, masses, options, floor, most_above, BLOCK, UNSET)
    tl.store(tokens + index, token)


def schedule(problem: Sampling, gpu: Gpu) -> list[Launch]:
    logits, (rows, classes) = problem.logits, problem.logits.shape
    block = next((block for block in WARPS if classes <= 4 * block), max(WARPS))
    arguments: dict[str, Value] = dict(logits=logits, tokens=problem.outputs[0], uniforms=problem.uniform)
    arguments.update(strides=logits.stride(), width=classes, unit=problem.unit)
    lists = rows if classes > block else 1  # a row within one block needs no shortlist
    arguments["listed_logits"] = TensorSpec((lists, block), logits.dtype)
    arguments["listed_indices"] = TensorSpec((lists, 2, block), torch.int32)
    option_strides = [problem.uniform.stride(0)]
    for name, (by_row, number) in problem.options().items():
        arguments[f"{name}s"], arguments[name] = by_row, number
        option_strides.append(0 if by_row is None else by_row.stride(0))
    arguments["option_strides"] = tuple(option_strides)
    constants = {"BLOCK": block, "LIST_BLOCK": block // 8, "UNSET": UNSET_BITS[logits.dtype]}
    return [Launch(sample_rows, constants, rows, arguments, WARPS[block], registers=REGISTERS)]


register([sample], schedule, declines=lambda problem, gpu: problem.too_large())
