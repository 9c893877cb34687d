"""Norms in torch. Its built-in functions do the work, on upcast copies where the dtypes are mixed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import cast, sum_rows, upcast
from opreg.backends.torch.cpu import copies_much, for_cpu, in_float32_blocks
from opreg.core.call import Call
from opreg.core.catalog import OpFunction
from opreg.core.spec import arithmetic_dtype
from opreg.problems import norm as problems

# `vector_norm` adds in a plain loop, which loses digits on wider rows.
MAX_VECTOR_NORM_WIDTH = 1 << 14


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    if torch.compiler.is_compiling():  # the builtin's backward on a GPU fails on a symbolic width
        wide = upcast(x)
        y = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        return y if weight is None else y * (upcast(weight, x) + weight_offset)
    if weight is None or (weight.dtype == x.dtype and weight_offset == 0):
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    return F.rms_norm(upcast(x), x.shape[-1:], upcast(weight, x) + weight_offset, eps)


def _rms_norm_in_place(call: Call) -> OpFunction:
    """RMS norm with one full-size temporary. On a CPU, `F.rms_norm` allocates one at every step."""
    problem = call.problem
    rows = problem.x if problem.residual is None else problem.residual
    eps = torch.tensor(float(problem.eps), dtype=arithmetic_dtype(rows), device="cpu")
    inverse_width, takes_vector_norm = 1 / int(rows.shape[-1]), _suits_vector_norm(call)

    def normed(x: Tensor, weight: Tensor | None, weight_offset: float, dtype: torch.dtype) -> Tensor:
        wide = upcast(x)
        if takes_vector_norm:
            length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
            rstd = torch.addcmul(eps, length, length, value=inverse_width).rsqrt_()
        else:
            rstd = torch.add(eps, wide.square().sum(-1, keepdim=True), alpha=inverse_width).rsqrt_()
        y = x * rstd if wide is x else wide.mul_(rstd)
        if weight is not None:
            y.mul_(upcast(weight, x) + weight_offset if weight_offset else weight)
        return cast(y, dtype)

    def with_sum(
        x: Tensor, residual: Tensor, weight: Tensor | None, _: float, weight_offset: float, inplace: bool
    ) -> tuple[Tensor, Tensor]:
        total = add(x, residual)
        return normed(total, weight, weight_offset, x.dtype), total

    def alone(x: Tensor, weight: Tensor | None, _: float, weight_offset: float, out: None) -> Tensor:
        return normed(x, weight, weight_offset, x.dtype)

    return alone if problem.residual is None else with_sum


def _suits_vector_norm(call: Call) -> bool:
    """Training in float32 takes the sum of the squares, which costs a temporary and is a little more exact."""
    x = call.problem.x
    return bool(x.shape[-1] <= MAX_VECTOR_NORM_WIDTH) and (not call.recording or x.itemsize == 2)


rms_norm_on_cpu = for_cpu(_rms_norm_in_place, lambda call: call.args[0].shape[-1] > 0 and call.args[0].stride(-1) == 1)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if weight is None and bias is not None:
        weight = bias.new_ones(bias.shape)  # torch's backward and second derivative need a weight if there is a bias
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    # On a CPU, torch's backward would keep the mean and rstd, and sum the parameters' gradients, in half precision.
    trains_on_cpu = x.is_cpu and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # On a GPU, torch's forward-mode derivative of a half-precision norm is float32, which the next matmul refuses.
    if trains_on_cpu or torch_private.is_transformed() or any(tensor.dtype != x.dtype for tensor in tensors):
        x = upcast(x)
        weight = None if weight is None else upcast(weight, x)
        bias = None if bias is None else upcast(bias, x)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _bare_layer_norm(call: Call) -> OpFunction:
    """torch's builtin and nothing else, which a small call notices."""

    def with_sum(x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        total = x + residual
        return alone(total, *options[:-1]), total

    def alone(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        return torch.layer_norm(x, x.shape[-1:], weight, bias, eps)

    return alone if call.problem.residual is None else with_sum


layer_norm_on_cpu = for_cpu(
    _bare_layer_norm,
    lambda call: len({x.dtype for x in call.tensors}) == 1 and (not call.recording or copies_much(call.problem.x)),
)


def add(x: Tensor, residual: Tensor) -> Tensor:
    return cast(x + residual, residual.dtype)


def norm_backward(problem: problems.NormBackward) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    x, grad = upcast(problem.x, problem.grad), upcast(problem.grad)
    scaled = grad if problem.weight is None else grad * (upcast(problem.weight, grad) + problem.weight_offset)
    if problem.centered:
        x, scaled = x - x.mean(-1, keepdim=True), scaled - scaled.mean(-1, keepdim=True)
    rstd = (x.square().mean(-1, keepdim=True) + problem.eps).rsqrt()
    normed = x * rstd
    dx = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    if problem.grad_sum is not None:
        dx = dx + upcast(problem.grad_sum, grad)
    for_x, for_residual, for_weight, for_bias = problem.outputs
    return (
        cast(dx, for_x.dtype),
        for_residual and cast(dx, for_residual.dtype),
        for_weight and sum_rows(grad * normed, for_weight),
        for_bias and sum_rows(grad, for_bias),
    )


def _backward_of_block(
    grad: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float,
    centered: bool, weight_needs_grad: bool, bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """`norm_backward` of upcast tensors, in few passes. Layer norm has a builtin, which needs the statistics."""
    weight = x.new_ones(x.shape[-1:]) if weight is None else weight + weight_offset if weight_offset else weight
    if centered:
        _, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], None, None, eps)
        wanted = True, weight_needs_grad, bias_dtype is not None
        dx, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, x.shape[-1:], mean, rstd, weight, weight, wanted
        )
    else:
        rstd = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        normed = x * rstd
        d_weight, d_bias = grad * normed, None
        along = (d_weight * weight).mean(-1, keepdim=True)
        dx = normed.mul_(along.neg_()).addcmul_(grad, weight).mul_(rstd)
    if grad_sum is not None:
        dx.add_(grad_sum)
    return dx, dx, d_weight, d_bias


norm_backward_on_cpu = in_float32_blocks(_backward_of_block, lambda call: call.problem.x.numel() > 0)
