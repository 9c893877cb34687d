"""A linear layer and the steps around it, in torch."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast
from opreg.backends.torch.activation import gated
from opreg.backends.torch.norm import rms_norm
from opreg.problems.linear import Biases, Weights, pairs


def fused_linear(
    x: Tensor, weight: Weights, bias: Biases, norm_weight: Tensor | None, eps: float, weight_offset: float,
    gate: str | None, residual: Tensor | None,
) -> Tensor:  # fmt: skip
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        if norm_weight is not None:
            x = cast(rms_norm(x, norm_weight, eps, weight_offset), x.dtype)
        results = [F.linear(x, *pair) for pair in pairs(weight, bias)]
        if gate is not None:
            y = gated(gate, results[0], results[1] if len(results) > 1 else None, None)
        else:
            y = torch.cat(results, -1) if len(results) > 1 else results[0]
        return y if residual is None else y + residual
