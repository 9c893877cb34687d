"""Schedules kernels/softmax_forward.cu and softmax_backward.cu, and their staged forms for wide rows."""

from collections.abc import Sequence

import torch

from opreg.backends.cuda.rows import Limits, RowTiling, Tensors, column_sums, operand_constants, optional
from opreg.kernels import WIDEST_ACCESS, Gpu, Rows, TensorSpec, ceil_div, ceil_pow2
from opreg.kernels.cuda import Constant, Launch, OperandType, fast_divmod, register
from opreg.ops.softmax import softmax, softmax_backward
from opreg.problems.segments import in_step
from opreg.problems.softmax import Softmax, SoftmaxBackward

# Widths vary from call to call here, so there are few thread counts. The first of these that holds a row is used: small
# blocks overlap one another's loads and arithmetic, which one large block cannot.
LIMITS = (
    Limits(elements=16, max_elements=32, max_threads=256, block_threads=256, steps=2),
    Limits(elements=16, max_elements=32, max_threads=512, block_threads=256, steps=2),
    Limits(elements=16, max_elements=32, max_threads=1024, block_threads=256, steps=4),
)
ONE_BLOCK_THREADS = 1024  # with 16-byte vectors, one block of up to this many threads beats any cluster
SPILLING_WORDS = 32  # outside a cluster, the backward spills if a thread holds this many registers of each operand
THREADS_PER_SM = 1024  # the target occupancy, which caps the registers
CLUSTER_BACKWARD_THREADS_PER_SM = 768
SUM_BLOCKS_PER_SM = 8

# Wider rows than these are staged in shared memory. In registers a ragged row has narrow loads, so it moves sooner.
REGISTER_WIDTH, RAGGED_REGISTER_WIDTH = 16384, 8192
USUAL_SLICE_BYTES = 24 << 10  # past this, of all inputs together, a staged row takes a larger cluster if it can
SLICE_THREADS = {14 << 10: 128, 96 << 10: 256, 128 << 10: 512}  # by the most bytes in a slice
STAGED_THREADS_PER_SM = 1536
STATIC_SHARED_BYTES = 5 << 10  # at most, for a staged kernel's reduction
LINE_BYTES = 128


def _tiling(rows: Rows, dtype: torch.dtype, gpu: Gpu, max_elements: int = 32) -> RowTiling:
    one_block = rows.width <= ONE_BLOCK_THREADS * max_elements and rows.vec_width(dtype) * dtype.itemsize == 16
    for limits in LIMITS[-1:] if one_block else LIMITS:
        if not (tiling := RowTiling.of(rows, dtype, gpu, limits._replace(max_elements=max_elements))).streamed:
            break
    if tiling.vec == 1:  # bound by instructions, so idle elements cost time. Steps of four keep the variants few
        needed = ceil_div(tiling.trimmed(rows.width).vecs_per_thread, 4) * 4
        tiling = tiling._replace(vecs_per_thread=min(tiling.vecs_per_thread, needed))
    return tiling


def _splits(tiling: RowTiling, rows: int, gpu: Gpu, blocks_per_sm: int) -> int:
    """The blocks or clusters that share the rows. Clusters are slow to start, so they are persistent."""
    if tiling.cluster > 1:
        return tiling.persistent_clusters(rows, gpu, blocks_per_sm)
    return ceil_div(rows, tiling.rows_per_block)


def _staged(kernel: str, inputs: Sequence[str], result: int, rows: Rows, scale: float, gpu: Gpu) -> Launch | None:
    """The launch of a kernel that is built on staged_rows.cuh, or None if such rows are better held in registers.

    `inputs` names the first of the rows' tensors, and `result` is the position of the one that is written.
    """
    dtype = rows.tensors[result].dtype
    vec, line = WIDEST_ACCESS // dtype.itemsize, LINE_BYTES // dtype.itemsize
    is_ragged, column_bytes = rows.width % vec != 0, len(inputs) * dtype.itemsize
    if gpu.max_cluster == 1 or rows.width <= (RAGGED_REGISTER_WIDTH if is_ragged else REGISTER_WIDTH):
        return None
    cluster = min(ceil_pow2(ceil_div(rows.width * column_bytes, USUAL_SLICE_BYTES)), gpu.max_cluster)
    slice_width = ceil_div(rows.width, cluster * line) * line
    threads = next((count for most, count in SLICE_THREADS.items() if slice_width * column_bytes <= most), None)
    if threads is None:
        return None
    tiling = RowTiling(vec, ceil_div(slice_width, threads * vec), threads, cluster, rows_per_block=1, streamed=False)
    shared_bytes = (line + tiling.vecs_per_thread * threads * vec) * column_bytes
    fitting = gpu.shared_bytes // (shared_bytes + STATIC_SHARED_BYTES)
    if not fitting:
        return None
    constants: dict[str, Constant] = {"RANK": len(rows.sizes), "VEC": vec, "Index": rows.index_dtype(), "T": dtype}
    constants |= {"LINE_BYTES": LINE_BYTES, "RAGGED": is_ragged, "SCALED": scale != 1}
    constants |= {name: OperandType(dtype, in_step(rows, vec, (i, result))) for i, name in enumerate(inputs)}
    arguments = {"tensors": Tensors.of(rows), "slice_width": slice_width, "scale": 1.0 * scale}
    blocks_per_sm = min(tiling.blocks_per_sm(STAGED_THREADS_PER_SM), fitting)
    return tiling.launch(kernel, constants, blocks_per_sm, rows.count, arguments)._replace(shared_bytes=shared_bytes)


