"""Routing tokens to experts in torch.

Experts are ranked by *keys* that do not depend on how a backend's exponential rounds. Without a bias those are the
logits, which have the scores' order. With one they are computed in float64, and then rounded to float32.
"""

import operator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, upcast
from opreg.backends.torch.cpu import is_eager_on_cpu
from opreg.backends.torch.softmax import plain_softmax


def _finite(x: Tensor) -> Tensor:
    """`x` with NaN as the largest finite number, and infinities as the nearest. That frees -inf to mean ineligible."""
    return x.nan_to_num(torch.finfo(x.dtype).max)


def _keys(x: Tensor, bias: Tensor | None, score: str) -> Tensor:
    if bias is None:
        return _finite(x)
    wide = torch.float64 if x.is_cpu or x.is_cuda else x.dtype  # other devices may lack float64
    if score == "softmax":  # a NaN would spread over its row
        scores = _finite(x).softmax(1, wide).masked_fill(x.isnan(), torch.nan)
    else:
        scores = cast(x, wide).sigmoid()
    return _finite((scores + bias.detach()).float())


def _best(keys: Tensor, count: int) -> Tensor:
    """The indices of each row's largest keys, in order. `topk` has no rule for ties."""
    if is_eager_on_cpu(keys) and keys.dtype == torch.float32:
        return keys.argmax(1, keepdim=True) if count == 1 else _best_by_partition(keys, count)
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count].clone(memory_format=torch.contiguous_format)


def _best_by_partition(keys: Tensor, count: int) -> Tensor:
    """`_best` for a CPU, where NumPy partitions and sorts a vector of keys at a time, and torch one key.

    Each key becomes the high half of an int64 whose low half is its index, so ties go to the lower index.
    """
    bits = (0 - keys.numpy()).view(np.int32)  # the largest comes first, and -0.0 becomes 0.0
    bits ^= bits >> 31 & 0x7FFFFFFF  # negative floats run against the order of their bits
    ranks = bits.astype(np.int64, order="C")
    ranks <<= 32
    ranks |= np.arange(keys.shape[1])
    ranks.partition(count - 1)
    return torch.from_numpy(np.sort(ranks[:, :count])) & 0xFFFFFFFF


def _sum_of_best_two(grouped: Tensor) -> Tensor:
    first, place = grouped.max(2)
    return _finite(first + grouped.scatter(2, place[:, :, None], -torch.inf).amax(2))


def _in_best_groups(keys: Tensor, groups: int, top_groups: int, biased: bool) -> Tensor:
    """The keys, with -inf outside the best groups."""
    # `index` fixes a traced size. Inductor can fail to split a symbolic number of experts into symbolic groups.
    groups, experts = operator.index(groups), operator.index(keys.shape[1])
    grouped = keys.unflatten(1, (groups, experts // groups))
    worth = _sum_of_best_two(grouped) if biased else grouped.amax(2)
    penalty = torch.full_like(worth, -torch.inf).scatter(1, _best(worth, top_groups), 0)
    return (grouped + penalty[:, :, None]).flatten(1)


def _shares(x: Tensor, score: str) -> Tensor:
    """Each score over its row's sum. Working from logarithms needs no epsilon, however small the scores are."""
    return plain_softmax(x if score == "softmax" else F.logsigmoid(x))


def moe_route(
    logits: Tensor, top_k: int, score: str, normalize: bool, bias: Tensor | None, groups: int | None,
    top_groups: int | None, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = upcast(logits)
    keys = _keys(x.detach(), bias, score)
    if groups and top_groups and top_groups < groups:
        keys = _in_best_groups(keys, groups, top_groups, bias is not None)
    experts = _best(keys, top_k)
    if normalize:
        weights = _shares(x.gather(1, experts), score)
    elif score == "softmax":
        weights = _shares(x, score).gather(1, experts)
    else:
        weights = x.gather(1, experts).sigmoid()
    return weights if scale == 1 else weights * scale, experts


def moe_route_backward(
    grad: Tensor, logits: Tensor, experts: Tensor, score: str, normalize: bool, scale: float
) -> Tensor:
    x, grad = upcast(logits).contiguous(), grad if scale == 1 else grad * scale
    zeros = torch.zeros_like(x)
    only_chosen = normalize or score == "sigmoid"  # otherwise every logit of a row has a gradient
    x, grad = (x.gather(1, experts), grad) if only_chosen else (x, zeros.scatter(1, experts, grad))
    if normalize or score == "softmax":
        shares = _shares(x, score)
        d_log_scores = shares * (grad - (shares * grad).sum(1, keepdim=True))
    else:
        d_log_scores = x.sigmoid() * grad
    dx = d_log_scores if score == "softmax" else d_log_scores * (-x).sigmoid()
    return cast(zeros.scatter(1, experts, dx) if only_chosen else dx, logits.dtype)
