"""The host's side of kernels/tensors.cuh, vectors.cuh, row_threads.cuh and column_sums.cu, which schedules share."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.kernels import Gpu, Rows, TensorSpec, ceil_div, ceil_pow2, is_vectorized
from opreg.kernels.cuda import Constant, FastDivmod, Launch, OperandType, fast_divmod

CLUSTER_SM_PERCENT = 90  # of the SMs, which clusters of more than two blocks can count on
MIN_THREADS_PER_ROW = 4
USUAL_THREADS_PER_ROW = 256  # past this, each thread takes more elements before there are more threads
NARROW = 512  # below this width, a vector is 16 bytes or one element, so that a growing row needs few variants
NARROW_VECS_PER_THREAD = 8
COLUMN_SUMS_UNROLL = 8
_ABSENT = OperandType(None)
_operand_type = cache(OperandType)  # quicker than building a NamedTuple


@cache
def source(kernel: str) -> Path:
    """The file of a built-in kernel."""
    return Path(__file__).with_name("kernels") / f"{kernel}.cu"


def type_name(name: str) -> str:
    """The name in camel case, as a kernel calls an operand's type or an activation's struct."""
    return name.title().replace("_", "")


def unmet(needs: Mapping[str, bool]) -> str | None:
    """The reason to decline a call: the first of a kernel's needs that it does not meet."""
    return next((f"the kernel needs {need}" for need, met in needs.items() if not met), None)


def operand_constants(names: Sequence[str], rows: Rows, vec: int) -> dict[str, Constant]:
    """The constants of tensors.cuh, and the `OperandType` of each of the rows' tensors under its name."""
    constants: dict[str, Constant] = {"RANK": len(rows.sizes), "VEC": vec, "Index": rows.index_dtype()}
    for name, x, strides in zip(names, rows.tensors, rows.strides):
        constants[name] = _ABSENT if x is None else _operand_type(x.dtype, is_vectorized(vec, (x, strides)))
    return constants


def vec_registers(vec: int, dtype: torch.dtype, vectorized: bool) -> int:
    """The registers that loading a vector takes. An element that is loaded alone takes one."""
    return ceil_div(vec * dtype.itemsize, 4) if vectorized else vec


class Tensors(NamedTuple):
    """The `Tensors` struct of tensors.cuh."""

    data: Sequence[Tensor | TensorSpec | None]
    rows: int
    width: int
    sizes: Sequence[FastDivmod]
    layouts: Sequence[Sequence[int]]

    @staticmethod
    def of(rows: Rows) -> "Tensors":
        sizes = [fast_divmod(size) for size in (1, *rows.sizes[1:])]  # nothing is divided by the outermost
        return Tensors(rows.tensors, rows.count, rows.width, sizes, rows.strides)


class Limits(NamedTuple):
    """How a kernel prefers to spread a row over threads."""

    elements: int  # for each thread, as a rule
    max_elements: int  # for each thread, before the row takes a cluster
    max_threads: int  # for one row in one block
    block_threads: int  # in a block that holds several rows
    steps: int = 4  # thread counts from one power of two to the next. More waste fewer threads, but need more variants


