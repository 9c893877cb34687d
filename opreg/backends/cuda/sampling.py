"""Schedules kernels/sample.cu."""

from typing import NamedTuple

from opreg.backends.cuda.rows import CLUSTER_SM_PERCENT, Vector, optional, source, type_name
from opreg.kernels import WIDEST_ACCESS, Gpu, is_vectorized
from opreg.kernels.cuda import Constant, Launch, register
from opreg.ops.sampling import sample
from opreg.problems.sampling import Sampling

THREADS = 512
MIN_CLASSES = 4000  # for each block of a cluster
BLOCK_SHARED_BYTES, SHARED_BYTES_PER_RANK = 51_232, 8224  # the kernel checks them


class Option(NamedTuple):
    """The `Option` struct of sample.cu."""

    rows: Vector
    value: float


def _shared_bytes(cluster: int) -> int:
    return BLOCK_SHARED_BYTES + cluster * SHARED_BYTES_PER_RANK


def _cluster(rows: int, classes: int, gpu: Gpu) -> int:
    """Blocks for each row: as many as have an SM to themselves, and enough to read."""
    for cluster in (8, 4, 2):
        available = gpu.multiprocessors * (CLUSTER_SM_PERCENT if cluster > 2 else 100) // 100
        fits = cluster <= gpu.max_cluster and _shared_bytes(cluster) <= gpu.shared_bytes
        if fits and rows * cluster <= available and classes >= cluster * MIN_CLASSES:
            return cluster
    return 1


def schedule(problem: Sampling, gpu: Gpu) -> list[Launch]:
    logits, (rows, classes) = problem.logits, problem.logits.shape
    cluster, vec = _cluster(rows, classes, gpu), WIDEST_ACCESS // logits.element_size()
    shared_bytes = _shared_bytes(cluster)
    row_stride, step = logits.stride()
    is_strided = bool(step != 1)
    is_ragged = not is_strided and not (classes % vec == 0 and is_vectorized(vec, (logits, (row_stride, 1))))
    constants: dict[str, Constant] = dict(T=logits.dtype, THREADS=THREADS, CLUSTER=cluster, SHARED_BYTES=shared_bytes)
    constants.update(STRIDED=is_strided, RAGGED=is_ragged, Uniform=optional(problem.uniform))
    arguments: dict[str, object] = dict(logits=logits, tokens=problem.outputs[0], width=classes, row_stride=row_stride)
    arguments.update(step=step, uniform=Vector.of(problem.uniform))
    for name, (by_row, number) in problem.options().items():
        constants[type_name(name)] = optional(by_row)
        arguments[name] = Option(Vector.of(by_row), number)
    arguments["unit"] = problem.unit
    return [Launch(source("sample"), constants, rows * cluster, THREADS, arguments, shared_bytes, cluster, pdl=True)]


register([sample], schedule, declines=lambda problem, gpu: problem.too_large())
