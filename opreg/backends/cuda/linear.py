"""Schedules kernels/linear_rows.cu."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from opreg.backends.cuda import norm
from opreg.backends.cuda.activation import type_name
from opreg.backends.cuda.matmul import why_unmeasured
from opreg.backends.cuda.rows import Vector, source
from opreg.kernels import Gpu, TensorSpec, ceil_div, ceil_pow2, is_vectorized
from opreg.kernels.cuda import Launch, register
from opreg.ops.linear import fused_linear, linear
from opreg.problems import norm as norm_problems
from opreg.problems.linear import FEW_TOKENS, Linear


class Tile(NamedTuple):
    warps: int
    groups: int  # of 8 rows
    unroll: int
    blocks_per_sm: int


VEC, MAX_K = 8, 1 << 30
MAX_FUSED_NORM = 8192  # elements. The token and the norm's weight must fit static shared memory
PREFETCH_BYTES = 0


def _tile(problem: Linear, tokens: int) -> Tile:
    if problem.gate or tokens > 8:
        return Tile(8, 2, 4, 2)
    return Tile(16, 1, 4, 2)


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


def _fuses_norm(problem: Linear, tokens: int) -> bool:
    """Each block would repeat the norm, which costs more than a launch unless there is only one token."""
    weight = problem.norm_weight
    if weight is None or tokens != 1 or weight.dtype != problem.x.dtype:
        return False
    return weight.shape[0] <= MAX_FUSED_NORM and is_vectorized(VEC, (weight, weight.stride()))


def schedule(problem: Linear, gpu: Gpu) -> list[Launch]:
    tokens, y = problem.tokens(), problem.outputs[0]
    tile, k, fuses_norm = _tile(problem, tokens.count), tokens.width, _fuses_norm(problem, tokens.count)
    x: Tensor | TensorSpec = problem.x
    x_stride, launches = tokens.strides[0][1], []
    if problem.norm_weight is not None and not fuses_norm:
        options = problem.norm_weight, None, problem.eps, problem.weight_offset, False
        normed = norm_problems.norm("fused_linear", problem.x, None, *options)
        x = TensorSpec(tuple(problem.x.shape), problem.x.dtype)
        x_stride, launches = k, norm.forward(replace(normed, outputs=(x,)), gpu)

    parts, blocks, column, rows = [], 0, 0, 8 * tile.groups
    for weight, bias, first_row, count in problem.parts:
        part = dict(weight=weight, bias=Vector.of(bias), row_stride=weight.stride(0), first_row=first_row, rows=count)
        parts.append(part | {"first_block": blocks, "first_column": column})
        blocks, column = blocks + ceil_div(count, rows), column + count
    if problem.gate:
        blocks = ceil_div(y.shape[-1], rows // 2)
    threads = 32 * tile.warps
    norm_vecs = ceil_pow2(ceil_div(k, VEC * threads)) if fuses_norm else 0
    constants = dict(
        T=y.dtype, WARPS=tile.warps, GROUPS=tile.groups, UNROLL=tile.unroll, BLOCKS_PER_SM=tile.blocks_per_sm,
        TOKEN_GROUPS=1 if tokens.count <= 8 else 2, PARTS=len(parts), GATED=problem.gate is not None,
        Gate=type_name(problem.gate or "identity"), NORM_VECS=norm_vecs,
    )  # fmt: skip
    arguments = dict(
        x=x, norm_weight=problem.norm_weight, residual=problem.residual, y=y, parts=parts, tokens=tokens.count, k=k,
        columns=y.shape[-1], x_stride=x_stride, residual_strides=tokens.strides[1][1:],
        prefetching_blocks=PREFETCH_BYTES // (threads * tile.groups * tile.unroll * 16), inverse_k=1 / k,
        eps=1.0 * problem.eps, weight_offset=1.0 * problem.weight_offset,
    )  # fmt: skip
    return [
        *launches,
        Launch(source("linear_rows"), constants, blocks if tokens.count else 0, threads, arguments, pdl=True),
    ]


register([linear, fused_linear], schedule, declines=why_not, slower=why_unmeasured, supports=_supports)
