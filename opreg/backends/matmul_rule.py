"""When a matmul kernel beats cuBLAS, and how its operands can be read."""

from math import gcd

from opreg.backends.schedule import access_width
from opreg.forms.matmul import Matrices


def reading(seen: Matrices, i: int) -> tuple[bool, int]:
    """For a, b or the result: whether its second dimension is the contiguous one, and the run that can be read.

    The run is 0 if not even that dimension is contiguous.
    """
    steps, lengths = seen.steps[i], ((seen.m, seen.k), (seen.n, seen.k), (seen.m, seen.n))[i]
    second = i == 2 or lengths[0] == 1 or (steps[1] <= steps[0] and lengths[1] > 1)
    line_step, step = steps if second else steps[::-1]
    strides = (*seen.batches.strides[i][:-1], line_step if lengths[not second] > 1 else 0, step)
    width = access_width((seen.batches.tensors[i], strides))
    return second, gcd(lengths[second], width) if width else 0
