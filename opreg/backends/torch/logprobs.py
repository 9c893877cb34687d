"""`token_logprobs` in torch, and the merging of softmaxes over parts of the classes, which all backends use."""

import torch
from torch import Tensor

from opreg.backends.torch.argmax import first_largest
from opreg.backends.torch.cpu import cpu_blocks
from opreg.backends.torch.loss import Softmax, scores_of, through_cap
from opreg.problems.logprobs import SLICE, Stats
from opreg.problems.loss import VANISHING, Options


def assert_in_range(labels: Tensor, classes: int, ignore_index: int) -> None:
    """Check the labels without waiting for them: by a device-side assert on a GPU, and inside a traced graph."""
    is_valid = ((labels >= 0) & (labels < classes)) | (labels == ignore_index)
    torch.ops.aten._assert_async.msg(is_valid.all(), "token_logprobs: a label is outside the classes")


def stats_of(logits: Tensor, labels: Tensor, first_class: int, options: Options) -> Stats:
    """The `Stats` of the classes from `first_class` on."""
    scores, column = scores_of(logits, options), labels.unsqueeze(-1).long() - first_class
    row_max, argmax = first_largest(scores.detach())
    # These classes may all be masked out. They then get the stats of one class, with the lowest finite score.
    is_masked = row_max == -torch.inf
    row_max = row_max.masked_fill(is_masked, torch.finfo(scores.dtype).min)
    softmax, chosen = Softmax.of(scores, argmax, row_max, is_masked), column.clamp(0, logits.shape[-1] - 1)
    logprob = torch.where((chosen == column) & ~is_masked, softmax.logprob(chosen), -torch.inf)
    fields = logprob, softmax.entropy(), softmax.log_sum + softmax.shift, row_max, argmax + first_class
    return Stats(*[field.squeeze(-1) for field in fields])


def slice_stats(
    logits: Tensor, labels: Tensor, first_class: int, classes: int, options: Options, size: int = SLICE
) -> tuple[Tensor, Tensor]:
    """The `Stats` of each slice of `size` classes: the first four as [4, slices, tokens], and argmax."""
    assert_in_range(labels, classes, options.ignore_index)
    pieces = enumerate(logits.split(size, -1))
    found = [_stats_in_blocks(piece, labels, first_class + i * size, options) for i, piece in pieces]
    return torch.stack([torch.stack(each[:4]) for each in found], 1), torch.stack([each.argmax for each in found])


def _stats_in_blocks(logits: Tensor, labels: Tensor, first_class: int, options: Options) -> Stats:
    found = [stats_of(rows, own[:, 0], first_class, options) for rows, own in cpu_blocks(logits, labels[:, None])]
    return found[0] if len(found) == 1 else Stats(*map(torch.cat, zip(*found)))


def merged(parts: Stats) -> tuple[Stats, Tensor]:
    """The `Stats` of all classes, from those of consecutive parts along the first dimension, and each part's log share.

    The shares are a softmax over the parts' LSEs. As in `Softmax`, the leading part's 1 stays out of the sum.
    """
    row_max, lead = parts.row_max.max(0, keepdim=True)
    lead_log_sum = parts.log_sum.gather(0, lead)
    gaps = (parts.row_max - row_max + parts.log_sum - lead_log_sum).scatter(0, lead, 0.0)
    log_total = gaps.exp().scatter(0, lead, 0.0).sum(0).log1p()
    log_shares = gaps - log_total
    entropy = (log_shares.exp() * (parts.entropy - log_shares.clamp(min=VANISHING))).sum(0)
    logprob, argmax = (parts.logprob + log_shares).amax(0), parts.argmax.gather(0, lead)[0]
    return Stats(logprob, entropy, lead_log_sum[0] + log_total, row_max[0], argmax), log_shares


def results(stats: Stats, labels: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    ignored = labels == options.ignore_index
    return stats.logprob.masked_fill(ignored, 0), stats.entropy.masked_fill(ignored, 0), stats.argmax


def logit_gradients(
    grads: Tensor, stats: Tensor | Stats, logits: Tensor, labels: Tensor, first_class: int, options: Options
) -> Tensor:
    """The gradient of the logits from `first_class` on. `grads` has those of logprob, entropy and log_sum."""
    by_logprob, by_entropy, by_log_sum = (grads.unsqueeze(-1) * options.logit_scale).unbind()
    logprob, entropy, log_sum, row_max = (stat.unsqueeze(-1) for stat in stats[:4])
    surprises = (row_max - scores_of(logits, options) + log_sum).clamp(max=-VANISHING)
    probabilities = (-surprises).exp()
    slopes = probabilities * (by_log_sum + by_entropy * (surprises - entropy))
    # The label's probability less 1 would cancel, so its column is worked out apart.
    column = labels.unsqueeze(-1).long() - first_class
    chosen = column.clamp(0, logits.shape[-1] - 1)
    at_label = torch.where(chosen == column, logprob.expm1(), probabilities.gather(-1, chosen))
    return through_cap(slopes - by_logprob * probabilities.scatter(-1, chosen, at_label), logits, options)


def gradients_into(
    grads: Tensor, stats: Tensor, logits: Tensor, labels: Tensor, first_class: int, options: Options
) -> None:
    """Overwrite a chunk's logits with their gradient."""
    for rows, own_grads, own_stats, own_labels in cpu_blocks(logits, grads.T, stats.T, labels[:, None]):
        rows.copy_(logit_gradients(own_grads.T, own_stats.T, rows, own_labels[:, 0], first_class, options))
