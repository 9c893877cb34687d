"""The host's side of kernels/experts_*.cu: a method for each kernel."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from opreg.backends.cuda.rows import source, type_name
from opreg.kernels import Gpu, TensorSpec, ceil_div
from opreg.kernels.cuda import Constant, Launch, fast_divmod
from opreg.problems.experts import SWIGLU_SLOPE, Experts, is_transposed

Struct = dict[str, object]
Rows = Tensor | TensorSpec  # the caller's tensors have a row for each token, and workspaces one for each place


class VectorTile(NamedTuple):
    warps: int
    span: int  # rows of the matrix
    unroll: int
    blocks_per_sm: int


# VECTOR_TILES[whether the matrices are transposed, whether the layer has the gate]
VECTOR_TILES = {
    (False, True): VectorTile(8, 32, 2, 3),
    (False, False): VectorTile(8, 16, 3, 4),
    (True, True): VectorTile(8, 64, 8, 3),
    (True, False): VectorTile(8, 64, 8, 3),
}
# Up to this many tokens, or while few pairs share an expert, matrix-vector products are quicker than the GEMM.
FEW_TOKENS, EXPERTS_FOR_EACH_PAIR = 2, 2
TILE_ROWS, TILE_COLUMNS, STAGES = 192, 256, 4  # registers limit the tile, and shared memory the stages
BOX_ROWS = 16
MAX_EXPERTS = 1024  # for the sort's counters
SORT_THREADS, MAX_SORT_BLOCKS = 256, 64
SORT_STEP = 4 * SORT_THREADS  # the pairs that a block loads at once
ONE_BLOCK_PAIRS = 2048  # which one block sorts sooner than several could in two launches
HEADER_BYTES = 512  # of the struct `SortedPairs::Header`
VEC = 8


class Lines(NamedTuple):
    """A stack of matrices as it lies in memory, with the contiguous dimension first."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def lines_of(matrices: Tensor) -> Lines:
    dims = (1, 2, 0) if is_transposed(matrices) else (2, 1, 0)
    return Lines(tuple([matrices.shape[dim] for dim in dims]), tuple([matrices.stride(dim) for dim in dims]))


def _mapped(x: Rows) -> Struct:
    """The struct `MappedTensor`, for a stack of matrices or for a workspace."""
    if isinstance(x, TensorSpec):
        return dict(data=x, sizes=(*x.shape[::-1], 1, 1), strides=(2 * x.shape[1], 0, 0), box=(64, BOX_ROWS, 1, 1))
    sizes, (_, line, expert) = lines_of(x)
    return dict(data=x, sizes=(*sizes, 1), strides=(2 * line, 2 * expert, 0), box=(64, 64, 1, 1))


def _rows(x: Rows) -> Struct:
    return {"data": x, "stride": x.stride()[0]}


def _is_by_token(x: Rows) -> bool:
    return type(x) is not TensorSpec


def _biases(x: Tensor | None) -> Struct:
    return {"data": x, "strides": (0, 0) if x is None else x.stride()}


def _gate(act: str, limit: float | None, interleaved: bool) -> dict[str, Constant]:
    """The constants of experts_gate.cuh."""
    clamped, shifted = limit is not None, act == "clamped_swiglu"
    activation = type_name("silu" if shifted else act)
    return dict(Activation=activation, CLAMPED=clamped, SHIFTED=shifted, SLOPE=SWIGLU_SLOPE, INTERLEAVED=interleaved)


