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
from opreg.kernels import Gpu, TensorSpec
from opreg.kernels.triton import Launch, Value, register
from opreg.ops.sampling import sample
from opreg.problems.sampling import MAX_TEMPERATURE, Sampling

WARPS = {512: 2, 4096: 16}  # by the block size
UNSET_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}  # the low bits of a float32 that stay 0
LOWEST, HOTTEST = constexpr(float("-inf")), constexpr(MAX_TEMPERATURE)
BET = constexpr(128)  # the tokens that top-p alone is first tried on


class Row(NamedTuple):
    start: tensor
    step: tensor
    width: tensor


class Masses(NamedTuple):
    """What turns a logit into its mass. The likeliest token has `unit`."""

    highest: tensor
    scale: tensor
    unit: tensor


class Options(NamedTuple):
    uniform: tensor
    top_k: tensor  # 0 if it is off
    top_p: tensor
    min_p: tensor


@triton.jit
def _gather(row: Row, col: tensor) -> tensor:
    """Logits as float32, with -inf for NaN and past the end."""
    x = tl.load(row.start + col * row.step, col < row.width, LOWEST).to(tl.float32)
    return tl.where(x == x, x, LOWEST)


@triton.jit
def _load(row: Row, col0: tensor, BLOCK: constexpr) -> tensor:
    return _gather(row, col0 + tl.arange(0, BLOCK))


@triton.jit
def _mass(x: tensor, masses: Masses) -> tensor:
    exponent = tl.where(x == masses.highest, 0.0, (x - masses.highest) * masses.scale)  # the highest may be infinite
    return (tl.exp2(exponent) * masses.unit).to(tl.int64)


@triton.jit
def _kept_mass(x: tensor, masses: Masses, floor: tensor, least: tensor) -> tensor:
    mass = _mass(x, masses)
    return tl.where((x >= floor) & (mass >= least), mass, 0)


@triton.jit
def _total(row: Row, masses: Masses, floor: tensor, least: tensor, BLOCK: constexpr) -> tensor:
    sums, col0 = tl.zeros((BLOCK,), tl.int64), 0
    while col0 < row.width:
        sums += _kept_mass(_load(row, col0, BLOCK), masses, floor, least)
        col0 += BLOCK
    return tl.sum(sums)


@triton.jit
def _share(total: tensor, fraction: tensor) -> tensor:
    """`fraction` of an integer, in float64. The fraction is held from 0 to 1, and NaN counts as 0."""
    return total.to(tl.float64) * tl.where(fraction > 0, tl.minimum(fraction, 1.0), 0.0).to(tl.float64)


@triton.jit
def _most_above(total: tensor, top_p: tensor) -> tensor:
    """The most mass that may lie above a token that top-p keeps."""
    return tl.minimum(tl.maximum(tl.ceil(_share(total, top_p)).to(tl.int64), 1), total) - 1


@triton.jit
def _key(logit: tensor, UNSET: constexpr) -> tensor:
    """An integer in the order of the floats, without the bits that the logits' dtype never sets. Both zeros give 0."""
    bits = logit.to(tl.int32, bitcast=True)
    size = (bits & 0x7FFFFFFF) >> UNSET
    return tl.where(bits < 0, -size, size).to(tl.int64)


@triton.jit
def _logit(key: tensor, UNSET: constexpr) -> tensor:
    size = (tl.abs(key).to(tl.int32) << UNSET).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _threshold(
    row: Row, masses: Masses, floor: tensor, target: tensor, BY_MASS: constexpr, BLOCK: constexpr, UNSET: constexpr
) -> tensor:
    """The highest logit at which the count or mass from the top exceeds `target`, or else `floor`.

    Each pass tries three pivots, and so settles two bits.
    """
    low, high = _key(floor, UNSET), _key(masses.highest, UNSET)
    while low < high:
        step, col0 = (high - low + 4) // 4, 0
        zeros = tl.zeros((BLOCK,), tl.int64 if BY_MASS else tl.int32)
        first, second, third = zeros, zeros, zeros
        while col0 < row.width:
            x = _load(row, col0, BLOCK)
            weight = _mass(x, masses) if BY_MASS else 1
            first += tl.where(x >= _logit(low + step, UNSET), weight, 0)
            second += tl.where(x >= _logit(low + 2 * step, UNSET), weight, 0)
            third += tl.where(x >= _logit(low + 3 * step, UNSET), weight, 0)
            col0 += BLOCK
        passed = (tl.sum(first) > target).to(tl.int64) + (tl.sum(second) > target) + (tl.sum(third) > target)
        low += passed * step
        high = tl.minimum(high, low + step - 1)
    return _logit(low, UNSET)


