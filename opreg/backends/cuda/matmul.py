"""Schedules kernels/matmul_dots.cu and matmul_tiles.cu."""

from typing import NamedTuple

import torch

from opreg.accelerator import Gpu
from opreg.backends.cuda.compiler import Slot
from opreg.backends.cuda.launcher import Launch, divider, register
from opreg.backends.cuda.rows import fields
from opreg.backends.matmul_rule import reading
from opreg.backends.schedule import ceil_div
from opreg.forms.matmul import Matmul, Matrices
from opreg.ops.matmul import matmul


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int


FORCE: Tile | str | None = None


def _tile(seen: Matrices, gpu: Gpu) -> Tile | None:
    if FORCE:
        return None if isinstance(FORCE, str) else FORCE
    return None if seen.k <= 16 and seen.m <= 8 else Tile(64, 64, 32, 2, 2)


def schedule(form: Matmul, gpu: Gpu) -> list[Launch]:
    seen, dtype = form.matrices(), form.a.dtype
    batches, m, k, n, steps = seen
    tile = _tile(seen, gpu) if dtype != torch.float32 and gpu.arch >= 80 else None
    if tile is None:
        constants = {"Operand": Slot(dtype), "RANK": len(batches.sizes), "TF32": form.allows_tf32()}
        constants |= {"Index": seen.index_dtype(), "IN_FLIGHT": 4 if k <= 4 else 8 if k <= 8 else 16}
        results = batches.count * m * n
        integers = (*fields(batches), *steps, k, results, divider(m), divider(n))
        return [Launch("matmul_dots", constants, ceil_div(results, 128), (128, 1), batches.tensors, integers)]

    (a_along_k, a_run), (b_along_k, b_run), (_, out_run) = (reading(seen, i) for i in range(3))
    constants = {
        "T": dtype,
        "Index": seen.index_dtype(),
        "RANK": len(batches.sizes),
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
    }
    constants |= {"WARPS_M": tile.warps_m, "WARPS_N": tile.warps_n, "A_ALONG_K": a_along_k, "B_ALONG_K": b_along_k}
    constants |= {"A_RUN": _CLASS[a_run], "B_RUN": _CLASS[b_run], "OUT_RUN": _CLASS[out_run]}
    tiles_m, tiles_n = ceil_div(m, tile.m), ceil_div(n, tile.n)
    integers = (*fields(batches), *steps, m, n, k, divider(tiles_m), divider(tiles_n))
    threads = 32 * tile.warps_m * tile.warps_n, 1
    return [Launch("matmul_tiles", constants, batches.count * tiles_m * tiles_n, threads, batches.tensors, integers)]


_CLASS = {0: 1, 1: 1, 2: 2, 4: 2, 8: 8}  # of runs: one fewer, for fewer variants

register([matmul], schedule)
