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
from opreg.problems.sampling import Sampling

WARPS = {512: 2, 4096: 16}  # by the block size
UNSET_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}  # the low bits of a float32 that stay 0
LOWEST = constexpr(float("-inf"))


class Row(NamedTuple):
    start: tensor
    step: tensor
    width: tensor


class Masses(NamedTuple):
    """What turns a logit into its mass. The likeliest token has `unit`."""

    highest: tensor
    scale: tensor
    unit: tensor


@triton.jit
def _load(row: Row, col0: tensor, BLOCK: constexpr) -> tensor:
    """A block of logits as float32, with -inf for NaN and past the end."""
    col = col0 + tl.arange(0, BLOCK)
    x = tl.load(row.start + col * row.step, col < row.width, LOWEST).to(tl.float32)
    return tl.where(x == x, x, LOWEST)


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
def _shortlist(row: Row, bound: tensor, logits: tensor, indices: tensor, BLOCK: constexpr) -> tensor:
    """Copy the finite tokens of at least `bound`, as far as a block holds them. Returns how many there are."""
    count, col0 = 0, 0
    while col0 < row.width:
        x = _load(row, col0, BLOCK)
        listed = (x >= bound) & (x > LOWEST)
        slot = count + tl.cumsum(listed.to(tl.int32), 0) - 1
        tl.store(logits + slot, x, listed & (slot < BLOCK))
        tl.store(indices + slot, col0 + tl.arange(0, BLOCK), listed & (slot < BLOCK))
        count += tl.sum(listed.to(tl.int32))
        col0 += BLOCK
    tl.debug_barrier()  # other threads read them
    return count


@triton.jit
def _draw(row: Row, masses: Masses, floor: tensor, least: tensor, uniform: tensor, BLOCK: constexpr) -> tensor:
    total = _total(row, masses, floor, least, BLOCK)
    rest, col0 = tl.minimum(_share(total, uniform).to(tl.int64), total - 1), 0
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
    BLOCK: constexpr, UNSET: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    uniform = _option(uniforms, option_strides[0], 0.0, index)
    temperature = _option(temperatures, option_strides[1], temperature, index)
    top_k = _option(top_ks, option_strides[2], top_k, index, tl.int64)
    top_p = _option(top_ps, option_strides[3], top_p, index)
    min_p = _option(min_ps, option_strides[4], min_p, index)
    row = Row(logits + index * strides[0], tl.cast(strides[1], tl.int64), tl.cast(width, tl.int32))
    maxima, token = _scan(row, BLOCK)
    highest = tl.max(maxima)

    if (temperature > 0) & (highest > LOWEST):
        divisor = tl.minimum(tl.maximum(temperature, tl.full((), 2.0**-126, tl.float32)), 2.0**126)
        masses = Masses(highest, tl.div_rn(1.0, divisor) * LOG2E, tl.cast(unit, tl.float32))
        has_top_k, has_top_p = (top_k > 0) & (top_k < row.width), top_p < 1
        floor, most_above, is_listed = tl.full((), LOWEST, tl.float32), tl.cast(0, tl.int64), False
        if has_top_p & ~has_top_k:
            most_above = _most_above(_total(row, masses, floor, 0, BLOCK), top_p)

        # Under top-p alone a shortlist is a bet that the row is peaked.
        listed_logits, listed_indices = listed_logits + index * BLOCK, listed_indices + index * BLOCK
        if (row.width > BLOCK) & tl.where(has_top_k, top_k <= BLOCK // 2, has_top_p):
            bound = _bound(maxima, tl.where(has_top_k, top_k, BLOCK // 4), UNSET)
            count = _shortlist(row, bound, listed_logits, listed_indices, BLOCK)
            listed = Row(listed_logits, tl.cast(1, tl.int64), tl.minimum(count, BLOCK))
            is_listed = (count <= BLOCK) & (_total(listed, masses, bound, 0, BLOCK) > most_above)
            if is_listed:
                row, floor = listed, bound

        if has_top_k:
            floor = _threshold(row, masses, floor, top_k - 1, False, BLOCK, UNSET)
        if has_top_p:
            if has_top_k:
                most_above = _most_above(_total(row, masses, floor, 0, BLOCK), top_p)
            floor = _threshold(row, masses, floor, most_above, True, BLOCK, UNSET)
        least = tl.ceil(_share(masses.unit.to(tl.int64), min_p)).to(tl.int64)
        token = _draw(row, masses, floor, least, uniform, BLOCK)
        if is_listed:
            token = tl.load(listed_indices + token)
    tl.store(tokens + index, token)


def schedule(problem: Sampling, gpu: Gpu) -> list[Launch]:
    logits, (rows, classes) = problem.logits, problem.logits.shape
    block = next((block for block in WARPS if classes <= 4 * block), max(WARPS))
    arguments: dict[str, Value] = dict(logits=logits, tokens=problem.outputs[0], uniforms=problem.uniform)
    arguments.update(strides=logits.stride(), width=classes, unit=problem.unit)
    slots = (rows * block,)
    arguments.update(listed_logits=TensorSpec(slots, logits.dtype), listed_indices=TensorSpec(slots, torch.int32))
    option_strides = [problem.uniform.stride(0)]
    for name, (by_row, number) in problem.options().items():
        arguments[f"{name}s"], arguments[name] = by_row, number
        option_strides.append(0 if by_row is None else by_row.stride(0))
    arguments["option_strides"] = tuple(option_strides)
    return [Launch(sample_rows, {"BLOCK": block, "UNSET": UNSET_BITS[logits.dtype]}, rows, arguments, WARPS[block])]


register([sample], schedule, declines=lambda problem, gpu: problem.too_large())
