"""Checks a call of the losses, and gives their kernels its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.problem import Indices, Problem
from opreg.core.rows import Layout, Rows, fold
from opreg.core.spec import TensorSpec, arithmetic_dtype, gradient_specs, like

REDUCTIONS = ("mean", "sum", "none")
LARGEST_CAP = 2.0**60
PITCH_MULTIPLE = 8  # elements, so that cuBLAS's quick kernels can take the rows of logits
# The exponential of this is 0, in float64 too. Unlike -inf, it can be multiplied by that 0.
VANISHING = -1000.0


class Options(NamedTuple):
    """The last arguments of every op of this family."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    logit_scale: float = 1.0
    softcap: float | None = None
    class_weight: Tensor | None = None
    z_loss: float = 0.0

    def cap(self) -> float | None:
        """`softcap`, unless that is so large that it changes no logit. Its arithmetic would overflow float32."""
        return None if self.softcap is None or self.softcap > LARGEST_CAP else self.softcap

    def scaling(self) -> dict[str, float]:
        """The numbers that turn logits into scores, by their names in the kernels."""
        return {"scale": 1.0 * self.logit_scale, "softcap": 1.0 * (self.cap() or 1.0)}


@dataclass(frozen=True, eq=False, repr=False)
class Loss(Problem):
    labels: Tensor
    classes: int
    options: Options

    def indices(self) -> Indices:
        ignored = self.options.ignore_index
        return Indices(
            self.labels, self.classes - 1, f"for {self.classes} classes, or be ignore_index {ignored}", ignored
        )


