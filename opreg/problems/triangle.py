"""Checks a triangle multiplicative update. A *plane* is one channel of one pair matrix, padded with zeros."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.problem import Problem
from opreg.core.spec import TensorSpec, gradient_specs
from opreg.problems.matmul import precision_settings

DIRECTIONS = ("outgoing", "incoming")
LAYERS = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
PARAMETERS = tuple(f"{layer}_{part}" for layer in LAYERS for part in ("weight", "bias"))
PLANE_MULTIPLE = 16  # of a plane's side, so that cuBLAS takes its aligned kernels for any N


class Layer(NamedTuple):
    """A layer norm or a linear layer."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, eq=False, repr=False)
class Triangle(Problem):
    """The forward. In training it also stores `operands` and `sums`."""

    x: Tensor
    is_outgoing: bool
    mask: Tensor | None
    norm_in: Layer
    p_in: Layer
    g_in: Layer
    norm_out: Layer
    p_out: Layer
    g_out: Layer
    eps: float
    operands: Tensor | TensorSpec | None = None  # the planes of a, then those of b
    sums: Tensor | TensorSpec | None = None  # the planes of the sum over k
    grad: Tensor | None = None  # set in the backward, whose `outputs` are the gradients of x and of PARAMETERS

    @property
    def hidden(self) -> int:
        return self.p_out.weight.shape[1]

    @property
    def padded(self) -> int:
        return (self.x.shape[-2] + PLANE_MULTIPLE - 1) // PLANE_MULTIPLE * PLANE_MULTIPLE

    @property
    def positions(self) -> int:
        """The elements in one channel's planes, through the whole batch. It is a multiple of 256."""
        return prod(self.x.shape[:-3]) * self.padded * self.padded

    @property
    def sum_dtype(self) -> torch.dtype:
        """The dtype of a sum over k, which would overflow in float16."""
        return torch.float32 if self.x.dtype == torch.float16 else self.x.dtype

    def planes(self, channels: int, dtype: torch.dtype | None = None) -> TensorSpec:
        return TensorSpec((channels, prod(self.x.shape[:-3]), self.padded, self.padded), dtype or self.x.dtype)

    def for_training(self, needs: tuple[bool, ...]) -> "Triangle":
        operands, sums = self.planes(2 * self.hidden), self.planes(self.hidden, self.sum_dtype)
        return replace(self, outputs=(self.outputs[0], operands, sums), operands=operands, sums=sums)

    def settings(self) -> list[Callable[[], object]]:
        return precision_settings(self.x)


def _check_layers(expect: Expect, x: Tensor, layers: Sequence[Layer]) -> None:
    width, p_in = x.shape[-1], layers[1].weight
    expect.floating("p_in_weight", p_in)
    if p_in.ndim != 2 or p_in.shape[1] != width or p_in.shape[0] % 2 or p_in.shape[0] == 0:
        expected = f"be [2D, {width}] with D at least 1, as x is {list(x.shape)}"
        raise expect.value("p_in_weight", expected, f"is {list(p_in.shape)}")
    hidden = p_in.shape[0] // 2
    shapes = (width,), (2 * hidden, width), (2 * hidden, width), (hidden,), (width, hidden), (width, width)
    for name, layer, shape in zip(LAYERS, layers, shapes):
        if len(shape) == 2:
            expect.same_dtype(f"{name}_weight", layer.weight, "x", x)
        else:
            expect.floating(f"{name}_weight", layer.weight)
            expect.floating(f"{name}_bias", layer.bias)
        expect.shape(f"{name}_weight", layer.weight, shape)
        expect.vector(f"{name}_bias", layer.bias, shape[0])


def triangle_multiplicative_update(x: Tensor, direction: str, mask: Tensor | None, *rest: Any) -> Triangle:
    """`rest` is PARAMETERS, and then eps."""
    expect, eps = Expect("triangle_multiplicative_update"), rest[-1]
    expect.floating("x", x)
    if x.ndim < 3 or x.shape[-3] != x.shape[-2] or x.shape[-1] == 0:
        raise expect.value("x", "be [..., N, N, C] with C at least 1", f"is {list(x.shape)}")
    expect.choice("direction", direction, DIRECTIONS)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.is_complex():
            raise expect.kind("mask", "a tensor of booleans, or of zeros and ones", mask)
        if mask.ndim < 2 or mask.shape[-2:] != x.shape[-3:-1]:
            came = f"is {list(mask.shape)}. For a mask of tokens, pass mask[..., :, None] * mask[..., None, :]"
            raise expect.value("mask", f"be [..., N, N], as x is {list(x.shape)}", came)
        expect.broadcasts("mask", mask, "x's pairs", x.shape[:-1])
    layers = [Layer(rest[i], rest[i + 1]) for i in range(0, len(PARAMETERS), 2)]
    _check_layers(expect, x, layers)
    expect.number("eps", eps)
    norm_in, p_in, g_in, norm_out, p_out, g_out = layers
    out = TensorSpec(tuple(x.shape), x.dtype)
    return Triangle((out,), x, direction == "outgoing", mask, norm_in, p_in, g_in, norm_out, p_out, g_out, 1.0 * eps)


def triangle_backward(
    grad: Tensor, operands: Tensor, sums: Tensor, needs: Sequence[bool], x: Tensor, direction: str,
    mask: Tensor | None, parameters: Sequence[Tensor | None], eps: float,
) -> Triangle:  # fmt: skip
    forward = triangle_multiplicative_update(x, direction, mask, *parameters, eps)
    return replace(forward, outputs=gradient_specs(needs, x, *parameters), operands=operands, sums=sums, grad=grad)
