"""Norms in torch. Its built-in functions do the work, on upcast copies where the dtypes are mixed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import cast, for_cpu_inference, sum_rows, upcast
from opreg.core.call import Call
from opreg.core.catalog import OpFunction
from opreg.core.spec import arithmetic_dtype
from opreg.problems.norm import NormBackward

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
    inverse_width = 1 / int(rows.shape[-1])

    def normed(x: Tensor, weight: Tensor | None, weight_offset: float, dtype: torch.dtype) -> Tensor:
        wide = upcast(x)
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        rstd = torch.addcmul(eps, length, length, value=inverse_width).rsqrt_()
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


rms_norm_on_cpu = for_cpu_inference(
    _rms_norm_in_place,
    lambda call: 0 < call.problem.x.shape[-1] <= MAX_VECTOR_NORM_WIDTH and call.problem.x.stride(-1) == 1,
)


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


def add(x: Tensor, residual: Tensor) -> Tensor:
    return cast(x + residual, residual.dtype)


def norm_backward(problem: NormBackward) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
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
