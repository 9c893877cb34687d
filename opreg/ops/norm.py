"""Norms over the last dimension, alone or after a residual add.

Their arithmetic is float32 (float64 for float64 `x`), rounded once. The normed result has `x`'s dtype, and is dense
with its rows in `x`'s memory order. A weight or bias has `x`'s width and any floating dtype. The backward works out
each row's statistics again, so only the normed input and the weight are saved. With a residual, that input is the sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opreg import sharding
from opreg.backends.torch import cast
from opreg.backends.torch import norm as fallback
from opreg.core.problem import Gradient, Gradients, Grads, Needs, On
from opreg.ops.common import gpu_modules, is_large
from opreg.problems import norm as problems
from opreg.registry import define

_KERNELS = gpu_modules("norm")


@define("_norm_backward", check=problems.norm_backward, kernel_modules=_KERNELS)
def norm_backward(
    grad: Tensor, grad_sum: Tensor | None, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float,
    centered: bool, weight_needs_grad: bool, bias_dtype: torch.dtype | None,
) -> Any:  # fmt: skip
    return fallback.norm_backward(
        problems.norm_backward(grad, grad_sum, x, weight, eps, weight_offset, centered, weight_needs_grad, bias_dtype)
    )


def _gradients(
    on: On, grads: Grads, needs: Needs, x: Tensor, weight: Tensor | None, eps: float, offset: float, centered: bool
) -> Gradients:
    """The gradients of x, then the residual if there are two results, then the weight and the bias."""
    adds = len(grads) == 2
    bias_dtype = needs[-1].dtype if centered and needs[-1] else None
    dx, d_residual, *parameters = on(norm_backward)(
        grads[0], grads[1] if adds else None, x, weight, eps, offset, centered, bool(needs[len(grads)]), bias_dtype
    )
    return (dx, dx if d_residual is None else d_residual, *parameters) if adds else (dx, *parameters)


def _parts(
    check: Callable[..., problems.Norm], of: tuple[str, ...], formula: Callable[..., Gradients]
) -> dict[str, Any]:
    return {
        "check": check,
        "gradient": Gradient(of, formula),
        "sharding": sharding.rowwise,
        "batch_invariant": True,
        "beats_inductor": lambda problem, training: training and is_large(problem.x.shape),
        "kernel_modules": _KERNELS,
    }


@define(
    "rms_norm",
    added_keywords=("out",),
    **_parts(
        lambda x, weight, eps, offset, out: problems.norm("rms_norm", x, None, weight, None, eps, offset, False, out),
        ("x", "weight"),
        lambda on, grads, needs, x, weight, eps, weight_offset: _gradients(
            on, grads, needs, x, weight, eps, weight_offset, False
        ),
    ),
)
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """x / sqrt(mean(x²) + eps) · (weight + weight_offset).

    Gemma has `weight_offset=1`. Without a weight, the factor is 1.

    `out` has `x`'s shape and dtype, and may be strided. It is returned, and cannot be used with autograd. It may be `x`
    itself, so that a QK norm runs in place on its columns of a packed projection.

    Example:
        >>> opreg.ops.rms_norm(torch.tensor([[3.0, -3.0]]), torch.tensor([1.0, 2.5]))
        tensor([[ 1.0000, -2.5000]])
        >>> qkv = torch.randn(5, (8 + 2 + 2) * 64)
        >>> q = qkv.view(5, -1, 64)[:, :8]
        >>> opreg.ops.rms_norm(q, torch.ones(64), out=q) is q
        True
    """
    return cast(fallback.rms_norm(x, weight, eps, weight_offset), x.dtype)


@define(
    "layer_norm",
    **_parts(
        lambda x, weight, bias, eps: problems.norm("layer_norm", x, None, weight, bias, eps, 0.0, False),
        ("x", "weight", "bias"),
        lambda on, grads, needs, x, weight, eps: _gradients(on, grads, needs, x, weight, eps, 0.0, True),
    ),
)
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """(x - mean(x)) / sqrt(variance(x) + eps) · weight + bias, with the biased variance.

    Example:
        >>> opreg.ops.layer_norm(torch.tensor([[10.0, 30.0]]))
        tensor([[-1.,  1.]])
    """
    return cast(fallback.layer_norm(x, weight, bias, eps), x.dtype)


@define(
    "add_rms_norm",
    **_parts(
        lambda x, residual, weight, *options: problems.norm("add_rms_norm", x, residual, weight, None, *options),
        ("x", "residual", "weight"),
        lambda on, grads, needs, output, weight, eps, weight_offset: _gradients(
            on, grads, needs, output, weight, eps, weight_offset, False
        ),
    ),
)
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of x + residual. Returns the normed sum, and the sum.

    The sum is rounded to `residual`'s dtype, which may be wider than `x`'s, and that value is normed. With
    `inplace`, the normed sum is written to `x` and the sum to `residual`.

    Example:
        >>> x, residual = torch.randn(4, 64, dtype=torch.bfloat16), torch.randn(4, 64)
        >>> [result.dtype for result in opreg.ops.add_rms_norm(x, residual, torch.ones(64))]
        [torch.bfloat16, torch.float32]
    """
    total = fallback.add(x, residual)
    return cast(fallback.rms_norm(total, weight, eps, weight_offset), x.dtype), total


@define(
    "add_layer_norm",
    **_parts(
        lambda x, residual, weight, bias, eps, inplace: problems.norm(
            "add_layer_norm", x, residual, weight, bias, eps, 0.0, inplace
        ),
        ("x", "residual", "weight", "bias"),
        lambda on, grads, needs, output, weight, eps: _gradients(on, grads, needs, output, weight, eps, 0.0, True),
    ),
)
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` of x + residual. The sum and `inplace` are as in `add_rms_norm`.

    Example:
        >>> x, residual = torch.randn(2, 4, 64)
        >>> normed, total = opreg.ops.add_layer_norm(x, residual, inplace=True)
    """
    total = fallback.add(x, residual)
    return cast(fallback.layer_norm(total, weight, bias, eps), x.dtype), total


FORWARD_OPS: tuple[Any, ...] = (rms_norm, layer_norm, add_rms_norm, add_layer_norm)
rms_norm.register("torch")(fallback.rms_norm_on_cpu)
add_rms_norm.register("torch")(fallback.rms_norm_on_cpu)
layer_norm.register("torch")(fallback.layer_norm_on_cpu)
add_layer_norm.register("torch")(fallback.layer_norm_on_cpu)
norm_backward.register("torch")(fallback.norm_backward_on_cpu)
