"""Sampling in torch.

Each token's probability becomes an integer *mass*. Sums of those are exact, so a draw repeats whatever their order. The
kernels compute a mass with the same operations, so on one GPU every backend draws the same token.
"""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import upcast
from opreg.backends.torch.argmax import first_largest
from opreg.backends.torch.cpu import blocks
from opreg.problems import sampling as problems
from opreg.problems.sampling import MAX_TEMPERATURE, Sampling

LONGEST_SCAN = 128  # Inductor may split a longer one, and in torch 2.11 then crashes on a broadcast operand


def _column(option: float | Tensor, x: Tensor) -> Tensor:
    """An option in the dtype of `x`, to broadcast against it. A number thus rounds as it would in a tensor."""
    return upcast(option, x)[:, None] if isinstance(option, Tensor) else x.new_full((1, 1), option)


def _share(total: Tensor, fraction: Tensor) -> Tensor:
    """`fraction` of an integer, in the widest floating dtype that the device is sure to have."""
    wide = torch.float64 if total.is_cpu or total.is_cuda else torch.float32
    return total.to(wide) * fraction.nan_to_num(0.0).clamp(0, 1)


def _cumsum(masses: Tensor) -> Tensor:
    """The running sums along each row. A compiler sees only short scans: within blocks, and of their totals."""
    if not torch.compiler.is_compiling() or masses.shape[1] <= LONGEST_SCAN:
        return masses.cumsum(1)
    width = operator.index(masses.shape[1])  # this fixes a traced size
    parts = F.pad(masses, (0, -width % LONGEST_SCAN)).unflatten(1, (-1, LONGEST_SCAN))
    totals = parts.sum(2)
    return (parts.cumsum(2) + (_cumsum(totals) - totals)[:, :, None]).flatten(1)[:, :width]


def _lowest_kept(problem: Sampling, x: Tensor, masses: Tensor) -> Tensor | None:
    """The lowest logit that top-k and top-p keep in each row, or None if both are off."""
    top_k, classes = problem.top_k, x.shape[1]
    has_top_p = isinstance(problem.top_p, Tensor) or problem.top_p < 1
    if isinstance(top_k, Tensor):
        ordered, order = x.sort(descending=True)
        lowest = ordered.gather(1, (top_k.long().where(top_k > 0, classes).clamp(max=classes) - 1)[:, None])
    elif top_k or has_top_p:
        ordered, order = x.topk(top_k) if top_k else x.sort(descending=True)
        lowest = ordered[:, -1:]
    else:
        return None
    if not has_top_p:
        return lowest
    # A token stays if those above it have less than top_p of the mass that top-k has left. The first always stays.
    total, in_order = masses.where(x >= lowest, 0).sum(1, keepdim=True), masses.gather(1, order)
    top_p = _column(problem.top_p, x)
    count = (_cumsum(in_order) - in_order < _share(total, top_p).ceil().long()).sum(1, keepdim=True)
    return ordered.gather(1, (count - 1).clamp(min=0)).maximum(lowest).where(top_p < 1, lowest)


def sample(problem: Sampling) -> Tensor:
    x = upcast(problem.logits).nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    highest, first_highest = first_largest(x)
    if not isinstance(problem.temperature, Tensor) and problem.temperature == 0:
        return first_highest[:, 0]
    temperature = _column(problem.temperature, x)
    scale = temperature.clamp(1 / MAX_TEMPERATURE, MAX_TEMPERATURE).reciprocal() * math.log2(math.e)
    exponents = ((x - highest) * scale).nan_to_num(0.0)  # an infinite logit less itself is NaN
    masses = (exponents.exp2() * problem.unit).long()

    if (lowest := _lowest_kept(problem, x, masses)) is not None:
        masses = masses.where(x >= lowest, 0)
    if isinstance(problem.min_p, Tensor) or problem.min_p > 0:
        least = _share(masses.amax(1, keepdim=True), _column(problem.min_p, x)).ceil().long()
        masses = masses.where(masses >= least, 0)
    cumulative = _cumsum(masses)
    total = cumulative[:, -1:]
    target = _share(total, problem.uniform[:, None]).long().minimum(total - 1)  # so that a uniform of 1 draws a token
    drawn = (cumulative <= target).sum(1, keepdim=True)
    return drawn.where((temperature > 0) & (highest > -math.inf), first_highest)[:, 0]


def in_blocks(logits: Tensor, *by_row: Any) -> Tensor:
    """`sample` for a CPU, on as many rows at a time as keep its temporaries in cache."""
    columns = [x[:, None] if isinstance(x, Tensor) else x for x in by_row]
    drawn = [
        sample(problems.sample(rows, *[x[:, 0] if isinstance(x, Tensor) else x for x in own]))
        for rows, *own in blocks([logits, *columns])
    ]
    return torch.cat(drawn)
