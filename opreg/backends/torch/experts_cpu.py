"""A mixture of experts on a CPU, with a backward of its own.

Through the fallback, autograd would copy each expert's gradients into a stack, and keep every temporary. Here the
experts write into one tensor, the gate works in place, and only the pre-activation is saved.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg.backends.torch import cast, upcast
from opreg.backends.torch.activation import ACTIVATIONS
from opreg.backends.torch.attention import product
from opreg.backends.torch.cpu import BLOCK, blocks
from opreg.backends.torch.experts import halves
from opreg.core.call import Call
from opreg.core.catalog import Planner
from opreg.core.spec import TensorSpec
from opreg.problems import experts as problems
from opreg.problems.experts import SWIGLU_SLOPE, Experts

GATE_BLOCK = BLOCK // 4  # elements of the pre-activation. The gate has several float32 temporaries


def _suits_grouped_mm(problem: Experts) -> bool:
    """torch's loop over the experts is quicker than one in Python, but takes only the layouts of its GPU kernels."""
    _, hidden, inner = problem.down.shape
    matrices = problem.gate_up, problem.down
    is_dense = all((x.is_contiguous() or x.mT.is_contiguous()) and x.data_ptr() % 16 == 0 for x in matrices)
    return is_dense and hidden % 8 == inner % 8 == 0 and problem.x.dtype != torch.float64


