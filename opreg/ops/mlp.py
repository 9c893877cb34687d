"""A gated activation and the linear layer after it, for `patch`.

That layer would keep the activation's result until the backward: a fifth of all that a Llama keeps. Here the
activation's own backward, which reads the same inputs anyway, writes it again.
"""

import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch.activation import gated
from opreg.core.catalog import BUILT_IN, Planner
from opreg.core.problem import Gradient, Gradients, Grads, On
from opreg.kernels.replay import uncovered
from opreg.ops.activation import gated_backward
from opreg.registry import define, get_op

ACTIVATIONS = {("silu_and_mul", None): "silu", ("gelu_and_mul", None): "gelu", ("gelu_and_mul", "tanh"): "gelu_tanh"}


def _gradient(
    on: On, grads: Grads, x: Tensor, up: Tensor | None, weight: Tensor, op: str, approximate: str | None
) -> Gradients:
    dx, d_up, _, y = on(gated_backward)(grads[0] @ weight, x, up, None, ACTIVATIONS[op, approximate], False, True)
    return dx, d_up, grads[0].reshape(-1, len(weight)).T @ y.reshape(-1, y.shape[-1])


@define("_gated_linear", gradient=Gradient(("x", "up", "weight"), _gradient), autocast=("x", "up", "weight"))
def gated_linear(x: Tensor, up: Tensor | None, weight: Tensor, op: str, approximate: str | None) -> Tensor:
    return F.linear(gated(ACTIVATIONS[op, approximate], x, up, None), weight)


def _forward(x: Tensor, up: Tensor | None, weight: Tensor, op: str, approximate: str | None) -> Tensor:
    options = {"approximate": approximate} if approximate else {}
    return F.linear(get_op(op)(x, up, **options), weight)


for _backend in ("cuda", "triton"):
    gated_linear.register(_backend, priority=BUILT_IN[_backend])(
        Planner(lambda call: _forward, uncovered, any_size=True)
    )
