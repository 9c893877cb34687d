"""The fallbacks: plain differentiable torch code for any device and floating dtype."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that arithmetic is done in."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()
