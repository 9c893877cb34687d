"""Quantizing to fp8, int8 and int4, and back.

A quantized tensor is a pair of codes `q` and scales, with x ≈ q · scale. `block` is the (rows, columns) of the last two
dimensions that share a scale. None is all of them, and the blocks at the edges may be short. The scales have the shape
`[..., row blocks, column blocks]`.

| `block` | One scale for |
|---|---|
| `(1, None)` | Each token, or each output channel of a weight |
| `(1, 128)` | Each group of 128 in a row |
| `(128, 128)` | Each square, as in DeepSeek's checkpoints |
| `(None, None)` | The whole matrix |

| `format` | dtype of `q` | Largest code |
|---|---|---|
| `"fp8"` | `float8_e4m3fn` | 448 |
| `"int8"` | `int8` | 127 |
| `"int4"` | `uint8`, with half as many columns | 7 |

An int4 byte holds two values, the first in its low nibble, each plus 8. That is compressed-tensors' packing seen as
bytes. All backends give the same bits, on cards without fp8 instructions too. Results are contiguous.
"""

from math import lcm, prod

import torch
from torch import Tensor

from opreg.backends.torch import quantization as fallback
from opreg.backends.torch import quantization_cpu
from opreg.backends.torch.cpu import for_cpu
from opreg.ops.common import gpu_modules, is_large
from opreg.problems import quantization as problems
from opreg.problems.quantization import FORMATS, Block, Blockwise, Dequantization
from opreg.registry import define
from opreg.sharding import Labels, Split, is_dtensor

_KERNELS = gpu_modules("quantization")


def _labels(problem: Blockwise, x: Tensor, scale: Tensor | None, shares_scales: bool) -> tuple[Labels, Labels]:
    """The labels of the values and of the scales. A dimension divides if no block or byte then lies on two ranks.

    With `shares_scales`, a block that spans a whole dimension may, since each rank can read its scale.
    """
    shape, sides = problem.shape, (*[1] * (x.ndim - 2), *problem.block)
    is_lone = scale is not None and scale.ndim != x.ndim
    labels: list[int | None] = []
    for dim, (size, side) in enumerate(zip(shape, sides)):
        unit = lcm(side or 1, problem.format.per_byte if dim == x.ndim - 1 else 1)
        splits = [x.device_mesh.size(i) for i, p in enumerate(x.placements) if p.is_shard(dim)] if is_dtensor(x) else []
        is_even = unit == 1 or (len(splits) > 0 and size % (unit * prod(splits)) == 0)
        labels.append(dim if is_even and (shares_scales if side is None else not is_lone) else None)
    of_scale = [None if side is None else label for label, side in zip(labels, sides)]
    return tuple(labels), tuple(of_scale)


def _quantize_sharding(x: Tensor, format: str, block: Block, scale: Tensor | None) -> Split:
    values, scales = _labels(problems.quantize(x, format, block, scale), x, scale, shares_scales=False)
    given = [] if scale is None else [scales if scale.ndim == x.ndim else (None,) * scale.ndim]
    return Split([values, *given], [values, scales])


def _dequantize_sharding(q: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Split:
    values, scales = _labels(problems.dequantize(q, scale, block, dtype), q, scale, shares_scales=True)
    return Split([values, scales if scale.ndim == q.ndim else (None,) * scale.ndim])


@define(
    "quantize",
    check=problems.quantize,
    differentiable=False,
    batch_invariant=True,
    sharding=_quantize_sharding,
    beats_inductor=lambda problem, recording: True,  # Inductor's division is approximate, and would change codes
    kernel_modules=_KERNELS,
)
def quantize(x: Tensor, format: str, *, block: Block = (1, None), scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes of `x` and their float32 scales. Neither has a gradient.

    A code is x / scale in float32, clamped to ± the largest code and rounded to nearest even. Unless given, a block's
    scale is its largest magnitude divided by the largest code. It is 1 for a block of zeros, and never below 2^-126.

    NaN and infinity dequantize to NaN, and never reach another block. A block that holds one gets a scale of NaN, and
    codes that are all NaN in fp8 and 0 in the other formats. With a given scale, only that element gets such a code.
    The returned scale then stays as it was given for fp8, but is still NaN for the other formats.

    Args:
        x: `[..., rows, columns]`. int4 needs an even number of columns, and its kernels an even number in a block too.
        format: `"fp8"`, `"int8"` or `"int4"`.
        block: the rows and columns that share a scale. The kernels read x twice if they must find the scale of a block
            of over 32,768 elements, or of a tall and narrow one, and otherwise once.
        scale: the scales to use, such as calibrated ones, in any floating dtype. A copy is returned. If there is only
            one block, any tensor of one element will do. With a scale of 0, the code of 0 is that of NaN.

    Example:
        >>> opreg.ops.quantize(torch.tensor([[254.0, -3.0, 5.0]]), "int8")
        (tensor([[127,  -2,   2]], dtype=torch.int8), tensor([[2.]]))
    """
    return fallback.quantize(x, FORMATS[format], block, scale)


def _beats_inductor(problem: Dequantization, recording: bool) -> bool:
    return problem.format.has_nan or is_large(problem.shape)  # Inductor cannot read fp8 on cards before Ada


@define(
    "dequantize",
    check=problems.dequantize,
    differentiable=False,
    batch_invariant=True,
    sharding=_dequantize_sharding,
    beats_inductor=_beats_inductor,
    kernel_modules=_KERNELS,
)
def dequantize(q: Tensor, scale: Tensor, *, block: Block = (1, None), dtype: torch.dtype = torch.float32) -> Tensor:
    """q · scale, for what `quantize` returns or a checkpoint stores. The result has no gradient.

    The product is float32, or float64 for that `dtype`, and is then rounded to `dtype`.

    Args:
        q: the codes, whose dtype gives the format. int8's -128 and int4's -8, which is stored as 0, are valid too.
        scale: `[..., row blocks, column blocks]`, in any floating dtype. If there is only one block, any tensor of one
            element will do.
        block: the rows and columns that share a scale. It counts values, not bytes.
        dtype: the result's.

    Example:
        >>> opreg.ops.dequantize(torch.tensor([[0x9F, 0x08]], dtype=torch.uint8), torch.tensor([[0.5]]))
        tensor([[ 3.5000,  0.5000,  0.0000, -4.0000]])
    """
    return fallback.dequantize(q, scale, block, dtype)


dequantize.register("torch")(for_cpu(lambda call: quantization_cpu.dequantize))
