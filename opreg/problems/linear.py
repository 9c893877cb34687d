"""Checks a linear layer, alone or with the steps around it that a decode step fuses into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.problem import Problem
from opreg.core.rows import Layout, Rows, fold
from opreg.core.spec import TensorSpec
from opreg.problems.matmul import precision_settings

GATES = ("silu", "gelu", "gelu_tanh")
MAX_WEIGHTS = 3
FEW_TOKENS = 16  # one tile of the tensor cores. Up to here a layer takes as long as reading its weight

Weights = Tensor | Sequence[Tensor]
Biases = Tensor | Sequence[Tensor | None] | None


class Part(NamedTuple):
    """Some consecutive rows of a weight, and their bias."""

    weight: Tensor
    bias: Tensor | None
    first_row: int
    rows: int


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Problem):
    """The parts' results lie side by side. With a gate there are two parts, which are the gate and up."""

    x: Tensor
    parts: tuple[Part, ...]
    gate: str | None = None
    residual: Tensor | None = None

    def settings(self) -> list[Callable[[], object]]:
        return precision_settings(self.x)

    def tokens(self) -> Rows:
        """The rows of x and of the residual. Of each one's strides, the last is along a row."""
        tensors = self.x, self.residual
        layouts = [(x if x is None else Layout((*x.shape[:-1], 2), x.stride()), 0) for x in tensors]
        return fold((*self.x.shape[:-1], 2), None, layouts)._replace(width=self.x.shape[-1], tensors=tensors)


def _part(expect: Expect, x: Tensor, weight: Any, bias: Any, index: str = "") -> Part:
    expect.same_dtype(f"weight{index}", weight, "x", x)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        is_transposed = weight.ndim == 2 and weight.shape[0] == x.shape[-1]
        came = f"is {list(weight.shape)}" + (". Pass its transpose" if is_transposed else "")
        raise expect.value(f"weight{index}", f"be [N, {x.shape[-1]}], as x is {list(x.shape)}", came)
    if bias is not None:
        expect.same_dtype(f"bias{index}", bias, "x", x)
        expect.shape(f"bias{index}", bias, (weight.shape[0],))
    return Part(weight, bias, 0, weight.shape[0])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Linear:
    expect = Expect("linear")
    expect.has_rows("x", x)
    part = _part(expect, x, weight, bias)
    return Linear((TensorSpec((*x.shape[:-1], part.rows), x.dtype),), x, (part,))


def pairs(weight: Any, bias: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Each of `fused_linear`'s weights, with its bias."""
    if not isinstance(weight, (list, tuple)):
        return [(weight, bias)]
    return list(zip(weight, [None] * len(weight) if bias is None else bias))


def _parts(expect: Expect, x: Tensor, weight: Weights, bias: Biases) -> tuple[Part, ...]:
    if not isinstance(weight, (list, tuple)):
        return (_part(expect, x, weight, bias),)
    if not 1 <= len(weight) <= MAX_WEIGHTS:
        raise expect.value("weight", f"be a tensor or a list of 1 to {MAX_WEIGHTS}", f"has {len(weight)}")
    if bias is not None and not (isinstance(bias, (list, tuple)) and len(bias) == len(weight)):
        raise expect.value("bias", f"be None or, like weight, a list of {len(weight)}", "is not")
    return tuple([_part(expect, x, *pair, index=f"[{i}]") for i, pair in enumerate(pairs(weight, bias))])


def _halves(expect: Expect, parts: tuple[Part, ...]) -> tuple[Part, ...]:
    if len(parts) == 1 and parts[0].rows % 2 == 0:
        weight, bias, _, rows = parts[0]
        return Part(weight, bias, 0, rows // 2), Part(weight, bias, rows // 2, rows // 2)
    if len(parts) != 2 or parts[0].rows != parts[1].rows:
        came = f"its rows are {[part.rows for part in parts]}"
        raise expect.value("weight", "have as many rows for the gate as for up, in one tensor or in two", came)
    return parts


def fused_linear(x: Tensor, weight: Weights, bias: Biases, gate: str | None, residual: Tensor | None) -> Linear:
    expect = Expect("fused_linear")
    expect.has_rows("x", x)
    parts = _parts(expect, x, weight, bias)
    if gate is not None:
        expect.choice("gate", gate, GATES)
        parts = _halves(expect, parts)
    result = TensorSpec((*x.shape[:-1], parts[0].rows if gate else sum([part.rows for part in parts])), x.dtype)
    if residual is not None:
        expect.same_dtype("residual", residual, "x", x)
        expect.shape("residual", residual, result.shape)
    return Linear((result,), x, parts, gate, residual)
