"""Schedules kernels/matmul_dots.cu and matmul_tiles.cu, and says when cuBLAS is faster.

The thresholds come from timing every kernel and cuBLAS on a few hundred random shapes. benchmarks/matmul_rule.py
checks them on others.
"""

import torch

from opreg.backends.cuda.rows import Tensors, source
from opreg.kernels import Gpu, Problem, ceil_div
from opreg.kernels.cuda import Constant, Launch, OperandType, fast_divmod, register
from opreg.ops.matmul import matmul
from opreg.problems.matmul import Matmul, Matrices, allows_tf32

MEASURED_ARCH = 90

# One thread for each result is quickest up to this K, if the products are few or each matrix is smaller than a tile.
DOTS_K, DOTS_PRODUCTS, DOTS_MATRIX = 16, 1 << 17, 64
FLOAT32_PRODUCTS = 1 << 20  # up to which they beat cuBLAS in float32, where there are no tiles
# BLOCK_KS[side] are the choices of BLOCK_K for a tile with BLOCK_M = BLOCK_N = side.
BLOCK_KS = {32: (16, 32, 64, 128), 64: (16, 32, 64)}
MAX_PADDED_PERCENT = 170  # the work that large tiles may do, padding included, against that of small ones

# WINS[vector width] is the largest K and the most multiplications at which the tiles win, for the narrowest vector that
# the operands' alignment allows. The better the alignment, the better cuBLAS's own kernels.
WINS = {1: (1 << 11, 1 << 32), 2: (1 << 10, 1 << 31), 8: (128, 1 << 25)}
SMALL_SIDE = 40  # batches of matrices up to this size win however many there are
SKINNY_SIDE = 32  # and so do unaligned ones with a side this short, where memory is the limit
# cuBLAS splits a long K among blocks, which pays when there are few tiles: past this K, and this much more a tile.
LONG_K, LONG_K_PER_TILE = 512, 5


def _vec(width: int) -> int:
    """The vector width for an operand that allows `width`. Leaving out 4 saves variants."""
    return 8 if width >= 8 else 2 if width >= 2 else 1


def _tiles(matrices: Matrices, side: int) -> int:
    return matrices.batches.count * ceil_div(matrices.m, side) * ceil_div(matrices.n, side)


def _products(matrices: Matrices) -> int:
    return matrices.batches.count * matrices.m * matrices.n * max(matrices.k, 4)


def _is_tiny(matrices: Matrices) -> bool:
    return matrices.k <= DOTS_K and (_products(matrices) <= DOTS_PRODUCTS or matrices.m * matrices.n <= DOTS_MATRIX)


def why_unmeasured(problem: Problem, gpu: Gpu) -> str | None:
    if gpu.arch != MEASURED_ARCH:
        return "cuBLAS is preferred on a GPU where the kernels were never measured against it"
    return None


def why_cublas(problem: Matmul, gpu: Gpu) -> str | None:
    if reason := why_unmeasured(problem, gpu):
        return reason
    matrices = problem.matrices()
    if _is_tiny(matrices):
        return None
    if problem.a.dtype == torch.float32:
        few = matrices.k <= DOTS_K and _products(matrices) <= FLOAT32_PRODUCTS
        return None if few else "cuBLAS is faster for float32, unless the matrices are tiny"
    vec = min([_vec(matrices.reading(i)[1]) for i in range(3)])
    most_k, most_products = WINS[vec]
    tiles, small = _tiles(matrices, 32), max(matrices.m, matrices.k, matrices.n) <= SMALL_SIDE
    skinny = vec == 1 and min(matrices.m, matrices.k, matrices.n) <= SKINNY_SIDE
    if matrices.k > most_k or (tiles * 32 * 32 * max(matrices.k, 32) > most_products and not (small or skinny)):
        return f"cuBLAS is faster at this size, for operands aligned to {2 * vec} bytes"
    if matrices.k > LONG_K + LONG_K_PER_TILE * tiles:
        return "cuBLAS is faster for a long K with few results"
    return None


def schedule(problem: Matmul, gpu: Gpu) -> list[Launch]:
    matrices, dtype = problem.matrices(), problem.a.dtype
    batches, m, k, n, ((a_m, a_k), (b_n, b_k), (out_m, out_n)) = matrices
    constants: dict[str, Constant] = {"RANK": len(batches.sizes), "Index": matrices.index_dtype()}
    arguments: dict[str, object] = {"batches": Tensors.of(batches)}
    arguments |= {"a_m": a_m, "a_k": a_k, "b_n": b_n, "b_k": b_k, "out_m": out_m, "out_n": out_n}
    if dtype == torch.float32 or gpu.arch < 80 or _is_tiny(matrices):
        unroll, results = 4 if k <= 4 else 8 if k <= 8 else 16, batches.count * m * n
        constants |= {"Operand": OperandType(dtype), "TF32": allows_tf32(problem.a), "UNROLL": unroll}
        arguments |= {"k": k, "results": results, "m": fast_divmod(m), "n": fast_divmod(n)}
        return [Launch(source("matmul_dots"), constants, ceil_div(results, 128), 128, arguments, pdl=True)]

    large = gpu.multiprocessors <= _tiles(matrices, 64) <= _tiles(matrices, 32) * MAX_PADDED_PERCENT // 400
    side = 64 if large else 32
    depths = BLOCK_KS[side]
    block_k = 32 if large and 64 < k <= 96 else next((depth for depth in depths if depth >= k), depths[-1])
    (a_k_major, a_width), (b_k_major, b_width), (_, out_width) = (matrices.reading(i) for i in range(3))
    constants |= {"T": dtype, "BLOCK_M": side, "BLOCK_N": side, "BLOCK_K": block_k, "WARPS_M": 2, "WARPS_N": 2}
    constants |= {"A_VEC": _vec(a_width), "B_VEC": _vec(b_width), "OUT_VEC": _vec(out_width)}
    constants |= {"A_K_MAJOR": a_k_major, "B_K_MAJOR": b_k_major}
    arguments |= {"m": m, "n": n, "k": k}
    arguments |= {"tiles_m": fast_divmod(ceil_div(m, side)), "tiles_n": fast_divmod(ceil_div(n, side))}
    return [Launch(source("matmul_tiles"), constants, _tiles(matrices, side), 128, arguments, pdl=True)]


register([matmul], schedule, slower=why_cublas)
