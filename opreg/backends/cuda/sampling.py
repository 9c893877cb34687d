"""Schedules kernels/sample.cu."""

from typing import NamedTuple

from opreg.backends.cuda.rows import Vector, optional, source
from opreg.kernels import WIDEST_ACCESS, Gpu, is_vectorized
from opreg.kernels.cuda import Constant, Launch, register
from opreg.ops.sampling import sample
from opreg.problems.sampling import Sampling

THREADS = 512
MIN_CLASSES_PER_BLOCK = 4096
BLOCK_SHARED_BYTES, SHARED_BYTES_PER_RANK = 41_024, 4128  # the kernel checks them


class Option(NamedTuple):
    """The `Option` struct of sample.cu."""

    rows: Vector
    value: float


def _cluster(rows: int, classes: int, gpu: Gpu) -> int:
    """Blocks for each row: as many as have an SM to themselves, and enough to read."""
    cluster = gpu.max_cluster
    while cluster > 1 and (rows * cluster > gpu.multiprocessors or classes < cluster * MIN_CLASSES_PER_BLOCK):
        cluster //= 2
    return cluster


def schedule(problem: Sampling, gpu: Gpu) -> list[Launch]:
    logits, (rows, classes) = problem.logits, problem.logits.shape
    cluster, vec = _cluster(rows, classes, gpu), WIDEST_ACCESS // logits.element_size()
    shared_bytes = BLOCK_SHARED_BYTES + cluster * SHARED_BYTES_PER_RANK
    row_stride, step = logits.stride()
    is_strided = bool(step != 1)
    is_ragged = not is_strided and not (classes % vec == 0 and is_vectorized(vec, (logits, (row_stride, 1))))
    constants: dict[str, Constant] = dict(T=logits.dtype, THREADS=THREADS, CLUSTER=cluster, SHARED_BYTES=shared_bytes)
    constants.update(STRIDED=is_strided, RAGGED=is_ragged, Uniform=optional(problem.uniform))
    arguments: dict[str, object] = dict(logits=logits, tokens=problem.outputs[0], width=classes, row_stride=row_stride)
    arguments.update(step=step, uniform=Vector.of(problem.uniform))
    for name, (by_row, number) in problem.options().items():
        constants[name.title().replace("_", "")] = optional(by_row)
        arguments[name] = Option(Vector.of(by_row), number)
    arguments["unit"] = problem.unit
    return [Launch(source("sample"), constants, rows * cluster, THREADS, arguments, shared_bytes, cluster, pdl=True)]


register([sample], schedule, declines=lambda problem, gpu: problem.too_large())
