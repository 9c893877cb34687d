"""Softmax with a mask, biases and a causal limit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.backends.torch import softmax as fallback
from opreg.backends.torch.cpu import in_float32_blocks
from opreg.core.call import Call, find_tensors
from opreg.core.catalog import Planner
from opreg.core.problem import Gradient, Gradients, Grads, Needs, On
from opreg.core.spec import TensorSpec, arithmetic_dtype
from opreg.ops.common import gpu_modules, is_large
from opreg.problems import softmax as problems
from opreg.registry import define
from opreg.sharding import Split, along

_KERNELS = gpu_modules("softmax")


@define("_softmax_backward", check=problems.softmax_backward, kernel_modules=_KERNELS)
def softmax_backward(
    grad: Tensor, y: Tensor, scale: float, bias_shape: Sequence[int] | None, bias_dtype: torch.dtype
) -> Any:
    return fallback.softmax_backward(grad, y, scale, bias_shape, bias_dtype)


def _gradient(on: On, grads: Grads, needs: Needs, output: Tensor, scale: float) -> Gradients:
    needed: list[TensorSpec] = [need for need in (needs[1] if isinstance(needs[1], list) else needs[1:]) if need]
    if not needed or (scale == 1 and all(need.shape == output.shape for need in needed)):
        dx, _ = on(softmax_backward)(grads[0], output, scale, None, output.dtype)
        return dx, [dx] * len(needs[1]) if isinstance(needs[1], list) else dx
    # The kernel sums over what all biases share, but not along a row. Autograd's own broadcasting sums the rest.
    shape = tuple(torch.broadcast_shapes((1,) * (output.ndim - 1) + output.shape[-1:], *[n.shape for n in needed]))
    final = len(needed) == 1 and needed[0].shape[-1:] == shape[-1:]
    dtype = needed[0].dtype if final else arithmetic_dtype(output)
    dx, d_bias = on(softmax_backward)(grads[0], output, scale, shape, dtype)
    return dx, [d_bias] * len(needs[1]) if isinstance(needs[1], list) else d_bias


def _sharding(x: Tensor, mask: Tensor | None, bias: object, scale: float, causal: bool) -> Split:
    return Split([along(tensor, x, whole=2 if causal else 1) for tensor in find_tensors((x, mask, bias))[1]])


@define(
    "softmax",
    check=problems.softmax,
    gradient=Gradient(("x", "bias"), _gradient),
    sharding=_sharding,
    batch_invariant=True,
    beats_inductor=lambda problem, training: is_large(problem.outputs[0].shape),
    kernel_modules=_KERNELS,
)
def softmax(
    x: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
) -> Tensor:
    """softmax(x · scale + bias) over the last dimension, among the entries that the mask keeps.

    The arithmetic is float32 (float64 for float64 `x`), rounded once. The result has `x`'s shape and dtype, and is
    dense with its rows in `x`'s memory order. A masked score is ignored, even a NaN. A row with nothing left, all
    masked or -inf, gives zeros and zero gradients. As with `torch.softmax`, the backward reads the result.

    Args:
        x: the scores, `[..., Sq, Sk]` or `[Sk]`.
        mask: boolean or integer, and nonzero keeps. It is `[Sk]`, `[Sq, Sk]` or of `x`'s rank, and broadcasts to `x`.
        bias: a floating tensor that broadcasts to `x`, or a list of up to two, where None is skipped. Their
            sum is never stored.
        scale: applied before the bias.
        causal: query i sees the keys up to i + Sk - Sq, so that the last query sees the last key.

    Example:
        >>> opreg.ops.softmax(torch.zeros(2, 4), torch.tensor([1, 0, 1, 1]), causal=True)
        tensor([[0.5000, 0.0000, 0.5000, 0.0000],
                [0.3333, 0.0000, 0.3333, 0.3333]])
    """
    if fallback.is_plain(x, mask, bias, scale, causal):
        return fallback.plain_softmax(x)
    return fallback.softmax(x, mask, bias, scale, causal)


def _declines(call: Call) -> str | None:
    is_builtin = call.device.type == "cpu" and call.recording and fallback.is_plain(*call.args)
    return "the fallback is torch's own softmax" if is_builtin else None


softmax.register("torch")(Planner(lambda call: fallback.eager_softmax, _declines, fills_outputs=False, any_size=True))
softmax_backward.register("torch")(
    in_float32_blocks(fallback.backward_of_block, lambda call: not fallback.is_bare(*call.args))
)
