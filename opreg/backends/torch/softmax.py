"""Softmax in torch."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from opreg.backends.torch import cast, upcast
from opreg.backends.torch.cpu import blocks, exceeds_block, is_eager_on_cpu
from opreg.core.spec import arithmetic_dtype
from opreg.problems.softmax import Bias, as_list


def kept(mask: Tensor | None, causal: bool, lengths: Sequence[int], device: torch.device) -> Tensor | None:
    """A boolean mask of the scores to keep, or None to keep all. With `causal`, the last query sees the last key."""
    keep = None if mask is None else cast(mask, torch.bool)
    if not causal:
        return keep
    queries, keys = lengths
    visible = torch.arange(keys, device=device) <= torch.arange(keys - queries, keys, device=device).unsqueeze(-1)
    return visible if keep is None else keep & visible


def scores_of(x: Tensor, mask: Tensor | None, bias: Bias, scale: float, causal: bool) -> Tensor:
    """The input of the softmax: `x` scaled, plus the biases, with -inf where it is masked."""
    scores = x if scale == 1 else upcast(x) * scale
    for term in as_list(bias):
        scores = upcast(scores) + upcast(term, x)
    keep = kept(mask, causal and x.ndim > 1, x.shape[-2:], x.device)
    return scores if keep is None else torch.where(keep, scores, -torch.inf)


def softmax(x: Tensor, mask: Tensor | None, bias: Bias, scale: float, causal: bool) -> Tensor:
    """The fallback, written out so that a fully masked row gives zeros, as do all its derivatives."""
    scores = upcast(scores_of(x, mask, bias, scale, causal))
    if x.shape[-1] == 0:
        return cast(scores + 0, x.dtype)
    terms = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)).exp()
    total = terms.sum(-1, keepdim=True)
    return cast(terms / torch.where(total == 0, 1, total), x.dtype)


def is_plain(x: Tensor, mask: Tensor | None, bias: Bias, scale: float, causal: bool) -> bool:
    """Whether the scores are `x` itself."""
    return mask is None and bias is None and scale == 1 and not causal


def plain_softmax(x: Tensor) -> Tensor:
    """`softmax` of `x` itself. On a CPU that is torch's own, whose derivative costs no call into Python."""
    return _normalized(x) if is_eager_on_cpu(x) else softmax(x, None, None, 1, False)


def eager_softmax(x: Tensor, mask: Tensor | None, bias: Bias, scale: float, causal: bool) -> Tensor:
    """`softmax` through `torch.softmax`, for calls whose derivative comes from the op's own backward."""
    if not x.is_cpu or is_plain(x, mask, bias, scale, causal):
        return cast(_normalized(scores_of(x, mask, bias, scale, causal)), x.dtype)
    keep, biases = kept(mask, causal and x.ndim > 1, x.shape[-2:], x.device), as_list(bias)
    if not exceeds_block(x):
        return cast(_normalized(_scores_on_cpu(x, keep, scale, *biases)), x.dtype)
    y = torch.empty_like(x)
    for target, *arguments in blocks([y, x, keep, scale, *biases]):  # whose temporaries stay in cache
        target.copy_(_normalized(_scores_on_cpu(*arguments)))
    return y


def _scores_on_cpu(x: Tensor, keep: Tensor | None, scale: float, *biases: Tensor) -> Tensor:
    """`scores_of` in one temporary, and without `where`, which a CPU runs an element at a time."""
    scores = x.to(arithmetic_dtype(x), copy=True) if scale != 1 or biases else x.clone()
    if scale != 1:
        scores.mul_(scale)
    for term in biases:
        scores.add_(upcast(term, x))
    if keep is not None:
        ceiling = keep.view(torch.uint8).to(scores.dtype).sub_(0.5).mul_(inf)  # inf keeps a score, and -inf masks it
        scores.nan_to_num_(inf, inf, -inf).clamp_(max=ceiling)  # a kept NaN still spoils its row, as inf
    return scores


def _normalized(scores: Tensor) -> Tensor:
    y = torch.softmax(scores, -1)
    # torch gives NaN for a fully masked row. On a CPU, checking the first column for NaN is cheaper than the fix.
    if not y.numel() or (y.is_cpu and (first := y.select(-1, 0)).equal(first)):
        return y
    is_masked = scores.amax(-1, keepdim=True) == -torch.inf
    if y.requires_grad:  # the backward must not see that NaN either
        return torch.softmax(scores.masked_fill(is_masked, 0), -1).masked_fill(is_masked, 0)
    return y.masked_fill_(is_masked, 0)


def is_bare(grad: Tensor, y: Tensor, scale: float, bias_shape: Sequence[int] | None, *rest: object) -> bool:
    """Whether a backward is that of `torch.softmax` and no more."""
    return scale == 1 and bias_shape is None and grad.dtype == y.dtype


def _builtin_backward(grad: Tensor, y: Tensor) -> Tensor:
    """torch's own backward, which takes one pass. On a GPU it would round its products to half precision."""
    return torch.ops.aten._softmax_backward_data.default(grad, y, -1, y.dtype)


def backward_of_block(grad: Tensor, y: Tensor, scale: float, *rest: object) -> tuple[Tensor, Tensor]:
    """`softmax_backward` of upcast tensors on a CPU, before the bias's gradient is summed."""
    d_scores = _builtin_backward(grad, y)
    return d_scores if scale == 1 else d_scores * scale, d_scores


def softmax_backward(
    grad: Tensor, y: Tensor, scale: float, bias_shape: Sequence[int] | None, bias_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    if y.is_cpu and is_bare(grad, y, scale, bias_shape):
        return _builtin_backward(grad, y), None
    terms = upcast(y) * grad
    d_scores = torch.addcmul(terms, y, terms.sum(-1, keepdim=True), value=-1)
    dx = cast(d_scores if scale == 1 else d_scores * scale, y.dtype)
    return dx, None if bias_shape is None else cast(d_scores.sum_to_size(bias_shape), bias_dtype)
