"""Each token's log-probability and entropy from a model's last linear layer, for preference tuning and RL."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import logprobs as fallback
from opreg.backends.torch.logprobs_chunks import InChunks
from opreg.backends.torch.loss import head_gradients, logits_of
from opreg.core.catalog import OPS
from opreg.core.preference import Request
from opreg.core.problem import Gradient, Gradients, Grads, Needs, On
from opreg.ops.common import gpu_modules, register_composite
from opreg.problems import logprobs as problems
from opreg.problems.logprobs import Stats, options_of
from opreg.problems.loss import Options
from opreg.registry import define
from opreg.sharding import Exchange, Part, Split, along

_KERNELS = gpu_modules("logprobs")


@define("_slice_stats", check=problems.slice_stats, differentiable=False, kernel_modules=_KERNELS)
def slice_stats(
    logits: Tensor, labels: Tensor, width: int, first_class: int, classes: int, logit_scale: float,
    softcap: float | None, ignore_index: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The `Stats` of each slice of a `Chunk`."""
    options = options_of(logit_scale, softcap, ignore_index)
    return fallback.slice_stats(logits[:, :width], labels, first_class, classes, options)


@define("_slice_gradients", check=problems.slice_gradients, mutates=("logits",), kernel_modules=_KERNELS)
def slice_gradients(
    grads: Tensor, stats: Tensor, logits: Tensor, labels: Tensor, width: int, first_class: int, classes: int,
    logit_scale: float, softcap: float | None, ignore_index: int,
) -> None:  # fmt: skip
    """Overwrite the logits of a `Chunk` with their gradient. `width` includes the padding."""
    fallback.gradients_into(grads, stats, logits, labels, first_class, options_of(logit_scale, softcap, ignore_index))


