"""Tensors that are yet to be allocated, and the layouts that ops state for their results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TensorSpec(NamedTuple):
    """A dense tensor that is yet to be allocated: an output, or a kernel's workspace."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None  # its dimensions from outermost to innermost; None is contiguous

    def stride(self) -> tuple[int, ...]:
        strides, step = [0] * len(self.shape), 1
        for dim in reversed(self.order or range(len(self.shape))):
            strides[dim] = step
            step *= self.shape[dim] or 1
        return tuple(strides)

    def allocate(self, device: torch.device | str) -> Tensor:
        order = self.order or tuple(range(len(self.shape)))
        return torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)

    def arrange(self, tensor: Tensor) -> Tensor:
        """`tensor` with this spec's strides, copied only if it has others."""
        if self.order is None:
            return tensor.contiguous()
        inverse = [self.order.index(dim) for dim in range(len(self.order))]
        return tensor.permute(self.order).contiguous().permute(inverse)


# A tensor, and the strides by which a kernel indexes it. The last is the stride along a row.
Strided = tuple[Tensor | TensorSpec, tuple[int, ...]]


def arithmetic_dtype(x: Tensor) -> torch.dtype:
    """The dtype to compute in: float64 for a float64 `x`, and otherwise float32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def like(x: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> TensorSpec:
    """A spec like `x`, with contiguous rows and its other dimensions in `x`'s memory order.

    `width` replaces the size of the last dimension, and `dtype` the dtype.
    """
    shape = tuple(x.shape) if width is None else (*x.shape[:-1], width)
    return TensorSpec(shape, dtype or x.dtype, None if x.ndim < 3 else _memory_order(x, x.ndim - 1))


def like_elementwise(x: Tensor) -> TensorSpec:
    """A spec like `x`, with all its dimensions in `x`'s memory order, as torch's elementwise ops give."""
    return TensorSpec(tuple(x.shape), x.dtype, _memory_order(x, x.ndim))


def gradient_specs(needs: Sequence[bool], *tensors: Any, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """A contiguous spec like each tensor that needs a gradient, and None for the others."""
    return tuple(TensorSpec(tuple(t.shape), dtype or t.dtype) if needed else None for needed, t in zip(needs, tensors))


def _memory_order(x: Tensor, count: int) -> tuple[int, ...] | None:
    """The dimensions of `x`, with the first `count` sorted by falling stride. None if that changes nothing."""
    if x.is_contiguous():
        return None
    # An insertion sort, because Dynamo cannot trace `sorted` over symbolic strides.
    shape, strides = x.shape, x.stride()
    places = [dim for dim in range(count) if shape[dim] != 1 and strides[dim] != 0]
    order = list(range(len(shape)))
    for i in range(1, len(places)):
        while i and strides[order[places[i - 1]]] < strides[order[places[i]]]:
            order[places[i - 1]], order[places[i]] = order[places[i]], order[places[i - 1]]
            i -= 1
    return tuple(order) if order != sorted(order) else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast lowers to on `x`'s device, or None if it is off there."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)
