"""The fallbacks: plain differentiable torch code for any device and floating dtype."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from opreg import torch_private
from opreg.core.spec import TensorSpec, arithmetic_dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, but a microsecond quicker when `x` has that dtype already."""
    return x if x.dtype == dtype else x.to(dtype=dtype)


def upcast(x: Tensor, beside: Tensor | None = None) -> Tensor:
    """`x` in float32, or in float64 if `beside` is float64. By default `beside` is `x`."""
    return cast(x, arithmetic_dtype(x if beside is None else beside))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off on the device of `x`. The meta device has none, and `torch.autocast` refuses it."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def fits_cublas(x: Tensor) -> bool:
    """cuBLAS takes no stride of 2^31 or more, and torch does not copy to avoid one."""
    return max(x.stride()) < 1 << 31


def for_cublas(x: Tensor) -> Tensor:
    """`x`, copied unless it `fits_cublas`."""
    if x.is_contiguous() or not torch_private.is_eager():  # a tracer would turn the test into a limit on dynamic sizes
        return x
    return x if fits_cublas(x) else x.contiguous()


def sum_rows(x: Tensor, like: Tensor | TensorSpec) -> Tensor:
    """Sum `x` to the shape and dtype of `like`, as for the gradient of a weight or a bias."""
    return cast(x.sum_to_size(like.shape), like.dtype)
