"""Activations, alone or fused with a gate, a bias or dropout.

Their arithmetic is float32 (float64 for float64 `x`). A result has `x`'s dtype, and is dense with its dimensions in
`x`'s memory order. A bias has `x`'s width and any floating dtype. `out=` may be strided, and may be an input of the
result's shape. It is returned, and cannot be used with autograd.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import sharding
from opreg.backends.torch import activation as fallback
from opreg.backends.torch import activation_cpu as on_cpu
from opreg.backends.torch import upcast
from opreg.backends.torch.cpu import copies_much, exceeds_block, for_cpu, in_float32_blocks
from opreg.core.call import Call
from opreg.core.catalog import Planner
from opreg.core.checks import Expect
from opreg.core.problem import Gradient, Gradients, Grads, Needs, On
from opreg.ops.common import gpu_modules, is_large
from opreg.problems import activation as problems
from opreg.registry import define

_KERNELS = gpu_modules("activation")
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_BIAS_ACTS = ("identity", "relu", "relu2", "silu", "gelu", "gelu_tanh")


@define("_gated_backward", check=problems.gated_backward, kernel_modules=_KERNELS)
def gated_backward(
    grad: Tensor, x: Tensor, up: Tensor | None, bias: Tensor | None, activation: str, bias_needs_grad: bool,
    redo: bool = False,
) -> Any:  # fmt: skip
    return fallback.gated_backward(grad, x, up, bias, activation, bias_needs_grad, redo)


@define("_activated_backward", check=problems.activated_backward, kernel_modules=_KERNELS)
def activated_backward(
    grad: Tensor, x: Tensor | None, bias: Tensor | None, activation: str, bias_needs_grad: bool
) -> Any:
    return fallback.activated_backward(grad, x, bias, activation, bias_needs_grad)


@define("_dropout_add_backward", check=problems.dropout_add_backward, kernel_modules=_KERNELS)
def dropout_add_backward(
    grad: Tensor, x: Tensor | None, bias: Tensor | None, keep: Tensor | None, p: float, gate: Tensor | None,
    bias_needs_grad: bool,
) -> Any:  # fmt: skip
    return fallback.dropout_add_backward(grad, x, bias, keep, p, gate, bias_needs_grad)


@define("_scaled", check=problems.scaled, kernel_modules=_KERNELS)
def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """x · factor, rounded to `dtype` in the same pass. It has no gradient."""
    return torch.mul(upcast(x), factor, out=x.new_empty(x.shape, dtype=dtype))


def _gated_sharding(x: Tensor, up: Tensor | None, *rest: object) -> sharding.Split:
    return (sharding.rowwise if up is None else sharding.elementwise)(x, up, *rest)


def _sums_a_bias(problem: problems.Pointwise, training: bool) -> bool:
    """Whether a large call needs its bias's gradient, for which Inductor's backward takes a second pass."""
    x, bias = problem.inputs[0][0], problem.inputs[2 if problem.formula == "gated" else 1][0]
    return training and isinstance(bias, Tensor) and bias.requires_grad and x is not None and is_large(x.shape)


def _gated_beats_inductor(problem: problems.Pointwise, training: bool) -> bool:
    """Inductor's backward is also slow where it must join the gradients of x's two halves."""
    x = problem.inputs[0][0]
    has_halves = x is not None and x.shape[-1] != problem.shape[-1]
    return (training and has_halves and is_large((2, *problem.shape))) or _sums_a_bias(problem, training)


_ROWS: dict[str, Any] = {"batch_invariant": True, "kernel_modules": _KERNELS}
_GATED = {**_ROWS, "sharding": _gated_sharding, "beats_inductor": _gated_beats_inductor}
_POINTWISE = {**_ROWS, "sharding": sharding.elementwise}


def _gated_parts(name: str, activation: str) -> dict[str, Any]:
    def gradient(on: On, grads: Grads, needs: Needs, x: Tensor, up: Tensor | None, bias: Tensor | None) -> Gradients:
        return on(gated_backward)(grads[0], x, up, bias, activation, bool(needs[2]))

    check = partial(problems.gated, name, activation)
    return {"check": check, "gradient": Gradient(("x", "up", "bias"), gradient), **_GATED}


@define("silu_and_mul", **_gated_parts("silu_and_mul", "silu"))
def silu_and_mul(
    x: Tensor, up: Tensor | None = None, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """SwiGLU: silu(gate) · up, with the activation rounded to `x`'s dtype before the product.

    In float16 and bfloat16 without a bias, it equals `F.silu(gate) * up` on the same GPU bit for bit.

    Args:
        x: `[..., 2d]`, the gate and then up; or, if `up` is given, the gate.
        up: of `x`'s shape and dtype.
        bias: added to `x` first.
        out: where to write the result, `[..., d]`.

    Example:
        >>> opreg.ops.silu_and_mul(torch.randn(4, 256)).shape
        torch.Size([4, 128])
    """
    return fallback.gated("silu", x, up, bias)


@define("sigmoid_and_mul", **_gated_parts("sigmoid_and_mul", "sigmoid"))
def sigmoid_and_mul(
    x: Tensor, up: Tensor | None = None, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """sigmoid(gate) · up, as in AlphaFold's gates. Arguments and rounding are those of `silu_and_mul`.

    Example:
        >>> gate, values = torch.randn(2, 4, 128)
        >>> y = opreg.ops.sigmoid_and_mul(gate, values, bias=torch.ones(128))
    """
    return fallback.gated("sigmoid", x, up, bias)


def _check_gelu_and_mul(
    x: Tensor, up: Tensor | None, bias: Tensor | None, approximate: str, out: Tensor | None
) -> problems.Pointwise:
    Expect("gelu_and_mul").choice("approximate", approximate, tuple(_GELUS))
    return problems.gated("gelu_and_mul", _GELUS[approximate], x, up, bias, out)


def _gelu_and_mul_gradient(
    on: On, grads: Grads, needs: Needs, x: Tensor, up: Tensor | None, bias: Tensor | None, approximate: str
) -> Gradients:
    return on(gated_backward)(grads[0], x, up, bias, _GELUS[approximate], bool(needs[2]))


@define(
    "gelu_and_mul",
    check=_check_gelu_and_mul,
    gradient=Gradient(("x", "up", "bias"), _gelu_and_mul_gradient),
    **_GATED,
)
def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    approximate: str = "none",
    out: Tensor | None = None,
) -> Tensor:
    """GeGLU: gelu(gate) · up. `approximate` is `"none"` or `"tanh"`, and the rest is as in `silu_and_mul`.

    Example:
        >>> y = opreg.ops.gelu_and_mul(torch.randn(4, 256), approximate="tanh")
    """
    return fallback.gated(_GELUS[approximate], x, up, bias)


def _gelu_parts(name: str) -> dict[str, Any]:
    def gradient(on: On, grads: Grads, x: Tensor) -> Gradients:
        return on(activated_backward)(grads[0], x, None, "gelu_tanh", False)

    def check(x: Tensor, out: Tensor | None) -> problems.Pointwise:
        return problems.activated(name, name, x, None, out)

    return {"check": check, "gradient": Gradient(("x",), gradient), **_POINTWISE}


@define("gelu_new", **_gelu_parts("gelu_new"))
def gelu_new(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Tanh GELU, rounded after each step as transformers' `gelu_new` is.

    In float16 and bfloat16 the two are equal bit for bit, in eager mode. The gradient is that of the exact function,
    and is finite for every finite `x`.

    Example:
        >>> opreg.ops.gelu_new(torch.tensor([-300.0, 1.0, 300.0], dtype=torch.bfloat16)).tolist()
        [-0.0, 0.84375, 300.0]
    """
    return fallback.stepwise_gelu("gelu_new", x)


