"""Linear layers for a few tokens, as in decoding, where a layer takes as long as reading its weight."""

from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from opreg.backends.torch import fits_cublas, for_cublas
from opreg.backends.torch import linear as fallback
from opreg.core.call import Call, find_tensors
from opreg.core.catalog import OPS, OpFunction, Planner
from opreg.core.problem import Gradient, Gradients, Grads, Needs
from opreg.ops.common import gpu_modules
from opreg.ops.quantized_linear import is_prefill, torch_route
from opreg.problems import linear as problems
from opreg.problems.linear import Biases, Weights
from opreg.problems.quantization import Block
from opreg.registry import define
from opreg.sharding import Split


def _gradient(grads: Grads, needs: Needs, x: Tensor, weight: Tensor) -> Gradients:
    grad, tokens = for_cublas(grads[0]), prod(grads[0].shape[:-1])
    rows = grad.reshape(tokens, grad.shape[-1])  # `flatten` has no rule for batched gradients
    d_weight = needs[1] and rows.mT @ for_cublas(x).reshape(tokens, x.shape[-1])
    return needs[0] and grad @ for_cublas(weight), d_weight, needs[2] and rows.sum(0)


def _unused(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[str, ...]:
    return ("x",) * (not weight.requires_grad) + ("weight",) * (not x.requires_grad)


def _sharding(x: Tensor, weight: Tensor, bias: Tensor | None) -> Split:
    """Every dimension can be divided. Along K the ranks' results add up, which would count a bias once for each."""
    tokens, n, k = range(x.ndim - 1), x.ndim, x.ndim - 1 if bias is None else None
    return Split([(*tokens, k), (n, k), (n,)][: 2 if bias is None else 3], [(*tokens, n)])


@define(
    "linear",
    check=problems.linear,
    gradient=Gradient(("x", "weight", "bias"), _gradient, _unused),
    sharding=_sharding,
    autocast=("x", "weight", "bias"),
    kernel_modules=gpu_modules("linear"),
)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of `[..., K]` and `[N, K]`, with the weight as `nn.Linear` stores it and a bias of `[N]`.

    It accumulates in float32, follows torch's TF32 setting, and casts under autocast as torch's does. The result is
    contiguous. On Hopper the cuda backend takes up to 16 tokens in float16 or bfloat16, if all rows are contiguous and
    16-byte aligned. The rest is left to cuBLAS, and so is what that does as fast: `explain` says which.

    Example:
        >>> opreg.ops.linear(torch.randn(2, 1, 64), torch.randn(256, 64)).shape
        torch.Size([2, 1, 256])
    """
    return fallback.linear(x, weight, bias)


def _autograd_suffices(call: Call) -> str | None:
    """Where a tensor does not fit cuBLAS, the gradient may not either. Only the op's own backward would copy it."""
    return "cuBLAS takes every tensor as it is" if all(map(fits_cublas, call.tensors)) else None


linear.register("torch")(Planner(lambda call: fallback.linear, _autograd_suffices, fills_outputs=False, any_size=True))


def _fused_sharding(x: Tensor, *rest: Any) -> Split:
    """Only the tokens can be divided. The residual, which has them too, is the last argument."""
    by_token, others = (*range(x.ndim - 1), None), find_tensors(rest[:-1])[1]
    return Split([by_token, *[(None,) * other.ndim for other in others], *[by_token] * (rest[-1] is not None)])


@define("fused_linear", check=problems.fused_linear, sharding=_fused_sharding, kernel_modules=gpu_modules("linear"))
def fused_linear(
    x: Tensor, weight: Weights, bias: Biases = None, *, scale: Weights | None = None, block: Block = (1, None),
    gate: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """residual + gate(linear(x)) for up to three weights, in one launch wherever `linear` has a kernel.

    Each part is optional, and saves a decode step a launch or two. Every step's result is rounded to `x`'s dtype, as
    separate ops would round it, and autocast changes nothing. For training, use the separate ops: the gradients here
    come from the fallback.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`; or a list of up to three, such as those of q, k and v, which count as concatenated.
        bias: `[N]`; or with a list of weights, a list that has a bias or None for each.
        scale: for weights that are quantized, all in one format, their scales as in `quantized_linear`. With a list of
            weights it is a list, in one dtype. Beyond 16 tokens on a GPU, each weight is a call to that op.
        block: the rows and columns of each weight that share a scale.
        gate: `"silu"`, `"gelu"` or `"gelu_tanh"`. The first half of the rows is then the gate and the second is up, as
            in `silu_and_mul`, and the result is `[..., N / 2]`. A list must have those two halves.
        residual: of the result's shape and dtype.

    Example:
        >>> x, gate_up, down = torch.randn(1, 64), torch.randn(512, 64), torch.randn(64, 256)
        >>> inner = opreg.ops.fused_linear(x, gate_up, gate="silu")
        >>> opreg.ops.fused_linear(inner, down, residual=x).shape
        torch.Size([1, 64])
    """
    return fallback.fused_linear(x, weight, bias, scale, block, gate, residual)


def _with_quantized_weights(call: Call) -> OpFunction:
    """With many tokens, each weight gets the backend that `quantized_linear` chooses for it."""
    op = OPS["quantized_linear"]
    quantized = op.by_position(op.entry(None)) if is_prefill(call) else torch_route(call)
    return partial(fallback.fused_linear, quantized=quantized)


def _unquantized(call: Call) -> str | None:
    return None if call.problem.format else "the weights are not quantized"


fused_linear.register("torch")(Planner(_with_quantized_weights, _unquantized, fills_outputs=False, any_size=True))