class Launches:
    """Builds the launches of one call, which share its routing and its sort."""

    def __init__(self, problem: Experts, gpu: Gpu) -> None:
        experts, weights, pairs, count = problem.experts, problem.weights, problem.pairs, problem.expert_count
        self.problem, self.gpu, self.products = problem, gpu, 0
        is_few = experts.shape[0] <= FEW_TOKENS or EXPERTS_FOR_EACH_PAIR * pairs <= count
        self.is_sorted = problem.grad is not None or not is_few
        self.constants: dict[str, Constant] = dict(
            T=problem.x.dtype, TOP_K=experts.shape[1], Index=experts.dtype, Weight=weights.dtype
        )
        self.routing: Struct = dict(
            experts=experts, weights=weights, experts_strides=experts.stride(), weights_strides=weights.stride(),
            pairs=pairs, expert_count=count,
        )  # fmt: skip
        self.sorted: Struct = dict(
            order=TensorSpec((pairs,), torch.int32), starts=TensorSpec((count + 1,), torch.int32),
            tiles=TensorSpec((pairs // TILE_ROWS + count, 4), torch.int32),
            header=TensorSpec((HEADER_BYTES,), torch.uint8),
        )  # fmt: skip

    def _launch(self, kernel: str, blocks: int, threads: int, arguments: Struct, **constants: Constant) -> Launch:
        constants = self.constants | constants | {"THREADS": threads}
        return Launch(source(kernel), constants, blocks, threads, arguments, pdl=True)

    def _gemm(self, kernel: str, arguments: Struct, **constants: Constant) -> Launch:
        arguments["product"], self.products = self.products, self.products + 1
        shared_bytes = STAGES * (TILE_COLUMNS + TILE_ROWS) * 128 + 2048  # the stages, then the work and the barriers
        constants |= self.constants | dict(TILE_ROWS=TILE_ROWS, STAGES=STAGES, SHARED_BYTES=shared_bytes)
        return Launch(source(kernel), constants, self.gpu.multiprocessors, 384, arguments, shared_bytes, pdl=True)

    def sort(self, workspace: TensorSpec) -> list[Launch]:
        """`workspace` is the one that a later `project` reads."""
        if not self.is_sorted:
            return []
        problem, is_split = self.problem, self.problem.pairs > ONE_BLOCK_PAIRS
        block_pairs = ceil_div(problem.pairs, SORT_STEP * (MAX_SORT_BLOCKS if is_split else 1)) * SORT_STEP
        blocks = ceil_div(problem.pairs, block_pairs)
        arguments: Struct = dict(
            routing=self.routing, sorted=self.sorted,
            histograms=TensorSpec((blocks, problem.expert_count), torch.int32) if is_split else None,
            mapped=(_mapped(problem.gate_up), _mapped(problem.down), _mapped(workspace)), block_pairs=block_pairs,
        )  # fmt: skip
        limits = dict(MAX_EXPERTS=MAX_EXPERTS, TILE_ROWS=TILE_ROWS)
        passes = (True, False) if is_split else (False,)
        return [self._launch("experts_sort", blocks, SORT_THREADS, arguments, COUNTING=c, **limits) for c in passes]

    def project(self, rows: Rows, layer: Literal["gate_up", "down"], out: TensorSpec) -> Launch:
        """Takes `rows` through a layer, or in the backward back through its matrices."""
        problem, is_forward, is_down = self.problem, self.problem.grad is None, layer == "down"
        matrices, bias = (problem.down, problem.down_bias) if is_down else (problem.gate_up, problem.gate_up_bias)
        gated, transposed = is_forward and not is_down, is_transposed(matrices) == is_forward
        bias, width = bias if is_forward else None, problem.x.shape[1] if is_down == is_forward else out.shape[1]
        projection = dict(
            input=_rows(rows), bias=_biases(bias), out=out, preactivation=problem.preactivation if gated else None,
            width=width, depth=rows.shape[1], limit=problem.limit or 0.0,
        )  # fmt: skip
        constants = _gate(problem.act, problem.limit, problem.interleaved) if gated else _gate("silu", None, False)
        constants |= dict(GATED=gated, BY_TOKEN=_is_by_token(rows), BIASED=bias is not None, TRANSPOSED=transposed)
        if self.is_sorted:
            arguments: Struct = dict(projection=projection, sorted=self.sorted, map=int(is_down))
            return self._gemm("experts_project", arguments, BOX_ROWS=BOX_ROWS, **constants)
        tile, (_, line, expert) = VECTOR_TILES[transposed, gated], lines_of(matrices).strides
        arguments = dict(
            projection=projection, routing=self.routing, matrices=matrices, expert_stride=expert, line_stride=line,
            pairs=fast_divmod(problem.pairs),
        )  # fmt: skip
        constants |= dict(SPAN=tile.span, UNROLL=tile.unroll, BLOCKS_PER_SM=tile.blocks_per_sm)
        blocks = problem.pairs * ceil_div(matrices.shape[1], tile.span)
        return self._launch("experts_vectors", blocks, 32 * tile.warps, arguments, **constants)

    def sum_by_token(self, rows: TensorSpec, out: TensorSpec, weighted: bool) -> Launch:
        (tokens, width), threads = out.shape, 64
        tiles = ceil_div(width, VEC * threads)
        arguments = dict(routing=self.routing, rows=rows, out=out, width=width, column_tiles=fast_divmod(tiles))
        return self._launch("experts_sum", tokens * tiles, threads, arguments, WEIGHTED=weighted)

    def gate_backward(
        self, hidden: TensorSpec, d_pre: TensorSpec, d_weights: TensorSpec | None, grad: Tensor
    ) -> Launch:
        problem, warps = self.problem, 4
        arguments: Struct = dict(
            routing=self.routing, sorted=self.sorted, preactivation=problem.preactivation, hidden=hidden,
            d_preactivation=d_pre, d_weights=d_weights, grad=_rows(grad), down_bias=_biases(problem.down_bias),
            inner=hidden.shape[1], width=grad.shape[1], limit=problem.limit or 0.0,
        )  # fmt: skip
        constants = _gate(problem.act, problem.limit, problem.interleaved)
        constants["BIASED"] = problem.down_bias is not None
        return self._launch("experts_gate_backward", ceil_div(problem.pairs, warps), 32 * warps, arguments, **constants)

    def matrix_gradient(self, out: TensorSpec, left: Rows, right: Rows) -> Launch:
        """leftᵀ · right, for each expert."""
        left, right = (right, left) if out.order else (left, right)
        arguments: Struct = dict(
            left=_rows(left), right=_rows(right), out=out, expert_count=out.shape[0], height=left.shape[1],
            width=right.shape[1], sorted=self.sorted,
        )  # fmt: skip
        return self._gemm("experts_matrix_gradient", arguments, LEFT_BY_TOKEN=_is_by_token(left))

    def bias_gradient(self, out: TensorSpec, rows: Rows) -> Launch:
        count, width = out.shape
        tiles = ceil_div(width, 64)
        arguments: Struct = dict(
            routing=self.routing, sorted=self.sorted, rows=_rows(rows), out=out, width=width,
            column_tiles=fast_divmod(tiles),
        )  # fmt: skip
        return self._launch("experts_bias_gradient", count * tiles, 256, arguments, BY_TOKEN=_is_by_token(rows))