@define("_token_logprobs_backward", check=problems.token_logprobs_backward, kernel_modules=_KERNELS)
def token_logprobs_backward(
    grads: Tensor, stats: Tensor, needs: Sequence[bool], x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None,
    logit_scale: float, softcap: float | None, ignore_index: int, first_class: int,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """`grads` has the gradients of the first three `Stats`."""
    options = options_of(logit_scale, softcap, ignore_index)

    def of_logits(logits: Tensor) -> Tensor:
        again = fallback.stats_of(logits, labels, first_class, options)  # which a second derivative passes through
        return fallback.logit_gradients(grads, again, logits, labels, first_class, options)

    return head_gradients(of_logits, needs, x, weight, bias)


def _shard_gradient(
    on: On, grads: Grads, needs: Needs, output: Tensor, x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None,
    logit_scale: float, softcap: float | None, ignore_index: int, first_class: int,
) -> Gradients:  # fmt: skip
    needed, options = [need is not None for need in needs], (logit_scale, softcap, ignore_index)
    return on(token_logprobs_backward)(grads[-1][:3], output, needed, x, weight, labels, bias, *options, first_class)


@define(
    "_shard_stats",
    check=problems.shard_stats,
    gradient=Gradient(("x", "weight", "bias"), _shard_gradient),
    beats_inductor=lambda problem, training: True,
    kernel_modules=_KERNELS,
)
def shard_stats(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None,
    ignore_index: int, first_class: int, classes: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """argmax and the other `Stats` of the rows of a head that start at `first_class`."""
    fallback.assert_in_range(labels, classes, ignore_index)
    options = options_of(logit_scale, softcap, ignore_index)
    stats = fallback.stats_of(logits_of(x, weight, bias), labels, first_class, options)
    return stats.argmax, torch.stack(stats[:4])


def stats_across_ranks(part: Part, classes: int, options: Options) -> tuple[Stats, Tensor]:
    """The `Stats` of a head whose classes are divided among ranks, and each rank's log share of the probability."""
    x, weight, labels, bias = part.args[:4]
    if is_empty := len(weight) == 0:  # this rank must still join the backward, so it gets a class that has no share
        weight, bias = F.pad(weight, (0, 0, 0, 1)), None if bias is None else F.pad(bias, (0, 1))
    scaling = options.logit_scale, options.softcap, options.ignore_index
    argmax, stacked = part.call("_shard_stats", (x, weight, labels, bias, *scaling, part.start, classes))
    if is_empty:
        stacked = torch.cat((stacked[:3], torch.full_like(stacked[3:], torch.finfo(stacked.dtype).min)))
    logprob, entropy, log_sum, row_max = part.stack(stacked).unbind(1)
    return fallback.merged(Stats(logprob, entropy, log_sum, row_max.detach(), part.stack(argmax)))


def head_split(x: Tensor, bias: Tensor | None, across_ranks: Callable[[Part], Any]) -> Split:
    """The rule for x, weight, labels and bias, which divide along the tokens and the classes."""
    rows, classes = along(x, x, whole=1), x.ndim
    inputs = [rows, (classes, None), rows[:-1], *[(classes,)] * (bias is not None)]
    return Split(inputs, [rows[:-1]] * 3, exchange=Exchange(classes, across_ranks))


def _split(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, *rest: Any) -> Split:
    classes, options = weight.shape[0], options_of(*rest)

    def across_ranks(part: Part) -> tuple[Tensor, ...]:
        return fallback.results(stats_across_ranks(part, classes, options)[0], part.args[2], options)

    return head_split(x, bias, across_ranks)


def _gradient(
    on: On, grads: Grads, needs: Needs, extras: tuple[Tensor], x: Tensor, weight: Tensor, labels: Tensor,
    bias: Tensor | None, logit_scale: float, softcap: float | None, ignore_index: int,
) -> Gradients:  # fmt: skip
    stacked = torch.stack((*grads[:2], torch.zeros_like(grads[0]))).masked_fill(labels == ignore_index, 0)
    options = logit_scale, softcap, ignore_index
    return _shard_gradient(on, (stacked,), needs, extras[0], x, weight, labels, bias, *options, 0)


def _chunk_stats(
    logits: Tensor, labels: Tensor, width: int, first_class: int, classes: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    """`_slice_stats` with the whole chunk as one slice, since torch code pays for each."""
    return fallback.slice_stats(logits[:, :width], labels, first_class, classes, options_of(*rest), size=width)


def _in_chunks(backend: str) -> InChunks:
    if backend == "torch":
        return InChunks(_chunk_stats, OPS[slice_gradients.name].fallback, grows=False)
    stats, gradients = (OPS[op.name].entry(str(Request((backend,), "ignore"))) for op in (slice_stats, slice_gradients))
    return InChunks(stats, gradients, grows=True)


@define(
    "token_logprobs",
    check=problems.token_logprobs,
    gradient=Gradient(
        ("x", "weight", "bias"), _gradient, with_extras=lambda needs, *args: _in_chunks("torch").forward(True, *args)
    ),
    sharding=_split,
    beats_inductor=lambda problem, training: True,
    autocast=("x", "weight"),
    kernel_modules=_KERNELS,
)
def token_logprobs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each label's log-probability, and the entropy and the most likely class of its row, without all the logits.

    Returns `(logprob, entropy, argmax)`, each of `labels`' shape. The first two are in nats, float32 (float64 for
    float64 input), differentiable, and 0 at an ignored label. `argmax` is int64, and the first of the largest logits.

    The logits are those of `linear_cross_entropy`, for a chunk of the classes at a time, and the backward works them
    out again. A chunk has 8,192 classes, or with few tokens up to 2^25 logits. More are held only by a second
    derivative, by `torch.func`, and by a tracer that is shown the fallback. A probability near 1 keeps the relative
    accuracy of its log, of the entropy and of their gradients.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`, of `x`'s dtype.
        labels: `[...]`, int32 or int64. Each is a class, or `ignore_index`. Nothing is shifted.
        bias: `[V]`. -inf rules a class out.
        logit_scale, softcap: as in `linear_cross_entropy`. For a temperature, divide both by it.

    Example:
        >>> logprob, entropy, argmax = opreg.ops.token_logprobs(torch.ones(1, 8), torch.ones(4, 8), torch.tensor([3]))
        >>> logprob, argmax
        (tensor([-1.3863]), tensor([0]))
    """
    fallback.assert_in_range(labels, weight.shape[0], ignore_index)
    options = options_of(logit_scale, softcap, ignore_index)
    return fallback.results(fallback.stats_of(logits_of(x, weight, bias), labels, 0, options), labels, options)


def register_chunks(backend: str) -> None:
    """Give `token_logprobs` a backend that has kernels for `_slice_stats` and `_slice_gradients`."""
    chunks = _in_chunks(backend)
    register_composite(token_logprobs, backend, lambda call: partial(chunks.forward, call.needs is not None))
    register_composite(shard_stats, backend, lambda call: chunks.shard_stats)
    register_composite(token_logprobs_backward, backend, lambda call: chunks.backward)


register_chunks("torch")
