"""Schedules kernels/pointwise.cu."""

import torch

from opreg.backends.cuda.rows import Tensors, column_sums, operand_constants, source, type_name
from opreg.kernels import Gpu, TensorSpec, access_width, ceil_div, ceil_pow2
from opreg.kernels.cuda import Launch, fast_divmod, register
from opreg.ops.activation import OPS
from opreg.problems.activation import Pointwise

THREADS = 128
BYTES_IN_FLIGHT = 32  # loaded by each thread of a large launch. A small launch uses as many threads as it can
TINY_LAUNCH = 1 << 15  # elements. Below this only latency counts, and narrower vectors finish sooner
LARGE_LAUNCH = 1 << 17  # vectors
# With column sums, a block is a warp wide and many rows deep, and the grid covers the GPU a few times over.
SUM_THREADS = 256
SUM_BLOCKS_PER_SM = 16
MIN_SUM_ITERATIONS = 2
MAX_SUM_VECS = 4

OPERANDS = ("In0", "In1", "In2", "In3", "In4", "Out0", "Out1", "Out2")


def schedule(problem: Pointwise, gpu: Gpu) -> list[Launch]:
    rows, x = problem.rows(), problem.inputs[0][0]
    assert x is not None
    # The outputs set the vector width: narrow stores each go to the L2, whereas narrow loads share lines of the L1.
    stored = [access_width((rows.tensors[i], rows.strides[i])) or 1 for i in (5, 6, 7) if rows.tensors[i] is not None]
    vec = min(rows.vec_width(x.dtype), *stored, 4 if rows.count * rows.width < TINY_LAUNCH else 16)
    streams = sum(tensor is not None and len(tensor.shape) == len(problem.shape) for tensor, _ in problem.inputs)
    total = rows.count * rows.width // vec
    wanted = ceil_div(BYTES_IN_FLIGHT, vec * x.dtype.itemsize * max(min(streams, 2), 1))
    vecs = min(wanted, ceil_pow2(total // LARGE_LAUNCH + 1))  # few enough to leave threads for the whole GPU
    vecs = min(vecs, MAX_SUM_VECS) if problem.sums else vecs

    threads = SUM_THREADS if problem.sums else THREADS
    threads_x = max(4, min(ceil_pow2(ceil_div(rows.width, vec * vecs)), 32 if problem.sums else threads))
    column_tiles, threads_y = ceil_div(rows.width, threads_x * vecs * vec), threads // threads_x
    splits, partials, sums = ceil_div(rows.count, threads_y), None, 0
    if problem.sums and rows.width:
        enough = ceil_div(gpu.multiprocessors * SUM_BLOCKS_PER_SM, column_tiles)
        iterations = max(ceil_div(splits, min(enough, 512)), MIN_SUM_ITERATIONS if total >= LARGE_LAUNCH else 1)
        splits, sums = ceil_div(splits, iterations), problem.sums.shape[0] // rows.width
        partials = TensorSpec((splits, sums * rows.width), torch.float32)

    constants = operand_constants(OPERANDS, rows, vec)
    constants |= {"T": x.dtype, "EXACT": problem.formula == "gated"}
    constants |= {"Formula": type_name(problem.formula), "Activation": type_name(problem.activation)}
    constants |= {"VECS_PER_THREAD": vecs, "THREADS_X": threads_x, "THREADS": threads, "SUMS": sums}
    arguments: dict[str, object] = {
        "partials": partials,
        "tensors": Tensors.of(rows),
        "column_tiles": fast_divmod(column_tiles),
    }
    arguments |= {"splits": splits, "scale": 1.0 * problem.scale}
    launch = Launch(source("pointwise"), constants, column_tiles * splits, (threads_x, threads_y), arguments, pdl=True)
    return [launch, column_sums(partials, problem.sums, None)] if partials else [launch]


register(OPS, schedule)
