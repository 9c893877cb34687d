"""Calls of any size and layout, for the property tests and the sweep to draw from."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from opreg import catalog
from opreg.samples import Arguments, Make
from opreg.samples.softmax import mask_of

View = Callable[[Tensor], Tensor]


def scattered(rng: Random) -> View:
    """Gives each tensor a random order in memory, gaps between its rows or elements, and a random start."""

    def view(x: Tensor) -> Tensor:
        order = list(range(x.ndim))
        if rng.random() < 0.3:
            rng.shuffle(order)
        strides, step = [0] * x.ndim, rng.choice((1, 1, 1, 2))
        for dim in reversed(order):
            strides[dim], step = step, step * x.shape[dim] + rng.choice((0, 0, 1, 8))
        offset = rng.choice((0, 0, 1, 4, 8))
        return x.new_zeros(offset + step + 1).as_strided(x.shape, strides, offset).copy_(x)

    return view


def call_of(name: str, make: Make, tokens: int, width: int, count: int, view: View) -> Arguments:
    """A call on `tokens` rows of `width`. `count` is the heads, or a batch. `view` lays out the large tensors."""
    op, normal = catalog.find(name), make.normal

    def rows(*shape: int, spread: float = 1.0) -> Tensor:
        return view(normal(*(shape or (tokens, width))) * spread)

    def wanted(**recipes: Callable[[], Any]) -> Arguments:
        return {key: recipe() for key, recipe in recipes.items() if key in op.parameters}

    if op.family == "rotary":
        angles = 6 * make.uniform(tokens, width // 2, dtype=torch.float32)
        heads = {"x": count, "q": count, "k": max(1, count // 4)}
        return {key: rows(1, tokens, n, width) for key, n in heads.items() if key in op.parameters} | {
            "cos": angles.cos(),
            "sin": angles.sin(),
        }
    if name == "attention":  # tokens x tokens scores, and `count` rows of two heads that share the bias
        q, k, v = (rows(1, count, 2, tokens, width, spread=spread) for spread in (0.25, 1, 1))
        mask, bias = mask_of(1, count, 1, 1, tokens)(make), normal(1, 1, 2, tokens, tokens) / 4
        return {"q": q, "k": k, "v": v, "mask": mask, "bias": bias}
    if name == "matmul":
        return {"a": rows(count, tokens, width), "b": rows(count, width, tokens)}
    if op.family == "loss":  # a sum, because the gradient of a long mean would be below float16's range
        shared = {"labels": make.integers(width, tokens), "reduction": "sum"}
        if name == "cross_entropy":
            return {"logits": rows(), **shared}
        return {"x": rows(tokens, 8 * count), "weight": normal(width, 8 * count) / (4 * (8 * count) ** 0.5), **shared}
    if name == "softmax":
        return {"x": rows(spread=0.25)}
    if name.endswith("_and_mul"):
        return {"x": rows(tokens, 2 * width)} if count % 2 else {"x": rows(), "up": rows()}
    return wanted(
        x=rows,
        residual=rows,
        weight=lambda: normal(width),
        bias=lambda: normal(width),
        act=lambda: "gelu",
        keep=lambda: mask_of(tokens, width)(make),
        p=lambda: 0.1,
    )
