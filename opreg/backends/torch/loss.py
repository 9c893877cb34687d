"""The losses in torch."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import cast, upcast
from opreg.backends.torch.cpu import cpu_blocks
from opreg.core.spec import arithmetic_dtype
from opreg.problems.loss import VANISHING, Options


def scores_of(logits: Tensor, options: Options) -> Tensor:
    """The scaled and capped logits."""
    scores = upcast(logits) if options.logit_scale == 1 else upcast(logits) * options.logit_scale
    cap = options.cap()
    return scores if cap is None else (scores / cap).tanh() * cap


def through_cap(slopes: Tensor, logits: Tensor, options: Options) -> Tensor:
    """From derivatives by the capped scores to those by the scores before the cap."""
    cap = options.cap()
    return slopes if cap is None else slopes * (1 - (upcast(logits) * options.logit_scale / cap).tanh().square())


def _scatter(x: Tensor, column: Tensor, value: float | Tensor) -> Tensor:
    """`scatter` into a temporary. That saves a copy, where nothing records or traces it."""
    in_place = torch_private.is_eager() and not x.requires_grad
    return x.scatter_(-1, column, value) if in_place else x.scatter(-1, column, value)  # type: ignore[arg-type]


class Softmax(NamedTuple):
    """A softmax over the last dimension, which every field keeps.

    One class, the lead, is left out of the sums. If it is nearly certain, the other terms would be rounded away beside
    its 1, and they are all that its log-probability and its gradient consist of.

    The lead must not get its gradient from a difference that cancels. If it has most of the probability, the gradient
    flows through `shift`, and is a sum over the other classes. If not, it flows through `lead_gap`.
    """

    scores: Tensor
    lead: Tensor
    row_max: Tensor  # has no gradient
    shift: Tensor  # always 0. The scores are measured from row_max + shift
    lead_gap: Tensor  # the lead's score, so measured
    gaps: Tensor  # scores - row_max, but -inf at the lead
    terms: Tensor  # exp(gaps)
    others: Tensor  # their sum
    log_sum: Tensor  # the LSE, so measured

    @staticmethod
    def of(scores: Tensor, lead: Tensor, row_max: Tensor, is_masked: Tensor | None = None) -> "Softmax":
        """In a row that `is_masked`, the lead's score counts as `row_max`."""
        gaps, gap = _scatter(scores - row_max, lead, -torch.inf), scores.gather(-1, lead) - row_max
        gap, terms = gap if is_masked is None else gap.masked_fill(is_masked, 0), gaps.exp()
        others = terms.sum(-1, keepdim=True)
        is_most = (others < 1) & (gap == 0)
        shift, lead_gap = torch.where(is_most, gap, 0), torch.where(is_most, 0, gap)
        log_sum = (others / shift.exp() + lead_gap.expm1()).log1p()
        return Softmax(scores, lead, row_max, shift, lead_gap, gaps, terms, others, log_sum)

    def logprob(self, chosen: Tensor) -> Tensor:
        gap = self.scores.gather(-1, chosen) - self.row_max - self.shift
        return torch.where(chosen == self.lead, self.lead_gap, gap) - self.log_sum

    def entropy(self) -> Tensor:
        weighted = (self.terms * self.gaps.clamp(min=VANISHING)).sum(-1, keepdim=True)
        weighted = (weighted - self.shift * self.others) / self.shift.exp()
        return self.log_sum - (weighted + self.lead_gap * self.lead_gap.exp()) / self.log_sum.exp()


