"""Checks a call that draws tokens from logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.problem import Problem
from opreg.core.spec import TensorSpec

MAX_TEMPERATURE = 2.0**126  # float32 holds it and its reciprocal


@dataclass(frozen=True, eq=False, repr=False)
class Sampling(Problem):
    """Each option is one number for all rows, or a tensor with one for each."""

    logits: Tensor
    uniform: Tensor
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor

    @property
    def unit(self) -> float:
        """The integer mass of a row's likeliest token: as large as lets the row's total fit an int64."""
        return float(1 << 62) / self.logits.shape[1]

    def options(self) -> dict[str, tuple[Tensor | None, float]]:
        """Each option as the kernels take it: its tensor and 0, or None and its number. Only top_k's is an int."""
        options = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        split: dict[str, tuple[Tensor | None, float]] = {}
        for name, value in options.items():
            by_row, number = (value, 0) if isinstance(value, Tensor) else (None, value)
            split[name] = by_row, number if name == "top_k" else 1.0 * number
        return split

    def too_large(self) -> str | None:
        """Why the kernels, which count rows and classes in 32 bits, cannot take the call, or None."""
        rows, classes = self.logits.shape
        return "the kernel takes fewer than 2^30 rows and classes" if rows >= 1 << 30 or classes >= 1 << 30 else None


def sample(
    logits: Tensor, uniform: Tensor, temperature: float | Tensor, top_k: int | Tensor, top_p: float | Tensor,
    min_p: float | Tensor,
) -> Sampling:  # fmt: skip
    expect = Expect("sample")
    expect.logits(logits, "rows", "class", "For a model's output, pass logits[:, -1]")
    rows = logits.shape[0]
    expect.floating("uniform", uniform)
    expect.shape("uniform", uniform, (rows,))
    for name, value, highest in (("temperature", temperature, math.inf), ("top_p", top_p, 1), ("min_p", min_p, 1)):
        if isinstance(value, Tensor):
            expect.vector(name, value, rows)
            continue
        expect.number(name, value)
        if not (0 <= value <= highest and value < math.inf):
            raise expect.value(name, "be from 0 to 1" if highest == 1 else "be finite and at least 0", f"is {value}")
    if isinstance(top_k, Tensor):
        expect.indices("top_k", top_k)
        expect.shape("top_k", top_k, (rows,))
    else:
        expect.integer("top_k", top_k)
        if top_k < 0:
            raise expect.value("top_k", "not be negative", f"is {top_k}. Pass 0 to keep all tokens")
        top_k = top_k if top_k < logits.shape[1] else 0
    if not isinstance(temperature, Tensor):
        temperature = min(temperature, MAX_TEMPERATURE)
    return Sampling((TensorSpec((rows,), torch.int64),), logits, uniform, temperature, top_k, top_p, min_p)
