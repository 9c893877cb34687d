"""Batched matmul with any strides and alignment. Block sizes depend on the shape alone: nothing is autotuned."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from opreg.backends.triton.common import as_multiple, dot, matrix_pointers, round_to
from opreg.backends.triton.rows import Shape, offset_of
from opreg.kernels import Gpu, ceil_div
from opreg.kernels.triton import Launch, Value, register
from opreg.ops.matmul import matmul
from opreg.problems.matmul import Matmul, allows_tf32

AMD_WITH_TF32 = ("gfx942",)  # Triton refuses TF32 for any other AMD GPU


def input_precision(x: Tensor, gpu: Gpu) -> str:
    """How `tl.dot` should multiply `x`, to follow torch's TF32 setting."""
    return "tf32" if allows_tf32(x) and (not gpu.amd_arch or gpu.amd_arch in AMD_WITH_TF32) else "ieee"


@triton.jit
def matmul_tiles(
    a: tensor, b: tensor, out: tensor, batches: Shape, a_batch_strides: tl.tuple, b_batch_strides: tl.tuple,
    out_batch_strides: tl.tuple, a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple,
    m: tensor, n: tensor, k: tensor, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr,
    A_LAYOUT: constexpr, B_LAYOUT: constexpr, OUT_LAYOUT: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    """`b` is addressed as [n, k]. Each LAYOUT is whether the matrix is row-major, and its vector width."""
    program = tl.program_id(0)
    tiles_m, tiles_n = tl.cast(tl.cdiv(m, BLOCK_M), tl.int32), tl.cast(tl.cdiv(n, BLOCK_N), tl.int32)
    batch = (program // tiles_n // tiles_m).to(tl.int64)
    row = (program // tiles_n % tiles_m).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    col = (program % tiles_n).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    a_start = offset_of(batch, a_batch_strides, batches.sizes)
    b_start = offset_of(batch, b_batch_strides, batches.sizes)

    acc, k0 = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.cast(0, tl.int64)
    while k0 < k:
        inner = as_multiple(k0, BLOCK_K) + tl.arange(0, BLOCK_K)
        a_tile, a_mask = matrix_pointers(a, a_start, a_strides, row, inner[None, :], (m, k), A_LAYOUT[0], A_LAYOUT[1])
        b_tile, b_mask = matrix_pointers(b, b_start, b_strides, col, inner[:, None], (n, k), B_LAYOUT[0], B_LAYOUT[1])
        acc = dot(tl.load(a_tile, a_mask, 0), tl.load(b_tile, b_mask, 0), acc, PRECISION)
        k0 += BLOCK_K
    out_start = offset_of(batch, out_batch_strides, batches.sizes)
    pointers, in_bounds = matrix_pointers(out, out_start, out_strides, row, col, (m, n), OUT_LAYOUT[0], OUT_LAYOUT[1])
    tl.store(pointers, round_to(acc, out.dtype.element_ty), in_bounds)


def schedule(problem: Matmul, gpu: Gpu) -> list[Launch]:
    matrices = problem.matrices()
    batches, m, k, n, strides = matrices
    block_m, block_n = (16 if size <= 32 else 64 for size in (m, n))
    constants = dict(
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=16 if k <= 16 else 32,
        A_LAYOUT=matrices.reading(0), B_LAYOUT=matrices.reading(1), OUT_LAYOUT=matrices.reading(2),
        PRECISION=input_precision(problem.a, gpu),
    )  # fmt: skip
    arguments: dict[str, Value] = dict(batches=Shape(batches.count, 1, batches.sizes), m=m, n=n, k=k)
    arguments["a"], arguments["b"], arguments["out"] = batches.tensors
    arguments["a_batch_strides"], arguments["b_batch_strides"], arguments["out_batch_strides"] = batches.strides
    arguments["a_strides"], arguments["b_strides"], arguments["out_strides"] = strides
    blocks = batches.count * ceil_div(m, block_m) * ceil_div(n, block_n)
    return [Launch(matmul_tiles, constants, blocks, arguments, warps=1 if block_m == block_n == 16 else 4)]


register(
    [matmul], schedule, slower=lambda problem, gpu: "cuBLAS is as fast on average, and faster on most large shapes"
)