def forward(problem: Softmax, gpu: Gpu) -> list[Launch]:
    rows = problem.rows()
    is_plain = problem.mask is None and not problem.biases and not problem.causal
    if is_plain and (staged := _staged("softmax_staged_forward", ["X"], 4, rows, problem.scale, gpu)):
        return [staged]
    tiling = _tiling(rows, problem.x.dtype, gpu)
    blocks_per_sm = tiling.blocks_per_sm(THREADS_PER_SM)
    splits = _splits(tiling, rows.count, gpu, blocks_per_sm)
    constants = operand_constants(("X", "Mask", "Bias0", "Bias1", "Y"), rows, tiling.vec) | {"CAUSAL": problem.causal}
    first_limit, scale = rows.width - problem.queries + 1, 1.0 * problem.scale
    arguments = {"tensors": Tensors.of(rows), "first_limit": first_limit, "splits": splits, "scale": scale}
    return [tiling.launch("softmax_forward", constants, blocks_per_sm, splits if rows.width else 0, arguments)]


def backward(problem: SoftmaxBackward, gpu: Gpu) -> list[Launch]:
    rows, d_bias, groups = problem.rows(), problem.outputs[1], problem.groups
    if not d_bias and (staged := _staged("softmax_staged_backward", ["Y", "Grad"], 2, rows, problem.scale, gpu)):
        return [staged]
    tiling = _tiling(rows, problem.y.dtype, gpu)
    words = tiling.vecs_per_thread * ceil_div(tiling.vec * problem.y.element_size(), 4)
    if tiling.cluster == 1 and words >= SPILLING_WORDS:
        lighter = _tiling(rows, problem.y.dtype, gpu, max_elements=16)
        tiling = tiling if lighter.streamed else lighter
    group_rows, sums = rows.count // max(groups, 1), None
    if groups:
        # A block holds no more rows than a group has, in whole warps. The sums take as many registers as the row.
        fewest = ceil_div(32, tiling.threads_per_row)
        tiling = tiling._replace(rows_per_block=max(fewest, min(tiling.rows_per_block, ceil_pow2(group_rows))))
        blocks_per_sm = tiling.blocks_per_sm(THREADS_PER_SM // (2 if tiling.vecs_per_thread * tiling.vec > 16 else 1))
        enough = ceil_div(gpu.multiprocessors * SUM_BLOCKS_PER_SM, groups * tiling.cluster)
        splits = min(ceil_div(group_rows, tiling.rows_per_block), enough)
        is_final = splits == 1 and not tiling.streamed
        sums = d_bias if is_final else TensorSpec((splits, groups * rows.width), torch.float32)
    else:
        blocks_per_sm = tiling.blocks_per_sm(CLUSTER_BACKWARD_THREADS_PER_SM if tiling.cluster > 1 else THREADS_PER_SM)
        splits = _splits(tiling, rows.count, gpu, blocks_per_sm)

    constants = operand_constants(("Y", "Grad", "Dx", "DScores"), rows, tiling.vec) | {"Sums": optional(sums)}
    arguments: dict[str, object] = {"sums": sums, "tensors": Tensors.of(rows), "groups": fast_divmod(groups)}
    arguments |= {"group_rows": group_rows, "splits": splits, "scale": 1.0 * problem.scale}
    clusters = splits * max(groups, 1) if rows.width else 0
    launch = tiling.launch("softmax_backward", constants, blocks_per_sm, clusters, arguments)
    return [launch] if sums is None or sums is d_bias else [launch, column_sums(sums, d_bias, None)]


register([softmax], forward)
register([softmax_backward], backward)
