"""Drawing the next token."""

from typing import Any

from torch import Tensor

from opreg.backends.torch import sampling as fallback
from opreg.backends.torch.cpu import exceeds_block, for_cpu
from opreg.core.call import find_tensors
from opreg.ops.common import gpu_modules
from opreg.problems import sampling as problems
from opreg.registry import define
from opreg.sharding import Split


def _sharding(*args: Any) -> Split:
    return Split([(0, None)[: x.ndim] for x in find_tensors(args)[1]], [(0,)])


@define(
    "sample",
    check=problems.sample,
    differentiable=False,
    batch_invariant=True,
    sharding=_sharding,
    beats_inductor=lambda problem, recording: True,  # the fallback sorts
    kernel_modules=gpu_modules("sampling"),
)
def sample(
    logits: Tensor,
    uniform: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """One token for each row of logits, as int64 `[B]`. The caller draws the random numbers, so the op is pure.

    The options apply in transformers' order, which is the one below. Each is a number, or a `[B]` tensor. A token that
    ties with a kept one is kept. The result is the first token, in order of id, at which the kept tokens' cumulative
    probability exceeds `uniform`. It is always a kept token.

    A logit of -inf or NaN has no probability, and a row of only those gives 0. A value in a tensor is not checked: one
    that is out of range counts as the nearest that is not.

    Args:
        logits: `[B, V]`.
        uniform: `[B]`, from 0 up to 1. Draw it in float32: a half type has too few values.
        temperature: divides the logits. 0 gives the first largest.
        top_k: keeps this many of the largest logits. 0, or V and more, keeps all.
        top_p: keeps the fewest of the likeliest tokens that have this share of what is left, and at least one.
        min_p: keeps the tokens that have at least this share of the likeliest one's probability.

    Example:
        >>> logits = torch.tensor([[0.1, 0.5, 0.1, 0.3]]).log()
        >>> opreg.ops.sample(logits, torch.tensor([0.7]), top_k=2)
        tensor([3])
    """
    return fallback.sample(problems.sample(logits, uniform, temperature, top_k, top_p, min_p))


sample.register("torch")(for_cpu(lambda call: fallback.in_blocks, lambda call: exceeds_block(call.args[0])))
