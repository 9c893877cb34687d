"""Routing tokens to experts in torch.

Experts are ranked by *keys* that do not depend on how a backend's exponential rounds. Without a bias those are the
logits, which have the scores' order. With one they are computed in float64, and then rounded to float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, upcast
from opreg.backends.torch.softmax import softmax
from opreg.problems.routing import Routing


def _finite(x: Tensor) -> Tensor:
    """`x` with NaN as the largest finite number, and infinities as the nearest. That frees -inf to mean ineligible."""
    return x.nan_to_num(torch.finfo(x.dtype).max)


def _keys(x: Tensor, bias: Tensor | None, score: str) -> Tensor:
    if bias is None:
        return _finite(x)
    wide = cast(_finite(x), torch.float64 if x.is_cpu or x.is_cuda else x.dtype)  # other devices may lack float64
    scores = wide.softmax(1) if score == "softmax" else wide.sigmoid()
    return _finite((scores + bias.detach()).float().masked_fill(x.isnan(), torch.inf))


def _best(keys: Tensor, count: int) -> Tensor:
    """The indices of each row's largest keys, in order. `topk` would break ties in any way."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count].clone(memory_format=torch.contiguous_format)


def _in_best_groups(keys: Tensor, problem: Routing) -> Tensor:
    """The keys, with -inf outside the best groups."""
    grouped = keys.unflatten(1, (problem.groups, keys.shape[1] // problem.groups))
    worth = grouped.amax(2) if problem.bias is None else _finite(grouped.topk(2).values.sum(2))
    eligible = torch.zeros_like(worth, dtype=torch.bool).scatter(1, _best(worth, problem.top_groups), True)
    return grouped.where(eligible[:, :, None], -torch.inf).flatten(1)


def _shares(x: Tensor, score: str) -> Tensor:
    """Each score over its row's sum. Working from logarithms needs no epsilon, however small the scores are."""
    return softmax(x if score == "softmax" else F.logsigmoid(x), None, None, 1, False)


def moe_route(problem: Routing) -> tuple[Tensor, Tensor]:
    x = upcast(problem.logits)
    keys = _keys(x.detach(), problem.bias, problem.score)
    experts = _best(keys if problem.groups == 1 else _in_best_groups(keys, problem), problem.top_k)
    if problem.normalize:
        weights = _shares(x.gather(1, experts), problem.score)
    elif problem.score == "softmax":
        weights = _shares(x, problem.score).gather(1, experts)
    else:
        weights = x.gather(1, experts).sigmoid()
    return weights * problem.scale, experts


def moe_route_backward(
    grad: Tensor, logits: Tensor, experts: Tensor, score: str, normalize: bool, scale: float
) -> Tensor:
    x, grad = upcast(logits).contiguous(), grad * scale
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