class _Sorted:
    """The pairs that have an expert, in a stable sort by expert. A *row* is a place in that order."""

    def __init__(self, problem: Experts) -> None:
        count, self.shape, self.pairs = problem.expert_count, problem.experts.shape, problem.pairs
        keys = problem.experts.flatten().clamp(-1, count).remainder_(count + 1)  # those without an expert come last
        experts, order = keys.sort(stable=True)
        sizes = keys.bincount(minlength=count + 1)[:count]
        self.sizes, self.ends = sizes.tolist(), sizes.cumsum(0, dtype=torch.int32)
        self.ranks = torch.empty_like(order).scatter_(0, order, torch.arange(self.pairs, device=order.device))
        self.experts, self.order = experts[: sum(self.sizes)], order[: sum(self.sizes)]
        self.tokens = self.order // self.shape[1]
        self.is_grouped = any(self.sizes) and _suits_grouped_mm(problem)

    def _padded(self, rows: Tensor) -> Tensor:
        """With rows of zeros for the pairs that have no expert."""
        missing = self.pairs - rows.shape[0]
        return F.pad(rows, (0, 0, 0, missing)) if missing else rows

    def by_pair(self, rows: Tensor) -> Tensor:
        return self._padded(rows).index_select(0, self.ranks)

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """`embedding_bag` gathers, weighs and adds in float32 in one pass, but wants both operands in one dtype."""
        dtype, ranks = rows.dtype, self.ranks.view(self.shape)
        if weights is not None:
            rows = rows if weights.dtype == dtype else upcast(rows)
            weights = cast(weights.detach(), rows.dtype)
            weights = weights if rows.shape[0] == self.pairs else weights.where(ranks < rows.shape[0], 0)
        return cast(F.embedding_bag(ranks, self._padded(rows), mode="sum", per_sample_weights=weights), dtype)

    def sum_by_expert(self, rows: Tensor) -> Tensor:
        return torch.stack([part.sum(0) for part in rows.split(self.sizes)])

    def project(self, rows: Tensor, matrices: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix, plus its bias."""
        if bias is None and self.is_grouped:
            return F.grouped_mm(rows, matrices, offs=self.ends)
        out = rows.new_empty(rows.shape[0], matrices.shape[2]) if bias is None else bias.index_select(0, self.experts)
        for size, part, matrix, result in zip(self.sizes, rows.split(self.sizes), matrices, out.split(self.sizes)):
            if size:
                result.addmm_(part, matrix, beta=int(bias is not None))
        return out

    def matrix_gradient(self, spec: TensorSpec, left: Tensor, right: Tensor) -> Tensor:
        """leftᵀ · right for each expert, in the layout of `spec`."""
        left, right = (right, left) if spec.order else (left, right)
        if self.is_grouped:
            out = F.grouped_mm(left.T, right, offs=self.ends)
        else:
            out = left.new_empty(len(self.sizes), left.shape[1], right.shape[1])
            for a, b, result in zip(left.T.split(self.sizes, 1), right.split(self.sizes), out):
                torch.mm(a, b, out=result)
        return out.mT if spec.order else out


def _clamped(problem: Experts, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    limit = problem.limit
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def _factors(problem: Experts, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of the gate's result. The first is a new tensor."""
    if problem.act == "clamped_swiglu":
        return (SWIGLU_SLOPE * gate).sigmoid_().mul_(gate), up + 1
    return ACTIVATIONS[problem.act].value(gate), up


def _zero_where(mask: Tensor, x: Tensor) -> Tensor:
    """`masked_fill` for a mask of 0.0 and 1.0. These are vectorized, and booleans are not."""
    return torch.ops.aten.hardtanh_backward(x, mask, -1, 1)


def _gate(problem: Experts, pre: Tensor) -> Tensor:
    hidden = pre.new_empty(pre.shape[0], problem.down.shape[2])
    for both, out in blocks([pre, hidden], GATE_BLOCK):
        torch.mul(*_factors(problem, *_clamped(problem, *map(upcast, halves(problem, both)))), out=out)
    return hidden


def _gate_backward(problem: Experts, pre: Tensor, d_hidden: Tensor, weights: Tensor, d_weights: Tensor) -> None:
    """Replace `pre` with its gradient and `d_hidden` with the gate's weighted result, and fill `d_weights`.

    `pre` comes with the gate first, and leaves in the order of `gate_up`'s rows.
    """
    unclamped = upcast(pre).tensor_split(2, 1)
    gate, up = _clamped(problem, *unclamped)
    (activated, factor), grad = _factors(problem, gate, up), upcast(d_hidden)
    hidden = upcast(cast(activated * factor, pre.dtype))
    torch.sum(grad * hidden, 1, keepdim=True, out=d_weights)
    d_up = activated.mul_(grad.mul_(weights))
    if problem.act == "gelu_tanh":
        d_gate = ACTIVATIONS[problem.act].slope(gate).mul_(grad.mul_(factor))
    else:
        d_gate = torch.ops.aten.silu_backward(grad.mul_(factor), gate if problem.act == "silu" else SWIGLU_SLOPE * gate)
    if (limit := problem.limit) is not None:
        d_gate = _zero_where(gate.copy_(unclamped[0]).gt_(limit), d_gate)
        d_up = _zero_where(unclamped[1].abs().gt_(limit), d_up)
    for half, gradient in zip(halves(problem, pre), (d_gate, d_up)):
        half.copy_(gradient)
    torch.mul(hidden, weights, out=d_hidden)


def _forward(problem: Experts, is_training: bool) -> Tensor | tuple[Tensor, Tensor]:
    pairs = _Sorted(problem)
    pre = pairs.project(problem.x.index_select(0, pairs.tokens), problem.gate_up.mT, problem.gate_up_bias)
    outputs = pairs.project(_gate(problem, pre), problem.down.mT, problem.down_bias)
    result = pairs.sum_by_token(outputs, problem.weights)
    if not is_training:
        return result
    return result, pairs.by_pair(torch.cat(halves(problem, pre), 1) if problem.interleaved else pre)


def _backward(grad: Tensor, preactivation: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    problem = problems.moe_experts_backward(grad, preactivation, *args)
    pairs, (dx, d_weights, d_gate_up, d_down, d_gate_up_bias, d_down_bias) = _Sorted(problem), problem.outputs
    weights = upcast(problem.weights, grad).flatten().index_select(0, pairs.order)[:, None]
    d_pre, incoming = preactivation.index_select(0, pairs.order), grad.index_select(0, pairs.tokens)
    hidden, terms = pairs.project(incoming, problem.down), torch.empty_like(weights)
    for block in blocks([d_pre, hidden, weights, terms], GATE_BLOCK):
        _gate_backward(problem, *block)
    if d_weights and problem.down_bias is not None:
        terms += product(upcast(grad), upcast(problem.down_bias).T)[pairs.tokens, pairs.experts, None]
    return (
        dx and pairs.sum_by_token(pairs.project(d_pre, problem.gate_up)),
        d_weights and cast(pairs.by_pair(terms).view(pairs.shape), d_weights.dtype),
        d_gate_up and pairs.matrix_gradient(d_gate_up, d_pre, problem.x.index_select(0, pairs.tokens)),
        d_down and pairs.matrix_gradient(d_down, incoming, hidden),
        d_gate_up_bias and pairs.sum_by_expert(d_pre),
        d_down_bias and cast(pairs.sum_by_expert(incoming * weights), grad.dtype),
    )


def _declines(call: Call) -> str | None:
    if call.device.type != "cpu" or not (call.problem.pairs and call.problem.down.numel()):
        return "tuned for CPUs, and for calls that are not empty"
    # Only the fallback can be differentiated: the backward's for a second derivative, and a forward's without extras.
    return "autograd is recording" if call.recording and call.needs is None else None


def _prepare_forward(call: Call) -> Callable[..., object]:
    is_training = call.needs is not None
    return lambda *args: _forward(problems.moe_experts(*args), is_training)


forward = Planner(_prepare_forward, _declines, fills_outputs=False, any_size=True)
backward = Planner(lambda call: _backward, _declines, fills_outputs=False, any_size=True)
