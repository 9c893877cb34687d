"""A mixture of experts in torch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, upcast, without_autocast
from opreg.backends.torch.activation import ACTIVATIONS
from opreg.backends.torch.attention import product
from opreg.backends.torch.cpu import BLOCK
from opreg.backends.torch.experts_groups import Groups, group
from opreg.problems.experts import SWIGLU_SLOPE, Experts


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with one matrix or a batch of them."""
    if x.ndim == 2:
        return F.linear(x, matrix, bias)
    return x @ matrix.mT if bias is None else torch.baddbmm(bias[:, None], x, matrix.mT)


def _project(groups: Groups, rows: Sequence[Tensor], matrices: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    biases = [None] * len(rows) if bias is None else groups.own(bias)
    with without_autocast(matrices):
        # An expert's NaN would otherwise pass through the padding, into the gradients of an expert that has no pair.
        return [groups.without_padding(_linear(*each)) for each in zip(rows, groups.own(matrices), biases)]


def halves(problem: Experts, pre: Tensor) -> tuple[Tensor, Tensor]:
    inner = problem.down.shape[2]
    return (pre[..., 0::2], pre[..., 1::2]) if problem.interleaved else (pre[..., :inner], pre[..., inner:])


def _factors(problem: Experts, pre: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of the gate's result, in float32."""
    gate, up = halves(problem, upcast(pre))
    if (limit := problem.limit) is not None:
        gate = gate.masked_fill(gate > limit, limit)
        up = torch.where(up.abs() > limit, up.detach().sign() * limit, up)
    if problem.act != "clamped_swiglu":
        return ACTIVATIONS[problem.act].value(gate), up
    return gate * (SWIGLU_SLOPE * gate).sigmoid(), up + 1


def _gate(problem: Experts, pre: Tensor) -> Tensor:
    activated, up = _factors(problem, pre)
    return cast(activated * up, pre.dtype)


def _by_row(function: Callable[..., Tensor], *operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """`function` of each group's operands. Small groups share one call, and large ones each stay in the cache."""
    first = operands[0]
    if len(first) == 1 or sum(x.numel() for x in first) > BLOCK:
        return list(map(function, *operands))
    return function(*[torch.cat(list(parts)) for parts in operands]).split([x.shape[0] for x in first])


def _gate_backward(problem: Experts, pre: Tensor, grad: Tensor) -> Tensor:
    wide, grad = upcast(pre), upcast(grad)
    (gate, up), (activated, factor) = halves(problem, wide), _factors(problem, wide)
    act, argument = ("silu", SWIGLU_SLOPE * gate) if problem.act == "clamped_swiglu" else (problem.act, gate)
    d_gate, d_up = grad * factor * ACTIVATIONS[act].slope(argument), grad * activated
    if problem.limit is not None:
        d_gate, d_up = d_gate.masked_fill(gate > problem.limit, 0), d_up.masked_fill(up.abs() > problem.limit, 0)
    return cast(torch.stack((d_gate, d_up), -1 if problem.interleaved else -2).reshape(pre.shape), pre.dtype)


def _weights(problem: Experts, groups: Groups) -> Tensor:
    return upcast(problem.weights, problem.x).where(groups.routed, 0)[..., None]


def _preactivations(problem: Experts, groups: Groups) -> list[Tensor]:
    return _project(groups, groups.rows(problem.x[:, None]), problem.gate_up, problem.gate_up_bias)


def _result(problem: Experts, groups: Groups, preactivations: Sequence[Tensor]) -> Tensor:
    outputs = _project(groups, _by_row(partial(_gate, problem), preactivations), problem.down, problem.down_bias)
    return cast((groups.by_pair(outputs) * _weights(problem, groups)).sum(1), problem.x.dtype)


def forward(problem: Experts) -> Tensor:
    groups = group(problem)
    return _result(problem, groups, _preactivations(problem, groups))


def forward_with_extras(problem: Experts) -> tuple[Tensor, Tensor]:
    groups = group(problem)
    preactivations = _preactivations(problem, groups)
    saved = torch.cat(halves(problem, groups.by_pair(preactivations).detach().flatten(0, 1)), 1)
    return _result(problem, groups, preactivations), saved


def backward(problem: Experts, grad: Tensor) -> tuple[Tensor | None, ...]:
    """It works the pre-activation out again, since a second derivative cannot flow through the saved one."""
    groups, (x, weights, gate_up, down, gate_up_bias, down_bias) = group(problem), problem.outputs
    preactivations = _preactivations(problem, groups)
    hidden = _by_row(partial(_gate, problem), preactivations)
    d_outputs = groups.rows(cast(grad[:, None] * _weights(problem, groups), grad.dtype))
    d_hidden = _project(groups, d_outputs, problem.down.mT)
    d_pre = _by_row(partial(_gate_backward, problem), preactivations, d_hidden)

    def of_weights() -> Tensor:
        outputs = groups.by_pair(_project(groups, hidden, problem.down, problem.down_bias))
        return cast((outputs * upcast(grad)[:, None]).sum(-1).where(groups.routed, 0), weights.dtype)

    def of_matrices(grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        return groups.by_expert([product(d.mT, rows) for d, rows in zip(grads, inputs)])

    def of_bias(grads: Sequence[Tensor]) -> Tensor:
        return cast(groups.by_expert([upcast(d).sum(-2) for d in grads]), grad.dtype)

    return (
        x and cast(groups.by_pair(_project(groups, d_pre, problem.gate_up.mT)).sum(1), x.dtype),
        weights and of_weights(),
        gate_up and of_matrices(d_pre, groups.rows(problem.x[:, None])),
        down and of_matrices(d_outputs, hidden),
        gate_up_bias and of_bias(d_pre),
        down_bias and of_bias(d_outputs),
    )
