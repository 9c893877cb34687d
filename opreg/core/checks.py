"""Checks of an op's arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.core.spec import TensorSpec


class Expect(NamedTuple):
    """Argument checks whose errors name the op, the argument, what was expected and what came."""

    op: str

    def value(self, name: str, expected: str, actual: str) -> ValueError:
        """An error for the caller to raise: "OP: NAME must EXPECTED, but ACTUAL"."""
        return ValueError(f"{self.op}: {name} must {expected}, but {actual}")

    def kind(self, name: str, expected: str, actual: object) -> TypeError:
        """An error for the caller to raise: "OP: NAME must be EXPECTED, but got" and the type of `actual`."""
        came = f"a {actual.dtype} tensor" if isinstance(actual, Tensor) else type(actual).__name__
        return TypeError(f"{self.op}: {name} must be {expected}, but got {came}")

    def floating(self, name: str, tensor: object) -> None:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise self.kind(name, "a floating-point tensor", tensor)

    def indices(self, name: str, tensor: object) -> None:
        """Require an int32 or int64 tensor. To have its values checked, override `Problem.indices`."""
        if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
            raise self.kind(name, "an int32 or int64 tensor", tensor)

    def same_dtype(self, name: str, tensor: object, other_name: str, other: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype != other.dtype:
            raise self.kind(name, f"a {other.dtype} tensor like {other_name}", tensor)

    def shape(self, name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
        """Require one of `shapes`."""
        actual = tensor.shape
        for shape in shapes:
            if len(actual) == len(shape) and actual == shape:  # tuples compare their items before their lengths
                return
        allowed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise self.value(name, f"have shape {allowed}", f"has {list(tensor.shape)}")

    def vector(self, name: str, tensor: Tensor | None, length: int) -> None:
        """Require None or a floating-point tensor of shape [length], such as a weight or a bias."""
        if tensor is not None:
            self.floating(name, tensor)
            self.shape(name, tensor, (length,))

    def broadcasts(self, name: str, tensor: Tensor, target_name: str, shape: Sequence[int]) -> None:
        sizes = zip(tensor.shape, shape[len(shape) - tensor.ndim :])
        if tensor.ndim > len(shape) or not all(size == 1 or size == full for size, full in sizes):
            raise self.value(name, f"broadcast to {target_name}, {list(shape)}", f"is {list(tensor.shape)}")

    def has_rows(self, name: str, tensor: Tensor) -> None:
        """Require a floating-point tensor of at least one dimension."""
        self.floating(name, tensor)
        if tensor.ndim == 0:
            raise self.value(name, "have at least one dimension", "has none")

    def logits(self, logits: Tensor, rows: str, column: str, cure: str) -> None:
        """Require a floating-point matrix of at least one column. `rows` and `column` name them in the error."""
        self.floating("logits", logits)
        if logits.ndim != 2 or logits.shape[1] == 0:
            raise self.value("logits", f"be [{rows}, at least one {column}]", f"is {list(logits.shape)}. {cure}")

    def output(self, out: object, spec: TensorSpec) -> Tensor | TensorSpec:
        """The problem's output: `spec` if `out` is None, or else `out`, which must have its shape and dtype."""
        if out is None:
            return spec
        if not isinstance(out, Tensor) or out.dtype != spec.dtype:
            raise self.kind("out", f"a {spec.dtype} tensor", out)
        self.shape("out", out, spec.shape)
        return out

    def number(self, name: str, value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            raise self.kind(name, "a number", value)

    def flag(self, name: str, value: object) -> None:
        if not isinstance(value, bool):
            raise self.kind(name, "True or False", value)

    def integer(self, name: str, value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
            raise self.kind(name, "an int", value)

    def choice(self, name: str, value: object, choices: tuple[str, ...]) -> None:
        if not isinstance(value, str) or value not in choices:
            raise self.value(name, f"be one of {', '.join(map(repr, choices))}", f"is {value!r}")
