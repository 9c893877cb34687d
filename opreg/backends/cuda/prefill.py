"""Schedules kernels/varlen_plan.cu and varlen_forward.cu, for packed attention and for prompts in a paged cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.backends.cuda.rows import source
from opreg.backends.cuda.varlen import Operands, Struct, operands_of
from opreg.kernels import Gpu, TensorSpec, ceil_div, ceil_pow2
from opreg.kernels.cuda import Constant, Launch
from opreg.problems.packed import Packed
from opreg.problems.paged import Paged


class Tile(NamedTuple):
    consumers: int  # warpgroups, of 64 rows each
    block_n: int  # keys
    stages: int  # tiles of keys or of values
    q_stages: int
    producer_registers: int  # the consumers share the rest

    @property
    def block_m(self) -> int:
        return 64 * self.consumers


# TILES[largest head size]. Shared memory limits the stages, and registers the tile: with too few, ptxas serialises
# every wgmma, and says so only with -v (C7512).
TILES = {64: Tile(3, 128, 6, 2, 32), 128: Tile(2, 128, 4, 2, 56), 256: Tile(2, 64, 4, 1, 56)}
L2_BYTES = 16 << 20  # of keys and values that the blocks share at a time. Each half of the L2 keeps its own copy
PLAN_THREADS = 256
ROW_TILE_BYTES, HEADER_BYTES = 32, 512  # of the structs `RowTile` and `WorkList::Header`


def _mapped(x: Tensor, kv_heads: int, block_n: int) -> Struct:
    """The struct `MappedTensor`, for boxes of 64 channels of `block_n` keys, or rows if `x` holds queries."""
    pages, page_stride = (x.shape[0], x.stride(0)) if x.ndim == 4 else (1, 0)
    group = min(x.shape[-2] // kv_heads, block_n)
    return dict(
        data=x, sizes=(x.shape[-1], x.shape[-2], x.shape[-3], pages),
        strides=(2 * x.stride(-2), 2 * x.stride(-3), 2 * page_stride), box=(64, group, block_n // group, 1),
    )  # fmt: skip


def plan(
    problem: Packed | Paged, operands: Operands, rows: int, columns: Sequence[Tensor], tile: Tile, gpu: Gpu
) -> tuple[Struct, Launch]:
    """The struct `WorkList` for a persistent kernel, and the launch that fills it.

    The kernel has `rows` rows for each key head, and steps through the pair `columns`, such as k and v.
    """
    kv_heads, sequences, blocks = problem.k.shape[-2], problem.sequences + 2, gpu.multiprocessors
    capacity = (rows // tile.block_m + sequences) * kv_heads
    tiles, header = TensorSpec((capacity, ROW_TILE_BYTES), torch.uint8), TensorSpec((HEADER_BYTES,), torch.uint8)
    work_list: Struct = {"tiles": tiles, "header": header, "capacity": capacity}
    key_bytes, each = 2 * (problem.k.shape[-1] + problem.v.shape[-1]), ceil_div(sequences, blocks)
    arguments = dict(
        batch=operands.inputs["batch"], table=operands.inputs["table"],
        mapped=tuple(_mapped(x, kv_heads, tile.block_n) for x in columns), list=work_list, kv_heads=kv_heads,
        section_keys=L2_BYTES // key_bytes, sequences_each=each, persistent_blocks=blocks,
    )  # fmt: skip
    constants, grid = operands.constants | {"BLOCK_M": tile.block_m, "THREADS": PLAN_THREADS}, ceil_div(sequences, each)
    return work_list, Launch(source("varlen_plan"), constants, grid, PLAN_THREADS, arguments, pdl=True)


def width_of(problem: Packed | Paged) -> int:
    """The channels of a tile."""
    return max(ceil_pow2(max(problem.q.shape[-1], problem.v.shape[-1])), 64)


def persistent(
    kernel: str,
    constants: dict[str, Constant],
    arguments: Struct,
    width: int,
    tile: Tile,
    gpu: Gpu,
    more_bytes: int = 0,
) -> Launch:
    """The launch of a kernel that is built on varlen_consumer.cuh. It needs `more_bytes` beyond the struct `Memory`."""
    # The queries, the stages, the consumers' scratch space, and 1 KB for the barriers.
    rows = tile.q_stages * tile.block_m + tile.stages * tile.block_n
    shared_bytes = rows * width * 2 + tile.block_m * 128 + 1024 + more_bytes
    constants = constants | dict(
        D=width, CONSUMERS=tile.consumers, BLOCK_N=tile.block_n, STAGES=tile.stages, Q_STAGES=tile.q_stages,
        PRODUCER_REGISTERS=tile.producer_registers, SHARED_BYTES=shared_bytes,
    )  # fmt: skip
    threads = 128 * (tile.consumers + 1)
    return Launch(source(kernel), constants, gpu.multiprocessors, threads, arguments, shared_bytes, pdl=True)


def launches(problem: Packed | Paged, gpu: Gpu) -> list[Launch]:
    constants, inputs, output = operands = operands_of(problem)
    tile = TILES[width := width_of(problem)]
    work_list, planning = plan(problem, operands, problem.q.shape[0] * problem.group, (problem.k, problem.v), tile, gpu)
    constants = constants | {"REMAINDER": output["remainder"] is not None}
    arguments: Struct = {"in": inputs, "output": output, "list": work_list}
    return [planning, persistent("varlen_forward", constants, arguments, width, tile, gpu)]
