"""Schedules kernels/linear_rows.cu."""

from typing import NamedTuple

from torch import Tensor

from opreg.backends.cuda.activation import type_name
from opreg.backends.cuda.matmul import why_unmeasured
from opreg.backends.cuda.rows import Vector, source
from opreg.kernels import Gpu, ceil_div
from opreg.kernels.cuda import Launch, register
from opreg.ops.linear import fused_linear, linear
from opreg.problems.linear import FEW_TOKENS, Linear


class Tile(NamedTuple):
    warps: int
    groups: int  # of 8 rows
    unroll: int
    blocks_per_sm: int


VEC, MAX_K = 8, 1 << 30
# A larger prefetch delays the previous kernel's own loads by more than it saves.
MAX_PREFETCHED_BYTES = 10 << 20


def _tile(problem: Linear, tokens: int, gpu: Gpu) -> Tile:
    """If it can, a launch is one even wave. More rows in a block also share each load of x, which many tokens need."""
    if problem.gate:
        return Tile(8, 2, 4, 2)
    groups = ceil_div(problem.outputs[0].shape[-1], 8)
    for most, tile in ((1, Tile(16, 1, 4, 2)), (4, Tile(16, 2, 2, 2)), (5, Tile(16, 5, 2, 1))):
        if groups <= most * gpu.multiprocessors:
            return tile
    return Tile(8, 1, 8, 2) if tokens == 1 and problem.x.shape[-1] >= 2048 else Tile(8, 2, 4, 2)


def why_not(problem: Linear, gpu: Gpu) -> str | None:
    x, tokens = problem.x, problem.tokens()
    operands = (x, tokens.strides[0]), *[(part.weight, part.weight.stride()) for part in problem.parts]
    needs = {
        "compute capability 8.0": gpu.arch >= 80,
        "float16 or bfloat16": x.element_size() == 2,
        f"up to {FEW_TOKENS} tokens, evenly spaced": tokens.count <= FEW_TOKENS and len(tokens.sizes) == 1,
        "rows that are contiguous and in steps of 16 bytes": 0 < tokens.width < MAX_K
        and tokens.width % VEC == 0
        and all(stride % VEC == 0 for _, strides in operands for stride in strides[:-1])
        and all(strides[-1] == 1 for _, strides in operands),
    }
    return next((f"the kernel needs {need}" for need, met in needs.items() if not met), None)


def _supports(x: Tensor, weight: Tensor | list[Tensor], *rest: object, **options: object) -> str | None:
    addresses = x.data_ptr()
    for one in (weight,) if isinstance(weight, Tensor) else weight:
        addresses |= one.data_ptr()
    return "the kernel needs rows that are 16-byte aligned" if addresses % 16 else None


def schedule(problem: Linear, gpu: Gpu) -> list[Launch]:
    tokens, y = problem.tokens(), problem.outputs[0]
    tile = _tile(problem, tokens.count, gpu)
    parts, blocks, column, rows = [], 0, 0, 8 * tile.groups
    for weight, bias, first_row, count in problem.parts:
        part = dict(weight=weight, bias=Vector.of(bias), row_stride=weight.stride(0), first_row=first_row, rows=count)
        parts.append(part | {"first_block": blocks, "first_column": column})
        blocks, column = blocks + ceil_div(count, rows), column + count
    if problem.gate:
        blocks = ceil_div(y.shape[-1], rows // 2)
    constants = dict(
        T=y.dtype, WARPS=tile.warps, GROUPS=tile.groups, UNROLL=tile.unroll, BLOCKS_PER_SM=tile.blocks_per_sm,
        TOKEN_GROUPS=1 if tokens.count <= 8 else 2, PARTS=len(parts), GATED=problem.gate is not None,
        Gate=type_name(problem.gate or "identity"), PREFETCH=2 * column * tokens.width <= MAX_PREFETCHED_BYTES,
    )  # fmt: skip
    arguments = dict(
        x=problem.x, residual=problem.residual, y=y, parts=parts, tokens=tokens.count, k=tokens.width,
        columns=y.shape[-1], x_stride=tokens.strides[0][1], residual_strides=tokens.strides[1][1:],
    )  # fmt: skip
    grid = blocks if tokens.count else 0
    return [Launch(source("linear_rows"), constants, grid, 32 * tile.warps, arguments, pdl=True)]


register([linear, fused_linear], schedule, declines=why_not, slower=why_unmeasured, supports=_supports)
