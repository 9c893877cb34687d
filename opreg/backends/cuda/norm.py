"""Schedules kernels/norm_forward.cu and norm_backward.cu."""

import torch

from opreg.backends.cuda.rows import Limits, RowTiling, Tensors, column_sums, operand_constants, vec_registers
from opreg.kernels import Gpu, Rows, ceil_div, is_vectorized
from opreg.kernels.cuda import Launch, OperandType, register
from opreg.ops.norm import FORWARD_OPS, norm_backward
from opreg.problems.norm import Norm, NormBackward

# Each limit comes with its target occupancy, in threads per SM, which caps the registers. A residual would spill under
# FORWARD if its vectors are narrow or float32, or if a thread holds MANY_ELEMENTS.
FORWARD = Limits(elements=16, max_elements=32, max_threads=1024, block_threads=256), 1024
HEAVY_FORWARD = Limits(elements=8, max_elements=16, max_threads=1024, block_threads=256), 896
MANY_ELEMENTS, MANY_ELEMENTS_THREADS_PER_SM = 32, 768
BACKWARD = Limits(elements=16, max_elements=16, max_threads=512, block_threads=512)
BACKWARD_THREADS_PER_SM = 512
# Up to this width a cluster of two small blocks beats one large block, because more blocks fit an SM and overlap.
BACKWARD_IN_PAIRS = 8192, BACKWARD._replace(max_threads=256)
# The registers that a thread of the backward can spare for its next row, by whether the norm is centered.
SPARE_REGISTERS = {False: 28, True: 16}
PREFETCH_VECS = 6  # half-precision vectors that a thread has registers for, beside those of x
PREFETCH_BYTES_PER_SM = 24 << 10  # how far ahead in x the forward prefetches rows. A third of this gains little


def _scalars(problem: Norm | NormBackward) -> dict[str, object]:
    inverse_width, eps, weight_offset = problem.floats()
    return {"inverse_width": inverse_width, "eps": 1.0 * eps, "weight_offset": 1.0 * weight_offset}


def forward(problem: Norm, gpu: Gpu) -> list[Launch]:
    rows, dtype, adds = problem.rows(), problem.x.dtype, problem.residual is not None
    limits, threads_per_sm = HEAVY_FORWARD if adds and rows.vec_width(dtype) < 8 else FORWARD
    tiling = RowTiling.of(rows, dtype, gpu, limits).trimmed(rows.width)
    if adds and tiling.vecs_per_thread * tiling.vec >= MANY_ELEMENTS:
        threads_per_sm = MANY_ELEMENTS_THREADS_PER_SM
    beside_x = sum(x.element_size() // 2 for x in (problem.weight, problem.bias, problem.residual) if x is not None)
    constants = operand_constants(("X", "Residual", "Weight", "Bias", "Y", "NewResidual"), rows, tiling.vec)
    constants |= {"CENTERED": problem.centered, "OFFSET": problem.weight_offset != 0}
    constants["PREFETCH"] = not tiling.streamed and tiling.vecs_per_thread * beside_x <= PREFETCH_VECS
    distance = ceil_div(gpu.multiprocessors * PREFETCH_BYTES_PER_SM, max(rows.width, 1) * dtype.itemsize)
    constants["PREFETCH_ROWS"] = not tiling.streamed and rows.count > distance
    clusters = ceil_div(rows.count, tiling.rows_per_block) if rows.width else 0
    arguments = {"tensors": Tensors.of(rows), "prefetch_distance": distance, **_scalars(problem)}
    return [tiling.launch("norm_forward", constants, tiling.blocks_per_sm(threads_per_sm), clusters, arguments)]


def _row_registers(rows: Rows, tiling: RowTiling) -> int:
    """The registers that a thread's loads of x and the gradients take."""
    vec, inputs = tiling.vec, [(x, strides) for x, strides in zip(rows.tensors[:3], rows.strides) if x is not None]
    each = [vec_registers(vec, x.dtype, is_vectorized(vec, (x, strides))) for x, strides in inputs]
    return tiling.vecs_per_thread * sum(each)


def backward(problem: NormBackward, gpu: Gpu) -> list[Launch]:
    rows, (d_weight, d_bias) = problem.rows(), problem.outputs[2:]
    widest, in_pairs = BACKWARD_IN_PAIRS
    limits = in_pairs if gpu.max_cluster > 1 and rows.width <= widest else BACKWARD
    tiling = RowTiling.of(rows, problem.grad.dtype, gpu, limits).trimmed(rows.width)
    blocks_per_sm = tiling.blocks_per_sm(BACKWARD_THREADS_PER_SM)
    splits = tiling.persistent_clusters(rows.count, gpu, blocks_per_sm) if rows.width else 0
    partials = problem.partial_sums(splits)
    constants = operand_constants(("X", "GradSum", "Grad", "Weight", "Dx", "DResidual"), rows, tiling.vec)
    constants |= {"CENTERED": problem.centered, "OFFSET": problem.weight_offset != 0}
    is_spare = _row_registers(rows, tiling) <= SPARE_REGISTERS[problem.centered]
    reduces_slowly = problem.centered or tiling.cluster > 1  # otherwise the prefetch alone is a little quicker
    constants["DOUBLE_BUFFERED"] = is_spare and reduces_slowly and not tiling.streamed
    constants["WeightSums"] = OperandType(d_weight and torch.float32)
    constants["BiasSums"] = OperandType(d_bias and torch.float32)
    arguments = {"partials": partials, "tensors": Tensors.of(rows), "splits": splits, **_scalars(problem)}
    launch = tiling.launch("norm_backward", constants, blocks_per_sm, splits, arguments)
    return [launch, column_sums(partials, d_weight, d_bias)] if partials else [launch]


register(FORWARD_OPS, forward)
register([norm_backward], backward)
