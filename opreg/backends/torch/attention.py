"""Attention's plain formula, which stores the scores and has derivatives of every order."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, sum_rows, upcast, without_autocast
from opreg.backends.torch.softmax import scores_of, softmax
from opreg.problems.attention import scale_of
from opreg.problems.softmax import Bias, as_list


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in their own dtype, whatever autocast says."""
    with without_autocast(a):
        return a @ b


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    heads, own = q.shape[-3], x.shape[-3]
    return upcast(x) if own == heads else upcast(x).repeat_interleave(heads // own, -3)


def _probabilities(q: Tensor, k: Tensor, mask: Tensor | None, bias: Bias, scale: float | None, causal: bool) -> Tensor:
    return softmax(product(upcast(q), _for_each_head(k, q).mT), mask, bias, scale_of(q, scale), causal)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias, scale: float | None, causal: bool
) -> Tensor:
    return cast(product(_probabilities(q, k, mask, bias, scale, causal), _for_each_head(v, q)), q.dtype)


def attention_with_extras(
    needs: object, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias, scale: float | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result, and the `row_stats` and `remainder` that `problems.attention.Attention` describes."""
    products = product(upcast(q), _for_each_head(k, q).mT)
    scores = F.pad(scores_of(products, mask, bias, scale_of(q, scale), causal).detach(), (0, 1), value=-torch.inf)
    row_max = scores.amax(-1).nan_to_num(torch.nan, torch.inf, 0.0)
    log_sum = (scores - row_max.unsqueeze(-1)).logsumexp(-1) / math.log(2)
    row_stats = torch.stack((row_max, log_sum.nan_to_num(torch.nan, torch.inf, torch.inf)), -2)
    exact = attention(upcast(q), k, v, mask, bias, scale, causal)
    out = cast(exact, q.dtype)
    return out, row_stats, cast((exact - out).detach(), q.dtype) if q.element_size() == 2 else None


def attention_backward(
    grad: Tensor, biases_need: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias,
    scale: float | None, causal: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    def for_shared_heads(terms: Tensor, x: Tensor) -> Tensor:
        heads, own = q.shape[-3], x.shape[-3]
        return cast(
            terms if own == heads else terms.reshape(*x.shape[:-2], heads // own, *x.shape[-2:]).sum(-3), x.dtype
        )

    probabilities, grad = _probabilities(q, k, mask, bias, scale, causal), upcast(grad)
    terms = probabilities * product(grad, _for_each_head(v, q).mT)
    d_scores = terms - probabilities * terms.sum(-1, keepdim=True)
    d_biases = [sum_rows(d_scores, term) if need else None for term, need in zip(as_list(bias), biases_need)]
    return (
        cast(product(d_scores, _for_each_head(k, q)) * scale_of(q, scale), q.dtype),
        for_shared_heads(product(d_scores.mT, upcast(q)) * scale_of(q, scale), k),
        for_shared_heads(product(probabilities.mT, grad), v),
        *(*d_biases, None, None)[:2],
    )
