"""The triangle multiplicative update in torch.

The projections are taken as weight · nᵀ, which puts the channels first, where the batched product needs them. The usual
formula makes a transposed copy of a and of b instead.
"""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import cast, upcast, without_autocast
from opreg.backends.torch.norm import layer_norm, norm_backward
from opreg.problems import norm as norm_problems
from opreg.problems.triangle import Layer, Triangle


def _norm(rows: Tensor, layer: Layer, eps: float) -> Tensor:
    return layer_norm(rows, *layer, eps)


def _bias(layer: Layer, like: Tensor) -> Tensor | None:
    return None if layer.bias is None else cast(layer.bias, like.dtype)


def _channels_first(rows: Tensor, layer: Layer) -> Tensor:
    bias = _bias(layer, rows)
    return layer.weight @ rows.T if bias is None else torch.addmm(bias[:, None], layer.weight, rows.T)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _as_planes(problem: Triangle, channels: Tensor) -> Tensor:
    shape = problem.x.shape
    return channels.reshape(channels.shape[0], prod(shape[:-3]), shape[-2], shape[-2])


def _as_channels(planes: Tensor) -> Tensor:
    return planes.reshape(planes.shape[0], prod(planes.shape[1:]))


def _times(spent: Tensor, other: Tensor) -> Tensor:
    """The product, over `spent` if autograd does not need that. On a CPU, fresh memory costs more than the product."""
    is_free = torch_private.is_eager() and not (spent.requires_grad or other.requires_grad)
    return spent.mul_(other) if is_free else spent * other


def _masked(problem: Triangle, planes: Tensor) -> Tensor:
    if problem.mask is None:
        return planes
    return _times(planes, cast(problem.mask, planes.dtype).expand(problem.x.shape[:-1]).reshape(planes.shape[1:]))


def _halves(problem: Triangle, operands: Tensor) -> tuple[Tensor, ...]:
    return cast(operands, problem.sum_dtype).chunk(2)


def _normalized_input(problem: Triangle) -> Tensor:
    return cast(_norm(_rows(problem.x), problem.norm_in, problem.eps), problem.x.dtype)


def _input_factors(problem: Triangle, n: Tensor) -> tuple[Tensor, Tensor]:
    """The projection and its gate, each [2D, pairs]."""
    return _channels_first(n, problem.p_in), _channels_first(n, problem.g_in).sigmoid_()


def _operands(problem: Triangle, gated: Tensor) -> Tensor:
    return _masked(problem, _as_planes(problem, gated))


def _sums(problem: Triangle, operands: Tensor) -> Tensor:
    a, b = _halves(problem, operands)
    return a @ b.mT if problem.is_outgoing else a.mT @ b


def _output_factors(problem: Triangle, n: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised sums, their projection and its gate, each with a row for each pair."""
    m = cast(_norm(_as_channels(sums).T, problem.norm_out, problem.eps), n.dtype)
    value = F.linear(m, problem.p_out.weight, _bias(problem.p_out, n))
    return m, value, F.linear(n, problem.g_out.weight, _bias(problem.g_out, n)).sigmoid_()


def forward(problem: Triangle) -> tuple[Tensor, ...]:
    """The problem's outputs: the result, and in training the planes."""
    with without_autocast(problem.x):
        n = _normalized_input(problem)
        operands = _operands(problem, _times(*_input_factors(problem, n)))
        sums = _sums(problem, operands)
        kept = (operands, sums) if problem.operands is not None else ()
        del operands
        _, value, gate = _output_factors(problem, n, sums)
    planes = [F.pad(x, (0, problem.padded - x.shape[-1]) * 2) for x in kept]
    return _times(value.view(problem.x.shape), gate.view(problem.x.shape)), *planes


def _norm_backward(grad: Tensor, rows: Tensor, layer: Layer, eps: float) -> tuple[Any, ...]:
    """The gradients of the rows, the weight and the bias."""
    grad, rows = upcast(grad), upcast(rows)
    problem = norm_problems.norm_backward(grad, None, rows, layer.weight, eps, 0.0, True, True, grad.dtype)
    d_rows, _, d_weight, d_bias = norm_backward(problem)
    return d_rows, d_weight, d_bias


def _gate_backward(grad: Tensor, value: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `value` and of the sigmoid's argument."""
    d_value = upcast(grad) * gate
    return cast(d_value, value.dtype), cast(d_value * value * (1 - upcast(gate)), value.dtype)


def backward(problem: Triangle, grad: Tensor) -> tuple[Tensor | None, ...]:
    """It runs the forward again, since a second derivative cannot flow through the saved planes."""

    def of_linear(grad: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        return grad.T @ rows, upcast(grad).sum(0)

    with without_autocast(grad):
        n = _normalized_input(problem)
        value_in, gate_in = _input_factors(problem, n)
        operands = _operands(problem, value_in * gate_in)
        sums = _sums(problem, operands)
        m, value_out, gate_out = _output_factors(problem, n, sums)
        d_p_out, d_g_out = _gate_backward(_rows(grad), value_out, gate_out)
        d_m = d_p_out @ problem.p_out.weight
        d_sums, *of_norm_out = _norm_backward(d_m, _as_channels(sums).T, problem.norm_out, problem.eps)
        (a, b), d = _halves(problem, operands), _as_planes(problem, cast(d_sums, sums.dtype).T.contiguous())
        d_operands = torch.cat((d @ b, d.mT @ a) if problem.is_outgoing else (b @ d.mT, a @ d))
        d_p_in, d_g_in = (d.T for d in _gate_backward(_as_channels(_masked(problem, d_operands)), value_in, gate_in))
        d_n = upcast(d_p_in @ problem.p_in.weight) + d_g_in @ problem.g_in.weight + d_g_out @ problem.g_out.weight
        dx, *of_norm_in = _norm_backward(d_n, _rows(problem.x), problem.norm_in, problem.eps)
        of_in = *of_norm_in, *of_linear(d_p_in, n), *of_linear(d_g_in, n)
        of_out = *of_norm_out, *of_linear(d_p_out, m), *of_linear(d_g_out, n)
    found = dx.reshape(problem.x.shape), *of_in, *of_out
    return tuple(spec and cast(gradient, spec.dtype) for spec, gradient in zip(problem.outputs, found))
