"""The triangle multiplicative update of AlphaFold's Evoformer and Pairformer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opreg.backends.torch import triangle as fallback
from opreg.core.call import find_tensors
from opreg.core.problem import Gradient, Gradients, Grads, Needs, On
from opreg.ops.common import gpu_modules
from opreg.problems import triangle as problems
from opreg.registry import define
from opreg.sharding import Labels, Split, along

_KERNELS = gpu_modules("triangle")


@define("_triangle_multiplicative_update_backward", check=problems.triangle_backward, kernel_modules=_KERNELS)
def triangle_backward(
    grad: Tensor, operands: Tensor, sums: Tensor, needs: Sequence[bool], x: Tensor, direction: str,
    mask: Tensor | None, parameters: Sequence[Tensor | None], eps: float,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    problem = problems.triangle_backward(grad, operands, sums, needs, x, direction, mask, parameters, eps)
    return fallback.backward(problem, grad)


def _gradient(
    on: On, grads: Grads, needs: Needs, extras: tuple[Tensor, Tensor], x: Tensor, direction: str, mask: Tensor | None,
    norm_in_weight: Tensor, norm_in_bias: Tensor, p_in_weight: Tensor, p_in_bias: Tensor | None, g_in_weight: Tensor,
    g_in_bias: Tensor | None, norm_out_weight: Tensor, norm_out_bias: Tensor, p_out_weight: Tensor,
    p_out_bias: Tensor | None, g_out_weight: Tensor, g_out_bias: Tensor | None, eps: float,
) -> Gradients:  # fmt: skip
    parameters = [norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias]
    parameters += [norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias]
    needed = [need is not None for need in needs]
    return on(triangle_backward)(grads[0], *extras, needed, x, direction, mask, parameters, eps)


def _with_extras(needs: tuple[bool, ...], *args: Any) -> Sequence[Tensor]:
    return fallback.forward(problems.triangle_multiplicative_update(*args).for_training(needs))


def _sharding(x: Tensor, direction: str, mask: Tensor | None, *rest: Any) -> Split:
    batches = along(x, x, whole=3)
    inputs: list[Labels] = [batches]
    if mask is not None:
        sizes = enumerate(mask.shape, x.ndim - 1 - mask.ndim)
        inputs.append(tuple(batches[dim] if size == x.shape[dim] else None for dim, size in sizes))
    return Split(inputs + [(None,) * parameter.ndim for parameter in find_tensors(rest)[1]])


@define(
    "triangle_multiplicative_update",
    check=problems.triangle_multiplicative_update,
    gradient=Gradient(("x", *problems.PARAMETERS), _gradient, with_extras=_with_extras),
    sharding=_sharding,
    beats_inductor=lambda problem, recording: True,
    autocast=("x", "p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight"),
    kernel_modules=_KERNELS,
)
def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    *,
    norm_in_weight: Tensor,
    norm_in_bias: Tensor,
    p_in_weight: Tensor,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor,
    norm_out_bias: Tensor,
    p_out_weight: Tensor,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """sigmoid(g_out(n)) · p_out(norm_out(s)), where n is norm_in(x) and s sums over the triangles of each pair.

    a and b are the two halves of mask · sigmoid(g_in(n)) · p_in(n). In each channel, s[i, j] is the sum over k of
    a[i, k] · b[j, k] for outgoing edges, and of a[k, i] · b[k, j] for incoming ones. The norms are layer norms.

    It is differentiable in x and every weight and bias. The four matrices have `x`'s dtype, and follow autocast with
    it. The vectors may have any floating dtype. Products accumulate in float32 and follow torch's TF32 setting. Each
    step's result may be rounded to `x`'s dtype, except that float16 keeps s in float32, so that it cannot overflow.
    The result is contiguous.

    The kernels take any N. The cuda backend is for Hopper GPUs, bfloat16, and C and D that are multiples of 8 up to
    128. The triton backend takes C and D up to 256, and needs sm_80 on an NVIDIA GPU. It is chosen over the fallback up
    to 128, unless it would train in float32. Both copy an input that is not contiguous, and keep x, a, b and s for the
    backward. Their results and gradients repeat bit for bit. DTensors may be sharded over batch dimensions.

    Args:
        x: `[..., N, N, C]`.
        direction: `"outgoing"` or `"incoming"`.
        mask: `[..., N, N]`, boolean or of zeros and ones. Its batch dimensions broadcast to those of `x`.
        norm_in_weight, norm_in_bias: `[C]`.
        p_in_weight, g_in_weight: `[2D, C]`. The first D rows give a. Their biases are `[2D]`.
        norm_out_weight, norm_out_bias: `[D]`.
        p_out_weight: `[C, D]`. Its bias is `[C]`.
        g_out_weight: `[C, C]`. Its bias is `[C]`.

    Example:
        >>> shapes = {"norm_in": [32], "p_in": [48, 32], "g_in": [48, 32]}
        >>> shapes |= {"norm_out": [24], "p_out": [32, 24], "g_out": [32, 32]}
        >>> weights = {f"{name}_weight": torch.randn(shape) for name, shape in shapes.items()}
        >>> weights |= {"norm_in_bias": torch.zeros(32), "norm_out_bias": torch.zeros(24)}
        >>> opreg.ops.triangle_multiplicative_update(torch.randn(10, 10, 32), "incoming", **weights).shape
        torch.Size([10, 10, 32])
    """
    problem = problems.triangle_multiplicative_update(
        x, direction, mask, norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias,
        norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias, eps,
    )  # fmt: skip
    return fallback.forward(problem)[0]
