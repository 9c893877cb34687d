"""Chooses the Hopper kernel for a call of paged attention."""

from opreg.backends.cuda import decode, prefill, varlen
from opreg.kernels import Gpu
from opreg.kernels.cuda import Launch, register
from opreg.ops.paged import paged_attention
from opreg.problems.paged import KERNEL_DTYPES, Paged

# A short chunk of a long prompt needs its keys split among the SMs, which Triton's kernel does.
FEWEST_ROWS_PER_SM, MOST_UNSPLIT_KEYS = 64, 4096


def _slower(problem: Paged, gpu: Gpu) -> str | None:
    fills_gpu = problem.q.shape[0] * problem.q.shape[1] >= FEWEST_ROWS_PER_SM * gpu.multiprocessors
    if not (problem.decodes or fills_gpu or problem.capacity <= MOST_UNSPLIT_KEYS):
        return "there are too few queries to fill the GPU, and the kernel does not split their keys"
    return None


def schedule(problem: Paged, gpu: Gpu) -> list[Launch]:
    return (decode if problem.decodes else prefill).launches(problem, gpu)


why_not = varlen.why_not
register([paged_attention], schedule, dtypes=KERNEL_DTYPES, declines=why_not, slower=_slower, supports=varlen.supports)
