"""Checks an attention call, and reduces its leading dimensions and heads to one batch of matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from opreg.contract import Blank, Expect, Form, arithmetic_dtype, like
from opreg.forms.rows import Outline, Rows, fold
from opreg.forms.softmax import as_list, check_mask_and_bias

FEWEST_SHARING = 4


@dataclass(eq=False, repr=False)
class Attention(Form):
    """A forward or, if it has `grad`, a backward, whose `outputs` are for q, k, v and two biases."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    biases: list[Tensor]
    scale: float
    causal: bool
    out: Tensor | Blank
    # [..., H, 2, Sq]. A query's probabilities are exp(score - first) / 2^second. One number for both would lose the
    # second beside a bias of -1e9.
    statistics: Tensor | Blank | None = None
    # What rounding took from a half-precision `out`. A score's gradient is its probability times (grad · v - delta),
    # where delta is grad · out. If the values have much in common, the rounding of `out` would outgrow that gradient.
    remainder: Tensor | Blank | None = None
    grad: Tensor | None = None

    def settings(self) -> list[Callable[[], Any]]:
        return [] if self.grad is None else [torch.are_deterministic_algorithms_enabled]

    @property
    def lengths(self) -> tuple[int, int]:
        return self.q.shape[-2], self.k.shape[-2]

    def is_shared(self, bias: Tensor | Blank) -> bool:
        """Whether enough matrices read the bias to repay rearranging it."""
        return prod(self.q.shape[:-1]) * self.lengths[1] >= FEWEST_SHARING * prod(bias.shape)

    def batches(self, tensors: Sequence[Any], summed_for: Any = None) -> tuple[Rows, int]:
        """A "row" is one matrix of each tensor, and its step is the stride from token to token.

        The matrices that share one of `summed_for`'s are consecutive. Also returns how many those are.
        """
        *leading, heads = self.q.shape[:-2]
        group = heads // max(self.k.shape[-3], 1) or 1
        shape = (*leading, heads // group, group)

        def outline(tensor: Tensor | Blank) -> Outline:
            missing = self.q.ndim - len(tensor.shape)
            *sizes, own, tokens, _ = (1,) * missing + tuple(tensor.shape)
            *strides, head, token, _ = (0,) * missing + tensor.stride()
            split = (heads // group, group) if own == heads else (own, 1)
            return Outline((*sizes, *split, tokens), (*strides, head * split[1], head, token))

        kept = shape if summed_for is None else outline(summed_for).shape
        order = sorted(range(len(shape)), key=lambda dim: kept[dim] != shape[dim])
        rows = fold((*shape, 2), (*order, len(shape)), [(None if t is None else outline(t), 0) for t in tensors])
        return rows._replace(tensors=tuple(tensors)), prod(size for size, own in zip(shape, kept) if own != size)


def last_step(tensor: Tensor | Blank | None) -> int:
    """The stride along the last dimension, or 0 if the tensor is shared along it."""
    return tensor.stride()[-1] if tensor is not None and tensor.shape and tensor.shape[-1] > 1 else 0


def attention(q: Any, k: Any, v: Any, mask: Any, bias: Any, scale: Any, causal: Any) -> Attention:
    expect = Expect("attention")
    expect.floating("q", q)
    expect.same_dtype("k", k, "q", q)
    expect.same_dtype("v", v, "q", q)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim < 3 or x.ndim != q.ndim:
            raise expect.value(name, "be [..., H, S, D], with as many dimensions as q", f"is {list(x.shape)}")
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise expect.value(
            "k", f"have a number of heads that divides q's {heads}", f"is {list(k.shape)}. Heads come before tokens"
        )
    expect.shape("k", k, (*q.shape[:-3], kv_heads, k.shape[-2], q.shape[-1]))
    expect.shape("v", v, (*k.shape[:-1], v.shape[-1]))
    check_mask_and_bias(expect, (*q.shape[:-1], k.shape[-2]), mask, bias)
    if scale is not None:
        expect.number("scale", scale)
    expect.flag("causal", causal)
    out = like(q, v.shape[-1])
    return Attention((out,), q, k, v, mask, as_list(bias), scale_of(q, scale), causal, out)


def scale_of(q: Tensor, scale: float | None) -> float:
    return (q.shape[-1] or 1) ** -0.5 if scale is None else scale


def attention_for_training(*args: Any) -> Attention:
    form = attention(*args)
    q = form.q
    form.statistics = Blank((*q.shape[:-2], 2, q.shape[-2]), arithmetic_dtype(q))
    form.remainder = like(q, form.v.shape[-1]) if q.element_size() == 2 else None
    form.outputs = form.out, form.statistics, form.remainder
    return form


def attention_backward(
    grad: Tensor, out: Tensor, statistics: Tensor, remainder: Tensor | None, biases_need: Sequence[bool], *args: Any
) -> Attention:
    form = attention(*args)
    d_biases = [Blank(tuple(b.shape), b.dtype) if needed else None for b, needed in zip(form.biases, biases_need)]
    form.outputs = (like(form.q), like(form.k), like(form.v), *d_biases, None, None)[:5]
    form.grad, form.out, form.statistics, form.remainder = grad, out, statistics, remainder
    return form
