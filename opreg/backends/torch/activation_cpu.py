"""Activations for eager calls on a CPU, where a fresh temporary can cost more than the arithmetic that fills it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import activation as fallback
from opreg.backends.torch import cast, upcast
from opreg.backends.torch.activation import ACTIVATIONS, SATURATED, halves, rounds_once_as_it_is
from opreg.backends.torch.cpu import blocks, exceeds_block
from opreg.core.spec import arithmetic_dtype

_aten = torch.ops.aten
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": Tensor.relu_,
    "relu2": lambda x: x.relu_().square_(),
    "silu": partial(F.silu, inplace=True),
    "gelu": _aten.gelu_.default,
    "gelu_tanh": partial(_aten.gelu_.default, approximate="tanh"),
}
# torch's own backward of each activation, which takes one pass where the slope's formula takes several.
_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda grad, x: grad,
    "relu": lambda grad, x: _aten.threshold_backward(grad, x, 0),
    "relu2": lambda grad, x: _aten.threshold_backward((2 * x).mul_(grad), x, 0),
    "sigmoid": lambda grad, x: _aten.sigmoid_backward(grad, x.abs().neg_().sigmoid_()),  # so that 1 - y cannot cancel
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": lambda grad, x: _aten.gelu_backward(grad, x.clamp(-SATURATED, SATURATED), approximate="tanh"),
}


def _through(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    return _BACKWARD[activation](grad, x)


activated_backward = partial(fallback.activated_backward, through=_through)
gated_backward = partial(fallback.gated_backward, through=_through)


def _biased(x: Tensor, bias: Tensor) -> Tensor:
    wide, bias = upcast(x), upcast(bias, x)
    return x + bias if wide is x else wide.add_(bias)


def gated(activation: str, x: Tensor, up: Tensor | None, bias: Tensor | None, *options: object) -> Tensor:
    def product(x: Tensor, up: Tensor | None) -> Tensor:
        gate, factor = halves(x if bias is None else _biased(x, bias), up)
        return cast(ACTIVATIONS[activation].value(gate), x.dtype).mul_(factor)

    if bias is None or not exceeds_block(x):
        return product(x, up)
    y = torch.empty_like(halves(x, up)[0])
    for *sources, target in blocks([x, up, y]):
        target.copy_(product(*sources))
    return y


def activated(x: Tensor, bias: Tensor, activation: str, out: None) -> Tensor:
    activate = _IN_PLACE[activation]
    if rounds_once_as_it_is(activation, x, bias):
        return activate(x + bias)
    if x.element_size() > 2 or not exceeds_block(x):
        return cast(activate(_biased(x, bias)), x.dtype)
    y = torch.empty_like(x)
    for target, source in blocks([y, x]):
        target.copy_(activate(_biased(source, bias)))
    return y


def dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, keep: Tensor | None, p: float, gate: Tensor | None
) -> Tensor:
    y, factors = torch.empty_like(x), [factor for factor in (_as_bytes(keep), gate) if factor is not None]
    for target, source, skip, *pieces in blocks([y, x, residual, *factors]):
        branch = source.to(arithmetic_dtype(x), copy=True)
        if bias is not None:
            branch.add_(bias)
        for piece in pieces:
            branch.mul_(piece)
        target.copy_(torch.add(skip, branch, alpha=1 / (1 - p), out=branch))
    return y


def dropout_add_backward(grad: Tensor, x: Tensor | None, bias: Tensor | None, keep: Tensor | None, *rest: Any) -> Any:
    return fallback.dropout_add_backward(grad, x, bias, _as_bytes(keep), *rest)


def _as_bytes(mask: Tensor | None) -> Tensor | None:
    """The mask as uint8, which converts to floats faster than bool does."""
    return None if mask is None else mask.view(torch.uint8)
