"""What all Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def multiple(value: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """`value`, which the host knows to be a multiple of `FACTOR`, in a form that tells the compiler so."""
    return value // FACTOR * FACTOR


@triton.jit
def locate(base: tl.tensor, row: tl.tensor, column: tl.tensor, step: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Pointers to elements of rows. A RUN above 0 says that the step is 1 and rows start at multiples of it."""
    return base + multiple(row, RUN) + column if RUN > 0 else base + row + column * step