@triton.jit
def _scan(row: Row, BLOCK: constexpr) -> tl.tuple:
    """The maximum at each place in a block over all the row's blocks, and the index of the first largest logit."""
    maxima, starts, col0 = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.int32), 0
    x = _load(row, 0, BLOCK)
    while col0 < row.width:
        prefetched = _load(row, col0 + BLOCK, BLOCK)
        maxima, starts = tl.maximum(maxima, x), tl.where(x > maxima, col0, starts)
        x = prefetched
        col0 += BLOCK
    return maxima, tl.min(tl.where(maxima == tl.max(maxima), starts + tl.arange(0, BLOCK), row.width))


@triton.jit
def _bound(maxima: tensor, k: tensor, UNSET: constexpr) -> tensor:
    """The k-th largest of the maxima. At least k tokens reach it, and as a rule not many more."""
    low, high = _key(tl.min(maxima), UNSET), _key(tl.max(maxima), UNSET)
    while low < high:
        middle = high - (high - low) // 2
        enough = tl.sum((maxima >= _logit(middle, UNSET)).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _logit(low, UNSET)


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
        x = _gather(row, col)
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
        floor = _threshold(row, masses, floor, options.top_k - 1, False, BLOCK, UNSET)
    if options.top_p < 1:
        if options.top_k > 0:
            most_above = _most_above(_total(row, masses, floor, 0, BLOCK), options.top_p)
        floor = _threshold(row, masses, floor, most_above, True, BLOCK, UNSET)
    least = tl.ceil(_share(masses.unit.to(tl.int64), options.min_p)).to(tl.int64)
    total = _total(row, masses, floor, least, BLOCK)
    rest, col0 = tl.minimum(_share(total, options.uniform).to(tl.int64), total - 1), 0
    mass = _kept_mass(_load(row, 0, BLOCK), masses, floor, least)
    passed = tl.sum(mass)
    while passed <= rest:
        rest -= passed
        col0 += BLOCK
        mass = _kept_mass(_load(row, col0, BLOCK), masses, floor, least)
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
            most_above = _most_above(_total(row, masses, floor, 0, BLOCK), options.top_p)

        # Under top-p alone a shortlist is a bet that the row is peaked.
        if (row.width > BLOCK) & tl.where(has_top_k, options.top_k <= BLOCK // 2, has_top_p):
            short_logits, short_indices = listed_logits + index * BLOCK, listed_indices + index * 2 * BLOCK
            bound = _bound(maxima, tl.where(has_top_k, options.top_k, BET), UNSET)
            count = _shortlist(row, maxima, bound, short_logits, short_indices, BLOCK, LIST_BLOCK)
            listed = Row(short_logits, 1, tl.minimum(count, BLOCK))
            if (count <= BLOCK) & (_total(listed, masses, bound, 0, LIST_BLOCK) > most_above):
                token = tl.load(short_indices + _draw(listed, masses, options, bound, most_above, LIST_BLOCK, UNSET))
        if token < 0:
            token = _draw(row, masses, options, floor, most_above, BLOCK, UNSET)
    tl.store(tokens + index, token)


def schedule(problem: Sampling, gpu: Gpu) -> list[Launch]:
    logits, (rows, classes) = problem.logits, problem.logits.shape
    block = next((block for block in WARPS if classes <= 4 * block), max(WARPS))
    arguments: dict[str, Value] = dict(logits=logits, tokens=problem.outputs[0], uniforms=problem.uniform)
    arguments.update(strides=logits.stride(), width=classes, unit=problem.unit)
    arguments["listed_logits"] = TensorSpec((rows, block), logits.dtype)
    arguments["listed_indices"] = TensorSpec((rows, 2, block), torch.int32)
    option_strides = [problem.uniform.stride(0)]
    for name, (by_row, number) in problem.options().items():
        arguments[f"{name}s"], arguments[name] = by_row, number
        option_strides.append(0 if by_row is None else by_row.stride(0))
    arguments["option_strides"] = tuple(option_strides)
    constants = {"BLOCK": block, "LIST_BLOCK": block // 8, "UNSET": UNSET_BITS[logits.dtype]}
    return [Launch(sample_rows, constants, rows, arguments, WARPS[block])]


register([sample], schedule, declines=lambda problem, gpu: problem.too_large())