@dataclass(frozen=True, eq=False, repr=False)
class CrossEntropy(Loss):
    """The forward. In training it also stores `row_stats` and `count`, for the backward."""

    logits: Tensor
    # [4, ...]. First the LSE in two parts, row_max and log_sum: their sum would lose log_sum beside a logit of -1e9.
    # Then `mass` and `label_slope`. The loss's derivative by the label's score is `label_slope`, and by any other score
    # it is `mass` times that class's probability, less its share of the smoothing.
    row_stats: Tensor | TensorSpec | None = None
    count: Tensor | TensorSpec | None = None  # the divisor of a mean: the total weight of the labels

    def for_training(self, needs: tuple[bool, ...]) -> "CrossEntropy":
        dtype = arithmetic_dtype(self.logits)
        row_stats = TensorSpec((4, *self.labels.shape), dtype)
        count = TensorSpec((), dtype) if self.options.reduction == "mean" else None
        return replace(self, outputs=(self.outputs[0], row_stats, count), row_stats=row_stats, count=count)

    def rows(self) -> Rows:
        """The logits and their gradient; then layouts for the labels, the incoming gradient and the row's number."""
        return self._rows(None, None)

    def _rows(self, d_logits: Tensor | TensorSpec | None, grad: Tensor | None) -> Rows:
        def per_row(tensor: Tensor | TensorSpec | None) -> Layout | None:
            return None if tensor is None else Layout((*tensor.shape, 1), (*tensor.stride(), 0))

        by_row = map(per_row, (self.labels, grad, TensorSpec(tuple(self.labels.shape), torch.int64)))
        tensors = (self.logits, d_logits, *by_row)
        return fold(self.logits.shape, like(self.logits).order, [(tensor, 0) for tensor in tensors])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossEntropyBackward(CrossEntropy):
    """The backward, whose one output is the logits' gradient. That may overwrite the logits."""

    grad: Tensor

    def may_overwrite(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def rows(self) -> Rows:
        return self._rows(self.outputs[0], self.grad)


@dataclass(frozen=True, eq=False, repr=False)
class LinearCrossEntropy(Loss):
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def for_training(self, needs: tuple[bool, ...]) -> "LinearCrossEntropy":
        """After the loss come the gradients of its sum, unless each row will bring an incoming gradient of its own."""
        summed = [needed and self.options.reduction != "none" for needed in needs]
        dx, d_weight, d_bias = gradient_specs(summed, self.x, self.weight, self.bias, dtype=arithmetic_dtype(self.x))
        workspace = d_weight and weight_workspace(self.x, self.weight, self.labels.numel())
        return replace(self, outputs=(self.outputs[0], dx, workspace, d_bias))


def check_loss(expect: Expect, name: str, x: Tensor, labels: Tensor, classes: int, options: Options) -> TensorSpec:
    """Check the labels of the rows of `x`, and the options. Returns the loss's spec."""
    expect.indices("labels", labels)
    if labels.ndim != x.ndim - 1 or labels.shape != x.shape[:-1]:
        raise expect.value(
            "labels",
            f"have the shape of {name} without its last dimension, {list(x.shape[:-1])}",
            f"has {list(labels.shape)}. Classes come last",
        )
    expect.integer("ignore_index", options.ignore_index)
    expect.choice("reduction", options.reduction, REDUCTIONS)
    expect.number("label_smoothing", options.label_smoothing)
    if not 0 <= options.label_smoothing <= 1:
        raise expect.value("label_smoothing", "lie between 0 and 1", f"is {options.label_smoothing}")
    expect.number("logit_scale", options.logit_scale)
    if options.softcap is not None:
        expect.number("softcap", options.softcap)
        if not options.softcap > 0:
            raise expect.value("softcap", "be positive or None", f"is {options.softcap}")
    expect.vector("class_weight", options.class_weight, classes)
    expect.number("z_loss", options.z_loss)
    if not options.z_loss >= 0:
        raise expect.value("z_loss", "be 0 or more", f"is {options.z_loss}")
    return TensorSpec(tuple(labels.shape) if options.reduction == "none" else (), arithmetic_dtype(x))


def cross_entropy(logits: Tensor, labels: Tensor, *rest: Any) -> CrossEntropy:
    expect, options = Expect("cross_entropy"), Options(*rest)
    expect.has_rows("logits", logits)
    if logits.shape[-1] == 0:
        raise expect.value("logits", "have at least one class", f"is {list(logits.shape)}")
    loss = check_loss(expect, "logits", logits, labels, logits.shape[-1], options)
    return CrossEntropy((loss,), labels, logits.shape[-1], options, logits)


def check_head(expect: Expect, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Check the linear layer that gives the logits."""
    expect.has_rows("x", x)
    expect.same_dtype("weight", weight, "x", x)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
        raise expect.value("weight", f"be [V, {x.shape[-1]}], with at least one class", f"is {list(weight.shape)}")
    expect.vector("bias", bias, weight.shape[0])


def cross_entropy_backward(
    grad: Tensor, row_stats: Tensor, count: Tensor | None, out: Tensor | None, *args: Any
) -> CrossEntropyBackward:
    forward = cross_entropy(*args)
    outputs, logits = (like(forward.logits) if out is None else out,), forward.logits
    return CrossEntropyBackward(
        outputs, forward.labels, forward.classes, forward.options, logits, row_stats, count, grad=grad
    )


def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, *rest: Any
) -> LinearCrossEntropy:
    expect, options = Expect("linear_cross_entropy"), Options(*rest)
    check_head(expect, x, weight, bias)
    outputs = (check_loss(expect, "x", x, labels, weight.shape[0], options),)
    return LinearCrossEntropy(outputs, labels, weight.shape[0], options, x, weight, bias)


def logits_pitch(classes: int) -> int:
    return (classes + PITCH_MULTIPLE - 1) // PITCH_MULTIPLE * PITCH_MULTIPLE


def weight_workspace(x: Tensor, weight: Tensor, tokens: int) -> TensorSpec:
    """Room for the weight's gradient in float32, or else for all the logits' gradient if that is smaller."""
    dtype = arithmetic_dtype(x)
    for_logits = tokens * (logits_pitch(weight.shape[0]) // (dtype.itemsize // x.element_size()))
    # Neither adds a guard on a symbolic number of tokens. Dynamo fails on `sym_min` of plain ints.
    smaller: Any = min if torch.compiler.is_dynamo_compiling() else torch.sym_min
    return TensorSpec((smaller(weight.numel(), for_logits),), dtype)


def linear_cross_entropy_backward(
    grad: Tensor, sums: object, needs: Sequence[bool], x: Tensor, weight: Tensor, *rest: Any
) -> Loss:
    problem = linear_cross_entropy(x, weight, *rest)
    return replace(problem, outputs=gradient_specs(needs, x, weight, rest[1]))
