"""Schedules kernels/loss_forward.cu, loss_total.cu and loss_backward.cu."""

import torch

from opreg.backends.cuda.rows import MIN_THREADS_PER_ROW, RowTiling, Tensors, Vector, optional, source
from opreg.kernels import WIDEST_ACCESS, Gpu, Rows, TensorSpec, ceil_div, ceil_pow2
from opreg.kernels.cuda import Constant, Launch, OperandType, fast_divmod, register
from opreg.ops.loss import cross_entropy, cross_entropy_backward, register_chunks
from opreg.problems.loss import CrossEntropy, CrossEntropyBackward, Options
from opreg.problems.segments import in_step, is_ragged

BLOCK_THREADS, MAX_THREADS_PER_ROW = 128, 512
# The forward's vectors per thread, and its target occupancy in threads per SM. WIDE is for rows that take the most
# threads several iterations.
NARROW, WIDE = (4, 1536), (8, 1024)
SMALL_WIDE_THREADS = 256  # for wide rows that fill the GPU even so: more blocks overlap one another's reductions
BACKWARD_VECS, BACKWARD_THREADS = 4, 64
# The tilings that add up the rows' losses: in registers for up to FEW_ROWS, and streamed for more.
FEW_ROWS, FEW_ROWS_TILING, MANY_ROWS_TILING = 4096, RowTiling(4, 4, 256, 1, 1, False), RowTiling(4, 4, 1024, 1, 1, True)


def scaling_constants(options: Options) -> dict[str, Constant]:
    """The constants of scaling.cuh."""
    return {"CAPPED": options.cap() is not None, "SCALED": options.logit_scale != 1}


def _constants(problem: CrossEntropy, rows: Rows, vec: int) -> dict[str, Constant]:
    """The constants of loss.cuh. The backward aligns its vectors to the gradient, and the forward to the logits."""
    return {
        "RANK": len(rows.sizes),
        "VEC": vec,
        "Index": rows.index_dtype(),
        "Logits": OperandType(problem.logits.dtype, in_step(rows, vec)),
        "Labels": OperandType(problem.labels.dtype),
        "ClassWeight": optional(problem.options.class_weight),
        "SMOOTHED": problem.options.label_smoothing != 0,
        "RAGGED": is_ragged(rows, 1 if isinstance(problem, CrossEntropyBackward) else 0, vec),
        **scaling_constants(problem.options),
    }


def _options(options: Options) -> dict[str, object]:
    return dict(
        ignore_index=options.ignore_index, class_weight=Vector.of(options.class_weight), scaling=options.scaling(),
        smoothing=1.0 * options.label_smoothing, z_loss=1.0 * options.z_loss,
    )  # fmt: skip


def _tiling(rows: Rows, vec: int, gpu: Gpu) -> tuple[RowTiling, int]:
    """The forward's tiling and blocks per SM. A loss need not be batch invariant, so few rows get clusters."""
    needed = ceil_pow2(ceil_div(rows.width, vec * NARROW[0]))
    threads = min(max(needed, MIN_THREADS_PER_ROW), MAX_THREADS_PER_ROW)
    sms_per_row = ceil_pow2(ceil_div(gpu.multiprocessors, rows.count or 1))
    cluster = min(ceil_div(needed, threads), sms_per_row, gpu.max_cluster)
    vecs, threads_per_sm = WIDE if needed > threads * cluster else NARROW
    if (vecs, threads_per_sm) == WIDE and rows.count * SMALL_WIDE_THREADS >= gpu.multiprocessors * threads_per_sm:
        threads = SMALL_WIDE_THREADS
    tiling = RowTiling(vec, vecs, threads, cluster, max(1, BLOCK_THREADS // threads), streamed=True)
    return tiling, tiling.blocks_per_sm(threads_per_sm)


def forward(problem: CrossEntropy, gpu: Gpu) -> list[Launch]:
    rows, options, vec = problem.rows(), problem.options, WIDEST_ACCESS // problem.logits.element_size()
    reduced, (tiling, blocks_per_sm) = options.reduction != "none", _tiling(rows, vec, gpu)
    is_mean, padded = options.reduction == "mean", ceil_div(rows.count, 4) * 4
    constants = _constants(problem, rows, vec) | {"MEAN": is_mean, "TRAINING": problem.row_stats is not None}
    losses = TensorSpec(((1 + is_mean) * padded,), torch.float32) if reduced else problem.outputs[0]
    tensors = Tensors.of(rows)._replace(data=(problem.logits, None, problem.labels, None, problem.row_stats))
    arguments = {"losses": losses, "weights_offset": padded, "tensors": tensors, "options": _options(options)}
    clusters = ceil_div(rows.count, tiling.rows_per_block)
    by_row = tiling.launch("loss_forward", constants, blocks_per_sm, clusters, arguments)
    if not reduced:
        return [by_row]
    tiling = FEW_ROWS_TILING if rows.count <= FEW_ROWS else MANY_ROWS_TILING
    constants = {"RANK": 1, "VEC": tiling.vec, "Index": torch.int64, "MEAN": is_mean}
    arguments = dict(
        losses=losses, total=problem.outputs[0], count=problem.count, rows=rows.count, weights_offset=padded
    )
    return [by_row, tiling.launch("loss_total", constants, 1, 1, arguments)]


def backward(problem: CrossEntropyBackward, gpu: Gpu) -> list[Launch]:
    rows, vec = problem.rows(), WIDEST_ACCESS // problem.logits.element_size()
    needed = ceil_div(rows.width, vec * BACKWARD_VECS)
    threads_x = min(max(ceil_pow2(needed), MIN_THREADS_PER_ROW), BACKWARD_THREADS)
    column_tiles, threads_y = ceil_div(needed, threads_x), BACKWARD_THREADS // threads_x
    constants = _constants(problem, rows, vec)
    constants |= {"VECS_PER_THREAD": BACKWARD_VECS, "THREADS_X": threads_x, "THREADS": BACKWARD_THREADS}
    data = problem.logits, problem.outputs[0], problem.labels, problem.grad, problem.row_stats
    arguments: dict[str, object] = {"count": problem.count, "tensors": Tensors.of(rows)._replace(data=data)}
    arguments |= {"column_tiles": fast_divmod(column_tiles), "options": _options(problem.options)}
    blocks = column_tiles * ceil_div(rows.count, threads_y)
    return [Launch(source("loss_backward"), constants, blocks, (threads_x, threads_y), arguments, pdl=True)]


register([cross_entropy], forward)
register([cross_entropy_backward], backward)
register_chunks("cuda")