def _chosen(labels: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Whether each row counts, and its label, or 0 if that is ignored. Both get a last dimension of 1."""
    counted = (labels != options.ignore_index).unsqueeze(-1)
    return counted, torch.where(counted, labels.unsqueeze(-1), 0).long()


def _weights(chosen: Tensor, options: Options, dtype: torch.dtype) -> Any:
    """The weights of the labels, and those of all classes."""
    if options.class_weight is None:
        return 1.0, 1.0
    class_weight = cast(options.class_weight, dtype)
    return class_weight[chosen], class_weight


def count(labels: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    """The divisor of a mean: the total weight of the labels that are not ignored."""
    if options.class_weight is None:
        return (labels != options.ignore_index).sum(dtype=dtype)
    counted, chosen = _chosen(labels, options)
    return torch.where(counted, _weights(chosen, options, dtype)[0], 0).sum()


def reduced(losses: Tensor, labels: Tensor, options: Options) -> Tensor:
    if options.reduction == "none":
        return losses
    return losses.sum() / count(labels, options, losses.dtype) if options.reduction == "mean" else losses.sum()


def losses_from(logprob: Tensor, lse: Tensor, smoothed: Tensor | None, labels: Tensor, options: Options) -> Tensor:
    """Each row's loss. `smoothed` is its loss with a smoothing of 1, which is needed only if there is smoothing."""
    counted, chosen = (x.squeeze(-1) for x in _chosen(labels, options))
    losses = -logprob * _weights(chosen, options, logprob.dtype)[0]
    if smoothed is not None:
        losses = (1 - options.label_smoothing) * losses + options.label_smoothing * smoothed
    return torch.where(counted, losses + options.z_loss * lse.square() if options.z_loss else losses, 0)


def _softmax(logits: Tensor, labels: Tensor, options: Options) -> Softmax:
    scores = scores_of(logits, options)
    return Softmax.of(scores, _chosen(labels, options)[1], scores.detach().amax(-1, keepdim=True))


def row_losses(logits: Tensor, labels: Tensor, options: Options) -> Tensor:
    softmax, smoothed = _softmax(logits, labels, options), None
    chosen, log_sum = softmax.lead, softmax.log_sum + softmax.shift
    if options.label_smoothing:
        surprises = softmax.row_max - softmax.scores + log_sum
        smoothed = (surprises * _weights(chosen, options, surprises.dtype)[1]).mean(-1)
    lse = (softmax.row_max + log_sum).squeeze(-1)
    return losses_from(softmax.logprob(chosen).squeeze(-1), lse, smoothed, labels, options)


def cross_entropy(logits: Tensor, labels: Tensor, options: Options) -> Tensor:
    if options.class_weight is not None or options.z_loss:
        if options.class_weight is not None:  # once, so that the parts of its gradient are not added in half precision
            options = options._replace(class_weight=upcast(options.class_weight, logits))
        return reduced(row_losses(logits, labels, options), labels, options)
    scores, labels = scores_of(logits, options), cast(labels, torch.int64)
    flat = labels.ndim == 1
    loss = F.cross_entropy(  # which is fused, and so quicker than `row_losses`
        scores if flat else scores.reshape(-1, scores.shape[-1]),
        labels if flat else labels.reshape(-1),
        ignore_index=options.ignore_index,
        reduction=options.reduction,
        label_smoothing=options.label_smoothing,
    )
    return loss.view(labels.shape) if options.reduction == "none" else loss


def _slopes(scores: Tensor, chosen: Tensor, options: Options) -> tuple[Tensor, Any]:
    """The derivatives of each row's loss by its scores, and the `mass` that `problems.loss.CrossEntropy` describes."""
    probabilities, smoothing = scores.softmax(-1), options.label_smoothing
    label_weight, class_weight = _weights(chosen, options, scores.dtype)
    is_plain, own = not (smoothing or options.z_loss) and options.class_weight is None, probabilities.gather(-1, chosen)
    slopes = _scatter(probabilities if is_plain else probabilities.clone(), chosen, 0.0)
    # A likely label's probability less 1 would cancel, so the other classes' are added up instead. For an unlikely one
    # that sum is the less exact, since it has all the error of the softmax's divisor.
    slopes = _scatter(slopes, chosen, torch.where(own > 0.5, -slopes.sum(-1, keepdim=True), own - 1))
    if is_plain:
        return slopes, 1.0
    on_label = (1 - smoothing) * label_weight
    on_all: Any = smoothing * (1.0 if options.class_weight is None else class_weight.mean())
    if options.z_loss:
        on_all = on_all + 2 * options.z_loss * scores.logsumexp(-1, keepdim=True)
    return on_label * slopes + on_all * probabilities - smoothing / scores.shape[-1] * class_weight, on_label + on_all


def cross_entropy_with_extras(needs: object, logits: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """The loss, and the `row_stats` and `count` that `problems.loss.CrossEntropy` describes."""
    options = Options(*rest)
    softmax = _softmax(logits.detach(), labels, options)
    slopes, mass = _slopes(softmax.scores, softmax.lead, options)
    stats = softmax.row_max, softmax.log_sum, torch.zeros_like(softmax.row_max) + mass, slopes.gather(-1, softmax.lead)
    divisor = count(labels, options, slopes.dtype) if options.reduction == "mean" else None
    return cross_entropy(logits, labels, options), torch.stack(stats).squeeze(-1), divisor


def for_each_label(grad: Tensor, labels: Tensor, options: Options) -> Tensor:
    """The gradient that a counted row's own loss gets."""
    if options.reduction != "mean":
        return grad
    divisor = count(labels, options, arithmetic_dtype(grad))
    return grad / torch.where(divisor == 0, 1, divisor)


def cross_entropy_backward(grad: Tensor, logits: Tensor, labels: Tensor, options: Options) -> Tensor:
    counted, chosen = _chosen(labels, options)
    slopes = through_cap(_slopes(scores_of(logits, options), chosen, options)[0], logits, options)
    factors = torch.where(counted, for_each_label(grad, labels, options).unsqueeze(-1) * options.logit_scale, 0)
    return cast(slopes * factors, logits.dtype)


def without_row_stats(logits: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, None, None]:
    """A chunk's losses. `gradients_into` reads no `row_stats`, so none are worked out."""
    losses = [row_losses(rows, own[:, 0], Options(*options)) for rows, own in cpu_blocks(logits, labels[:, None])]
    return torch.cat(losses), None, None


def gradients_into(
    grad: Tensor, row_stats: None, count: None, out: Tensor, logits: Tensor, labels: Tensor, *options: Any
) -> None:
    for rows, own_labels, own_grad, target in cpu_blocks(logits, labels[:, None], grad[:, None], out):
        target.copy_(cross_entropy_backward(own_grad[:, 0], upcast(rows), own_labels[:, 0], Options(*options)))


def logits_of(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, None if bias is None else cast(bias, x.dtype))


def head_gradients(
    logit_gradients: Callable[[Tensor], Tensor], needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight and the bias, given the function from all the logits to their gradient."""
    d_logits, tokens = logit_gradients(upcast(logits_of(x, weight, bias))), prod(x.shape[:-1])
    d_rows = d_logits.reshape(tokens, weight.shape[0])
    return (
        cast(d_logits @ upcast(weight), x.dtype) if needs[0] else None,
        cast(d_rows.mT @ upcast(x.reshape(tokens, x.shape[-1])), x.dtype) if needs[1] else None,
        cast(d_rows.sum(0), bias.dtype) if needs[2] and bias is not None else None,
    )
