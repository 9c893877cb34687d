"""Attention in torch: SDPA where it gives the stated result, and the plain formula elsewhere.

With a bias its fused backward is wrong for a row whose bias is huge, and on a GPU or under autocast the bias is
rounded to q's dtype. So a bias goes through SDPA only in plain inference on a CPU.
"""

import math
from contextlib import nullcontext
from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, widen
from opreg.backends.torch.softmax import kept, scores_of, softmax
from opreg.forms.attention import scale_of
from opreg.forms.softmax import as_list


def fits_sdpa(q: Tensor, v: Tensor, bias: Any, scale: float | None) -> bool:
    # On a GPU, a call with a negative scale and two head sizes got NaN gradients from it.
    usual = (scale is None or scale > 0) and q.shape[-1] == v.shape[-1]
    return usual and not as_list(bias) and q.numel() > 0 and v.numel() > 0


def _additive(q: Tensor, keep: Tensor | None, biases: list[Tensor]) -> Tensor:
    """The mask and the biases as one tensor of q's rank. A NaN under the mask is gone."""
    total = biases[0] if [bias.dtype for bias in biases] == [q.dtype] else reduce(add, [widen(b, q) for b in biases])
    total = total if keep is None else torch.where(keep, total, -torch.inf)
    return total[(None,) * (q.ndim - total.ndim)]


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Any, scale: float | None, causal: bool) -> Tensor:
    queries, keys = q.shape[-2], k.shape[-2]
    biases = as_list(bias)
    # SDPA aligns to the first key, and we to the last.
    is_causal = causal and mask is None and not biases and bool(queries == keys)
    keep = kept(mask, causal and not is_causal and queries != 1, (queries, keys), q.device)

    def four_dimensional(x: Tensor) -> Tensor:
        return x if x.ndim == 4 else x.reshape(-1, *x.shape[-3:])

    hidden = None
    if biases:
        keep = four_dimensional(_additive(q, keep, biases).expand(*q.shape[:-3], -1, -1, -1))
    elif keep is not None:  # some of SDPA's GPU kernels give NaN for a row with nothing left
        keep = keep[(None,) * (q.ndim - keep.ndim)]
        hidden = ~keep.any(-1, keepdim=True)
        keep = four_dimensional((keep | hidden).expand(*q.shape[:-3], -1, -1, keys)).contiguous()
    grouped = bool(q.shape[-3] != k.shape[-3])
    query, key, value = map(four_dimensional, (q, k, v))
    out = F.scaled_dot_product_attention(query, key, value, keep, is_causal=is_causal, scale=scale, enable_gqa=grouped)
    out = out if q.ndim == 4 else out.reshape(*q.shape[:-1], v.shape[-1])
    return out if hidden is None else out.masked_fill(hidden, 0)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with nullcontext() if a.is_meta else torch.autocast(a.device.type, enabled=False):
        return a @ b


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    heads, own = q.shape[-3], x.shape[-3]
    return widen(x) if own == heads else widen(x).repeat_interleave(heads // own, -3)


def _probabilities(q: Tensor, k: Tensor, mask: Any, bias: Any, scale: float | None, causal: bool) -> Tensor:
    return softmax(_product(widen(q), _for_each_head(k, q).mT), mask, bias, scale_of(q, scale), causal)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float | None, causal: bool) -> Tensor:
    """It stores the scores, and has derivatives of every order."""
    return cast(_product(_probabilities(q, k, mask, bias, scale, causal), _for_each_head(v, q)), q.dtype)


def attention_for_training(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result, and the statistics and the remainder that `forms.attention.Attention` describes."""
    products = _product(widen(q), _for_each_head(k, q).mT)
    scores = F.pad(scores_of(products, mask, bias, scale_of(q, scale), causal).detach(), (0, 1), value=-torch.inf)
    peak = scores.amax(-1).nan_to_num(torch.nan, torch.inf, 0.0)
    logarithm = (scores - peak.unsqueeze(-1)).logsumexp(-1) / math.log(2)
    statistics = torch.stack((peak, logarithm.nan_to_num(torch.nan, torch.inf, torch.inf)), -2)
    exact = attention(widen(q), k, v, mask, bias, scale, causal)
    out = cast(exact, q.dtype)
    return out, statistics, cast((exact - out).detach(), q.dtype) if q.element_size() == 2 else None


def attention_backward(
    grad: Tensor,
    biases_need: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    bias: Any,
    scale: float | None,
    causal: bool,
) -> Any:
    def for_shared_heads(terms: Tensor, x: Tensor) -> Tensor:
        heads, own = q.shape[-3], x.shape[-3]
        return cast(
            terms if own == heads else terms.reshape(*x.shape[:-2], heads // own, *x.shape[-2:]).sum(-3), x.dtype
        )

    probabilities, grad = _probabilities(q, k, mask, bias, scale, causal), widen(grad)
    terms = probabilities * _product(grad, _for_each_head(v, q).mT)
    d_scores = terms - probabilities * terms.sum(-1, keepdim=True)
    d_biases = [
        cast(d_scores.sum_to_size(b.shape), b.dtype) if need else None for b, need in zip(as_list(bias), biases_need)
    ]
    return (
        cast(_product(d_scores, _for_each_head(k, q)) * scale_of(q, scale), q.dtype),
        for_shared_heads(_product(d_scores.mT, widen(q)) * scale_of(q, scale), k),
        for_shared_heads(_product(probabilities.mT, grad), v),
        *(*d_biases, None, None)[:2],
    )