class RowTiling(NamedTuple):
    """The constants of row_threads.cuh."""

    vec: int  # vector width, in elements
    vecs_per_thread: int
    threads_per_row: int  # in each block of the cluster
    cluster: int
    rows_per_block: int
    streamed: bool  # the row does not fit in registers, so each pass reads it again
    is_trimmed: bool = False  # only a thread's last vector can be out of bounds

    @staticmethod
    def of(rows: Rows, dtype: torch.dtype, gpu: Gpu, limits: Limits) -> "RowTiling":
        """The tiling for a width and dtype. It ignores the number of rows, so that a row's bits do too."""
        vec = rows.vec_width(dtype)
        if rows.width < NARROW and vec * dtype.itemsize < 16:
            vec = 1
        total, usual, most = rows.width // vec, max(1, limits.elements // vec), limits.max_elements // vec
        if total <= 32 * NARROW_VECS_PER_THREAD:  # scalar loads fill their sectors only if many lanes are adjacent
            usual = min(usual, NARROW_VECS_PER_THREAD)
        cluster = ceil_div(total, limits.max_threads * most)
        if cluster > gpu.max_cluster:
            return RowTiling(vec, usual, limits.max_threads, 1, 1, streamed=True)
        cluster = ceil_pow2(cluster)
        vecs = min(max(usual, ceil_div(total, USUAL_THREADS_PER_ROW * cluster)), most)
        vecs = vecs if vecs <= 8 else ceil_div(vecs, 4) * 4
        needed = max(ceil_div(total, vecs * cluster), MIN_THREADS_PER_ROW)
        step = max(ceil_pow2(needed) // (2 * limits.steps), min(ceil_pow2(needed), 32))
        threads = ceil_div(needed, step) * step
        rows_per_block = max(1, limits.block_threads // threads) if cluster == 1 else 1
        return RowTiling(vec, vecs, threads, cluster, rows_per_block, streamed=False)

    def trimmed(self, width: int) -> "RowTiling":
        """This tiling without the vectors that no thread needs: fewer registers, but more variants if widths vary."""
        needed = ceil_div(width, self.vec * self.threads_per_row * self.cluster)
        return self._replace(vecs_per_thread=max(1, min(self.vecs_per_thread, needed)), is_trimmed=not self.streamed)

    def blocks_per_sm(self, threads_per_sm: int) -> int:
        """The blocks that make up an occupancy of `threads_per_sm`."""
        return max(1, threads_per_sm // (self.threads_per_row * self.rows_per_block))

    def persistent_clusters(self, rows: int, gpu: Gpu, blocks_per_sm: int) -> int:
        """Grid size of a persistent kernel, in clusters: the fewest that still need the fewest iterations."""
        # Large clusters cannot use every SM, and one that had to wait for a second wave would double the time.
        percent = CLUSTER_SM_PERCENT if self.cluster > 2 else 100
        wave = gpu.multiprocessors * blocks_per_sm * percent // 100 // self.cluster
        iterations = ceil_div(rows, max(1, wave) * self.rows_per_block)
        return ceil_div(rows, max(1, iterations) * self.rows_per_block)

    def launch(
        self,
        kernel: str,
        constants: dict[str, Constant],
        blocks_per_sm: int,
        clusters: int,
        arguments: Mapping[str, object],
    ) -> Launch:
        """A launch of a kernel that is built on row_threads.cuh. Without clusters, `clusters` counts blocks."""
        constants = constants | {
            "VECS_PER_THREAD": self.vecs_per_thread,
            "THREADS_PER_ROW": self.threads_per_row,
            "CLUSTER": self.cluster,
            "ROWS_PER_BLOCK": self.rows_per_block,
            "STREAMED": self.streamed,
            "TRIMMED": self.is_trimmed,
            "BLOCKS_PER_SM": blocks_per_sm,
        }
        blocks, threads = clusters * self.cluster, (self.threads_per_row, self.rows_per_block)
        return Launch(source(kernel), constants, blocks, threads, arguments, cluster=self.cluster, pdl=True)


def column_sums(partials: TensorSpec, first: TensorSpec | None, second: TensorSpec | None) -> Launch:
    """The launch that adds up the rows of `partials`. Each holds the sums for `first` and then those for `second`."""
    splits, columns = partials.shape
    threads_y = min(ceil_pow2(ceil_div(splits, COLUMN_SUMS_UNROLL // 2)), 32)
    threads_x = max(32, 256 // threads_y)
    constants: dict[str, Constant] = {"First": optional(first), "Second": optional(second)}
    constants |= {"THREADS_X": threads_x, "THREADS_Y": threads_y, "UNROLL": COLUMN_SUMS_UNROLL}
    arguments: dict[str, object] = {"partials": partials, "first": first, "second": second}
    arguments |= {"splits": splits, "first_width": prod(first.shape) if first else 0, "columns": columns}
    blocks, threads = ceil_div(columns, threads_x), (threads_x, threads_y)
    return Launch(source("column_sums"), constants, blocks, threads, arguments, pdl=True)


def optional(x: Tensor | TensorSpec | None) -> OperandType:
    """The type of a tensor that a call may leave out."""
    return _ABSENT if x is None else _operand_type(x.dtype)


class Vector(NamedTuple):
    """The `Vector` struct of vectors.cuh."""

    data: Tensor | None
    stride: int

    @staticmethod
    def of(x: Tensor | None) -> "Vector":
        """The vector along the last dimension of `x`."""
        return Vector(x, x.stride(-1) if x is not None and x.ndim else 0)