@define("gelu_fast", **_gelu_parts("gelu_fast"))
def gelu_fast(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Like `gelu_new`, with the order of steps of transformers' `gelu_fast`.

    Example:
        >>> x = torch.randn(4, 128)
        >>> opreg.ops.gelu_fast(x, out=x) is x
        True
    """
    return fallback.stepwise_gelu("gelu_fast", x)


def _check_bias_act(x: Tensor, bias: Tensor | None, act: str, out: Tensor | None) -> problems.Pointwise:
    Expect("bias_act").choice("act", act, _BIAS_ACTS)
    return problems.activated("bias_act", act, x, bias, out)


def _bias_act_gradient(on: On, grads: Grads, needs: Needs, x: Tensor, bias: Tensor | None, act: str) -> Gradients:
    if act == "identity" and not needs[1]:
        return grads[0], None
    dx, d_bias = on(activated_backward)(grads[0], x, bias, act, bool(needs[1]))
    return grads[0] if dx is None else dx, d_bias


@define(
    "bias_act",
    check=_check_bias_act,
    gradient=Gradient(("x", "bias"), _bias_act_gradient, lambda x, bias, act, out: ("x",) if act == "identity" else ()),
    beats_inductor=_sums_a_bias,
    **_POINTWISE,
)
def bias_act(x: Tensor, bias: Tensor | None = None, act: str = "identity", *, out: Tensor | None = None) -> Tensor:
    """act(x + bias), rounded once. `act` is `"identity"`, `"relu"`, `"relu2"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.

    `"relu2"` is the square of ReLU.

    Example:
        >>> opreg.ops.bias_act(torch.tensor([[1.0, -3.0]]), torch.ones(2), "relu")
        tensor([[2., 0.]])
    """
    return fallback.activated(act, x, bias)


def _dropout_add_gradient(
    on: On, grads: Grads, needs: Needs, x: Tensor, bias: Tensor | None, keep: Tensor | None, p: float,
    gate: Tensor | None,
) -> Gradients:  # fmt: skip
    dx, d_gate, d_bias = on(dropout_add_backward)(
        grads[0], x if needs[3] else None, bias, keep, p, gate, bool(needs[1])
    )
    return dx, d_bias, grads[0], needs[3] and d_gate.sum_to_size(needs[3].shape)


def _dropout_add_unused(
    x: Tensor, bias: Tensor | None, residual: Tensor, keep: Tensor | None, p: float, gate: Tensor | None
) -> tuple[str, ...]:
    return () if gate is not None and gate.requires_grad else ("x",)


@define(
    "bias_dropout_add",
    check=problems.dropout_add,
    gradient=Gradient(("x", "bias", "residual", "gate"), _dropout_add_gradient, _dropout_add_unused),
    beats_inductor=_sums_a_bias,
    **_POINTWISE,
)
def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    *,
    keep: Tensor | None = None,
    p: float = 0.0,
    gate: Tensor | None = None,
) -> Tensor:
    """residual + gate · (x + bias) · keep / (1 - p), rounded once.

    Args:
        x: the branch.
        bias: added to `x` first, or None.
        residual: of `x`'s shape, and any floating dtype.
        keep: a boolean mask that the caller draws. It broadcasts to `x`, so rows can share it.
        p: the probability with which `keep` drops. It must be 0 without `keep`.
        gate: a floating tensor that broadcasts to `x`.

    Example:
        >>> x, residual = torch.randn(2, 4, 16, 64)
        >>> y = opreg.ops.bias_dropout_add(x, torch.randn(64), residual, keep=torch.rand(4, 1, 64) >= 0.25, p=0.25)
    """
    return fallback.dropout_add(x, bias, residual, keep, p, gate)


OPS: tuple[Any, ...] = (
    *(silu_and_mul, sigmoid_and_mul, gelu_and_mul, gelu_new, gelu_fast, bias_act, bias_dropout_add),
    *(gated_backward, activated_backward, dropout_add_backward, scaled),
)
_plain_gelu = Planner(lambda call: partial(fallback.plain_gelu, call.op.name), fills_outputs=False, any_size=True)
gelu_new.register("torch")(_plain_gelu)
gelu_fast.register("torch")(_plain_gelu)


def _suits_bias_act(call: Call) -> bool:
    x, bias, act, _ = call.args
    if bias is None:
        return False
    return not call.recording or (copies_much(x) and not fallback.rounds_once_as_it_is(act, x, bias))


def _suits_gate(call: Call) -> bool:
    return not call.recording or (call.argument("bias") is not None and copies_much(call.args[0]))


bias_act.register("torch")(for_cpu(lambda call: on_cpu.activated, _suits_bias_act))
bias_dropout_add.register("torch")(
    for_cpu(lambda call: on_cpu.dropout_add, lambda call: not call.recording or exceeds_block(call.args[0]))
)
for _op in (silu_and_mul, sigmoid_and_mul, gelu_and_mul):
    _op.register("torch")(for_cpu(lambda call: partial(on_cpu.gated, call.problem.activation), _suits_gate))
activated_backward.register("torch")(in_float32_blocks(on_cpu.activated_backward))
dropout_add_backward.register("torch")(in_float32_blocks(on_cpu.dropout_add_backward))
# The result that `redo` asks for has the forward's roundings, which upcast arguments would lose.
gated_backward.register("torch")(in_float32_blocks(on_cpu.gated_backward, lambda call: not call.argument("redo")))
