"""The passes over a row of logits that sampling is made of: sums of integer masses, and searches for a threshold."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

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
def gather(row: Row, col: tensor) -> tensor:
    """Logits as float32, with -inf for NaN and past the end."""
    x = tl.load(row.start + col * row.step, col < row.width, LOWEST).to(tl.float32)
    return tl.where(x == x, x, LOWEST)


@triton.jit
def load_block(row: Row, col0: tensor, BLOCK: constexpr) -> tensor:
    return gather(row, col0 + tl.arange(0, BLOCK))


@triton.jit
def _mass(x: tensor, masses: Masses) -> tensor:
    exponent = tl.where(x == masses.highest, 0.0, (x - masses.highest) * masses.scale)  # the highest may be infinite
    return (tl.exp2(exponent) * masses.unit).to(tl.int64)


@triton.jit
def kept_mass(x: tensor, masses: Masses, floor: tensor, least: tensor) -> tensor:
    mass = _mass(x, masses)
    return tl.where((x >= floor) & (mass >= least), mass, 0)


@triton.jit
def total_mass(row: Row, masses: Masses, floor: tensor, least: tensor, BLOCK: constexpr) -> tensor:
    sums, col0 = tl.zeros((BLOCK,), tl.int64), 0
    while col0 < row.width:
        sums += kept_mass(load_block(row, col0, BLOCK), masses, floor, least)
        col0 += BLOCK
    return tl.sum(sums)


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
def threshold(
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
            x = load_block(row, col0, BLOCK)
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
def kth_largest(maxima: tensor, k: tensor, UNSET: constexpr) -> tensor:
    """The k-th largest of the maxima. At least k tokens reach it, and as a rule not many more."""
    low, high = _key(tl.min(maxima), UNSET), _key(tl.max(maxima), UNSET)
    while low < high:
        middle = high - (high - low) // 2
        enough = tl.sum((maxima >= _logit(middle, UNSET)).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _logit(low, UNSET)
