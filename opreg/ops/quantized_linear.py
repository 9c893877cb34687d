"""A linear layer whose weight stays in fp8, int8 or int4."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from opreg.accelerator import Gpu, get_accelerator
from opreg.backends.torch import for_cublas, linear_cpu, scaled_mm
from opreg.backends.torch import linear as fallback
from opreg.backends.torch.cpu import is_eager_on_cpu
from opreg.core.call import Call
from opreg.core.catalog import OpFunction, Planner
from opreg.core.problem import Gradient, Gradients, Grads, Needs
from opreg.ops.common import gpu_modules
from opreg.ops.quantization import dequantize
from opreg.problems import linear as problems
from opreg.problems.linear import FEW_TOKENS
from opreg.problems.quantization import Block
from opreg.registry import define
from opreg.sharding import Labels, Split, is_dtensor


def _dequantize(q: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """The op, on a backend of its own choice: one pass over the weight, where torch code takes several."""
    return dequantize(q, scale, block=block, dtype=dtype)


def _x_gradient(grad: Tensor, weight: Tensor, scale: Tensor, block: Block) -> Tensor:
    if is_eager_on_cpu(grad) and grad.dtype != torch.float16 and linear_cpu.is_int8_by_rows(weight, block):
        return linear_cpu.int8_gradient(grad, weight, scale)
    return grad @ _dequantize(weight, scale, block, grad.dtype)


def _gradient(grads: Grads, needs: Needs, weight: Tensor, scale: Tensor, block: Block) -> Gradients:
    grad, dx = for_cublas(grads[0]), None
    if needs[0] and needs[0].dtype == grad.dtype:  # otherwise x holds codes
        dx = _x_gradient(grad, weight, scale, block)
    return dx, needs[1] and grad.reshape(prod(grad.shape[:-1]), grad.shape[-1]).sum(0)


def _ranks(places: Sequence[tuple[Tensor | None, int]]) -> int:
    """How many ranks share a dimension, given its place in each tensor that has it, counted from the end."""
    sizes = {
        i: x.device_mesh.size(i)
        for x, dim in places
        if is_dtensor(x)
        for i, placement in enumerate(x.placements)
        if placement.is_shard(x.ndim + dim)
    }
    return prod(sizes.values())


def _sharding(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, block: Block, x_scale: Tensor | None,
    dtype: torch.dtype | None,
) -> Split:  # fmt: skip
    """As for `linear`, except that N and K divide only where every rank gets whole blocks and whole bytes."""
    (rows, columns), tokens, (size_n, size_k) = block, range(x.ndim - 1), (weight.shape[0], x.shape[-1])
    n_ranks = _ranks([(weight, -2), (scale, -2), (bias, -1)])
    k_ranks = _ranks([(x, -1), (weight, -1), (scale, -1), (x_scale, -1)])

    def has_whole_blocks(size: int, side: int | None, ranks: int) -> bool:
        return side is None or (scale.ndim == 2 and (side == 1 or size % (side * ranks) == 0))

    has_whole_bytes = weight.shape[1] == size_k or size_k % (2 * k_ranks) == 0
    n = x.ndim if has_whole_blocks(size_n, rows, n_ranks) else None
    k = x.ndim - 1 if bias is None and has_whole_bytes and has_whole_blocks(size_k, columns, k_ranks) else None
    by_block = (rows and n, columns and k)
    inputs: list[Labels] = [(*tokens, k), (n, k), by_block if scale.ndim == 2 else (None,) * scale.ndim]
    if bias is not None:
        inputs.append((n,))
    if x_scale is not None:
        inputs.append((None,) * x_scale.ndim if x_scale.numel() == 1 else (*tokens, by_block[1]))
    return Split(inputs, [(*tokens, n)])


@define(
    "quantized_linear",
    check=problems.quantized_linear,
    gradient=Gradient(("x", "bias"), _gradient),
    sharding=_sharding,
    autocast=("x", "bias"),
    kernel_modules=gpu_modules("linear"),
)
def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, *, block: Block = (1, None),
    x_scale: Tensor | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """x · dequantize(weight, scale)ᵀ + bias, with the weight as `quantize` returns it or a checkpoint stores it.

    Sums are float32, and a backend may round the dequantized operands to the result's dtype. The result is contiguous.
    Up to 16 tokens, the forward never holds a large weight dequantized. A NaN in a weight or a scale reaches only the
    results that it is a term of. The op is differentiable in a floating `x` and in `bias`, and keeps only the quantized
    weight for that. It casts under autocast, unless `x` is quantized.

    On Hopper the cuda backend takes a float16 or bfloat16 result, if all rows are contiguous and 16-byte aligned, and K
    and the blocks' columns are multiples of 32. With `x_scale` it takes up to 16 tokens. Triton takes any call, on
    cards without fp8 too. Many tokens go to the torch backend, which runs `dequantize`, on that op's own choice of
    backend, and then cuBLAS. With `x_scale` they run on the 8-bit tensor cores instead: in torch's `_scaled_mm` where
    that takes the call, and otherwise in Triton. That needs 16-byte aligned rows, K in multiples of 16 and the blocks'
    columns in multiples of 32; compute capability 8.0 for int8; and 8.9 and a half-precision result for fp8. `explain`
    says which backend runs.

    Args:
        x: `[..., K]`.
        weight: `[N, K]` in `float8_e4m3fn` or `int8`, or `[N, K / 2]` in `uint8` for int4.
        scale: `[row blocks, column blocks]`, in any floating dtype.
        bias: `[N]`, in the result's dtype.
        block: the rows and columns of the weight that share a scale, as for `quantize`.
        x_scale: the scales of an `x` that is fp8 or int8 like the weight. It is `[..., column blocks]`, for blocks of
            `(1, block[1])`, or has one element for all of `x`.
        dtype: the result's, with `x_scale`. By default it is the bias's, or else bfloat16. Without `x_scale` the result
            has `x`'s.

    Example:
        >>> weight, scale = opreg.ops.quantize(torch.randn(32, 256), "int4", block=(1, 128))
        >>> opreg.ops.quantized_linear(torch.randn(2, 256), weight, scale, block=(1, 128)).shape
        torch.Size([2, 32])
    """
    return fallback.quantized_linear(x, weight, scale, bias, block, x_scale, dtype)


def is_prefill(call: Call) -> bool:
    """Whether a layer's call has many tokens and is on a GPU. The torch backend then uses other ops' kernels."""
    return call.device.type == "cuda" and prod(call.problem.x.shape[:-1]) > FEW_TOKENS


def has_builtin_product(problem: problems.Linear, gpu: Gpu) -> bool:
    """Whether the torch backend would multiply the codes of x and of the weight on the 8-bit tensor cores."""
    return scaled_mm.product_for(problem, gpu) is not None


def torch_route(call: Call) -> OpFunction:
    """The torch backend's function for a quantized layer's call. It takes `quantized_linear`'s arguments."""
    if call.device.type == "cpu":
        return linear_cpu.quantized_linear
    if not is_prefill(call):
        return fallback.in_chunks
    if product := scaled_mm.product_for(call.problem, get_accelerator(call.device).gpu):
        return partial(scaled_mm.quantized_linear, product)
    return partial(fallback.in_chunks, dequantize=_dequantize)


quantized_linear.register("torch")(Planner(torch_route, fills_outputs=False, any_size=True))
