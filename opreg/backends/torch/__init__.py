"""The fallbacks: plain differentiable torch code for any device and floating dtype."""

import torch
from torch import Tensor

from opreg.contract import Blank


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, less the microsecond that it takes to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def widen(x: Tensor, beside: Tensor | None = None) -> Tensor:
    """`x` in the dtype of the arithmetic on `beside`, or on `x` itself."""
    return cast(x, torch.float64 if (x if beside is None else beside).dtype == torch.float64 else torch.float32)


def sum_rows(x: Tensor, like: Tensor | Blank) -> Tensor:
    """The gradient of a weight or bias, from its terms."""
    return cast(x.sum_to_size(like.shape), like.dtype)
