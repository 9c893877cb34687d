"""Where aligned vectors lie in rows of any width, for the kernels that divide each row at its own addresses."""

from operator import sub
from typing import Any

from opreg.core.rows import Rows
from opreg.core.spec import TensorSpec


def lead(tensor: Any, vec: int) -> int:
    """The number of elements by which a tensor's start is past a multiple of `vec`."""
    return 0 if type(tensor) is TensorSpec else tensor.data_ptr() // tensor.element_size() % vec


def is_ragged(rows: Rows, operand: int, vec: int) -> bool:
    """Whether a row of that operand may start or end inside a vector of `vec` elements."""
    return any(number % vec for number in (lead(rows.tensors[operand], vec), rows.width, *rows.strides[operand][:-1]))


def in_step(rows: Rows, vec: int, operands: tuple[int, int] = (0, 1)) -> bool:
    """Whether the rows of an input, and those of any result, are dense and have their vectors at the same columns."""
    (source, mine), (result, theirs) = [(rows.tensors[i], rows.strides[i]) for i in operands]
    if result is None:
        return mine[-1] == 1
    gaps = lead(source, vec) - lead(result, vec), *map(sub, mine, theirs)
    return mine[-1] == theirs[-1] == 1 and not any(gap % vec for gap in gaps)
