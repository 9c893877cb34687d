"""Activations in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, sum_rows, upcast
from opreg.problems.activation import gate_gradient_dtype

K, C = math.sqrt(2 / math.pi), 0.044715  # tanh GELU is 0.5 x (1 + tanh(K (x + C x³)))
# Beyond this magnitude tanh GELU equals ReLU, even in float64. Far beyond it, x³ would overflow and give a NaN slope.
SATURATED = 10.0

Through = Callable[[str, Tensor, Tensor], Tensor]


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def _gelu_slope(x: Tensor) -> Tensor:
    return 0.5 * (1 + torch.erf(x * math.sqrt(0.5))) + x * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    x = x.clamp(-SATURATED, SATURATED)
    return torch.ops.aten.gelu_backward(x.new_ones(()), x, approximate="tanh")


class Activation(NamedTuple):
    """An activation function and its derivative."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


def _gelu_new(x: Tensor) -> Tensor:
    # Every step rounds to x's dtype. The cast undoes what autocast does to `pow`.
    u = cast(torch.pow(x, 3.0), x.dtype).mul_(C).add_(x).mul_(K)
    return u.tanh_().add_(1.0).mul_(0.5 * x)


def _gelu_fast(x: Tensor) -> Tensor:
    u = (C * x).mul_(x).add_(1.0).mul_(K * x)
    return u.tanh_().add_(1.0).mul_(0.5 * x)


ACTIVATIONS = {
    "identity": Activation(lambda x: x, torch.ones_like),
    "relu": Activation(torch.relu, lambda x: (~(x <= 0)).to(x.dtype)),
    "relu2": Activation(lambda x: cast(x.relu().square(), x.dtype), lambda x: 2 * x.relu()),
    "sigmoid": Activation(torch.sigmoid, lambda x: x.sigmoid() * (-x).sigmoid()),
    "silu": Activation(F.silu, _silu_slope),
    "gelu": Activation(F.gelu, _gelu_slope),
    "gelu_tanh": Activation(lambda x: F.gelu(x, approximate="tanh"), _gelu_tanh_slope),
    # These two work in place on their temporaries, so autograd must not see them: see `stepwise_gelu`.
    "gelu_new": Activation(_gelu_new, _gelu_tanh_slope),
    "gelu_fast": Activation(_gelu_fast, _gelu_tanh_slope),
}


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return upcast(x) if bias is None else upcast(x) + upcast(bias, x)


def through(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of the activation's argument `x`, from that of its result."""
    slope = ACTIVATIONS[activation].slope(x)
    # Where relu is off, an infinite gradient must give 0, and a product would give NaN.
    return torch.where(slope != 0, grad * slope, 0) if activation in ("relu", "relu2") else grad * slope


def rounds_once_as_it_is(activation: str, x: Tensor, bias: Tensor) -> bool:
    """Whether the sum needs no upcasting, because the activation gives the same before or after its rounding."""
    return activation in ("identity", "relu") and bias.dtype == x.dtype


def halves(x: Tensor, up: Tensor | None) -> Sequence[Tensor]:
    """The gate and the up projection. Without `up`, they are the two halves of `x`."""
    if up is not None:
        return x, up
    width = x.shape[-1] // 2
    return x.split([width, width], -1)


def gated(activation: str, x: Tensor, up: Tensor | None, bias: Tensor | None) -> Tensor:
    gate, up = halves(x if bias is None else _biased(x, bias), up)
    if activation == "sigmoid" and gate.requires_grad:
        gate = upcast(gate)  # autograd computes sigmoid's derivative from its result, so keep that unrounded
    return cast(cast(ACTIVATIONS[activation].value(gate), x.dtype) * up, x.dtype)


def gated_backward(
    grad: Tensor, x: Tensor, up: Tensor | None, bias: Any, activation: str, bias_needs_grad: bool, redo: bool,
    through: Through = through,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    (gate, factor), grad = halves(_biased(x, bias), up), upcast(grad)
    dx, d_up = through(activation, grad * factor, gate), grad * ACTIVATIONS[activation].value(gate)
    if up is None:
        dx = torch.cat((dx, d_up), -1)
    d_bias = sum_rows(dx, bias) if bias_needs_grad else None
    y = gated(activation, x, up, bias) if redo else None
    return cast(dx, x.dtype), None if up is None else cast(d_up, x.dtype), d_bias, y


def activated(activation: str, x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:  # torch's activations upcast for themselves
        return x.clone() if activation == "identity" else ACTIVATIONS[activation].value(x)
    total = x + bias if rounds_once_as_it_is(activation, x, bias) else _biased(x, bias)
    return cast(ACTIVATIONS[activation].value(total), x.dtype)


def activated_backward(
    grad: Tensor, x: Tensor | None, bias: Any, activation: str, bias_needs_grad: bool, through: Through = through
) -> tuple[Tensor | None, Tensor | None]:
    dx = upcast(grad) if x is None else through(activation, upcast(grad), _biased(x, bias))
    return None if x is None else cast(dx, x.dtype), sum_rows(dx, bias) if bias_needs_grad else None


def stepwise_gelu(activation: str, x: Tensor) -> Tensor:
    """tanh GELU, rounded after each step as transformers' is, but with the derivatives of the unrounded function."""
    if x.element_size() > 2 or torch.compiler.is_compiling():  # a compiler would drop the roundings anyway
        return _bounded_gelu(x)
    smooth = _bounded_gelu(x.masked_fill(x == torch.inf, 0))
    return ACTIVATIONS[activation].value(x.detach()) - (smooth.detach() - smooth)


def _bounded_gelu(x: Tensor) -> Tensor:
    """tanh GELU with finite derivatives at any magnitude. It avoids `clamp`, which gives NaN a gradient of 0."""
    saturated = x.abs() >= SATURATED
    return torch.where(saturated, x * (x > 0), F.gelu(torch.where(saturated, 0, x), approximate="tanh"))


def plain_gelu(activation: str, x: Tensor, out: None) -> Tensor:
    """`stepwise_gelu` for eager calls, whose derivative comes from the op's own backward."""
    return ACTIVATIONS[activation if x.element_size() == 2 else "gelu_tanh"].value(x)


def dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, keep: Tensor | None, p: float, gate: Tensor | None
) -> Tensor:
    branch = _biased(x, bias)
    if keep is not None:
        branch = branch * keep
    if gate is not None:
        branch = branch * upcast(gate, x)
    return cast(upcast(residual, x) + (branch / (1 - p) if p != 0 else branch), x.dtype)


def dropout_add_backward(
    grad: Tensor, x: Tensor | None, bias: Any, keep: Tensor | None, p: float, gate: Any, bias_needs_grad: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    passed = (upcast(grad) if keep is None else upcast(grad) * keep) / (1 - p)
    dx = passed if gate is None else passed * upcast(gate, grad)
    d_gate = None if x is None else cast(passed * _biased(x, bias), gate_gradient_dtype(gate, grad))
    return cast(dx, grad.dtype), d_gate, sum_rows(dx, bias) if bias_needs_grad else None
