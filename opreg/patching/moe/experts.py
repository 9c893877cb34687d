"""The swap for the experts of any family that uses transformers' experts interface."""

from collections.abc import Callable
from functools import partial, wraps
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from opreg import ops
from opreg.backends.torch import cast, without_autocast
from opreg.core.spec import autocast_dtype
from opreg.patching import probe
from opreg.patching.audit import ACTIVATION_OPERATIONS, Recorder, Spy, activation_stand_in, check_operations, spy_on
from opreg.patching.bypass import unfused
from opreg.patching.classes import Match, Swap, kind
from opreg.patching.guards import Guard, Refusal
from opreg.patching.hooks import is_watched
from opreg.patching.moe import interface
from opreg.patching.moe.calls import before_cast, check_weights, in_order, plain_tensors
from opreg.problems.experts import ACTS
from opreg.problems.quantization import FLOATING_DTYPES

_WEIGHTS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
_GATE_OPERATIONS = ACTIVATION_OPERATIONS | {"chunk", "getitem", "clamp"}
_TOKENS, _EXPERTS, _HIDDEN, _INNER = 6, 3, 8, 16  # of the probes


def _experts(
    transposed: bool, act: str, interleaved: bool, limit: float | None, x: Tensor, indices: Tensor, weights: Tensor,
    gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    gate_up, down = (gate_up.mT, down.mT) if transposed else (gate_up, down)
    return ops.moe_experts(
        x, indices, weights, gate_up, down, act=act, gate_up_bias=gate_up_bias, down_bias=down_bias,
        interleaved=interleaved, limit=limit,
    )  # fmt: skip


def find(module: Any) -> Match | None:
    if not interface.is_used_by(module):
        return None
    guard = Guard()
    check_weights(module)
    formula = interface.checked_formula(module, guard)
    if not getattr(module, "has_gate", True):
        raise Refusal("its experts have no gate")
    if getattr(module, "has_post_expert_norm", False):
        raise Refusal("it normalises each expert's result")
    has_bias, transposed = (bool(getattr(module, flag, False)) for flag in ("has_bias", "is_transposed"))
    names = _WEIGHTS if has_bias else _WEIGHTS[:2]
    children = tuple(name for name, child in module.named_children() if not child.state_dict())

    def spy(training: bool, *weights: Tensor) -> Spy:
        parts: dict[str, Any] = {name: activation_stand_in(module, name, guard, training) for name in children}
        # Expert parallelism changes these two, to mark the indices that the op skips in any case.
        parts |= {"num_experts": _EXPERTS, "_is_expert_parallel": True}
        parts |= dict.fromkeys(names) | dict(zip(names, weights))
        return spy_on(module, guard, training=training, **parts)

    layer = transposed, *_match_gate(lambda training, both: spy(training)._apply_gate(both))

    def theirs(x: Tensor, indices: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
        return formula(spy(True, *parameters), x, indices, weights)

    if not _agree(partial(_experts, *layer), theirs, transposed, has_bias):
        raise Refusal("its results are not those of moe_experts")
    return Match(Swap("experts", "moe_experts", (names, children, *layer)), guard.build(module))


class _Clamps(Recorder):
    """Finds the limit at which a gate clamps its two halves.

    A probe cannot judge clamps alone. A further one could lie beyond its numbers, and one after the activation differs
    from one before it by less than its tolerance.
    """

    def __init__(self, both: Tensor) -> None:
        super().__init__()
        self.input = both.untyped_storage()

    def call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "clamp" and args[0].untyped_storage() is not self.input:
            raise Refusal("its gate has a clamp after its activation")
        return func(*args, **kwargs)

    def limit(self) -> float | None:
        bounds = sorted(sorted(x for x in step[1:] if x is not None) for step in self.steps if step[0] == "clamp")
        if not bounds:
            return None
        limit = bounds[-1][-1]
        if bounds != [[-limit, limit], [limit]]:
            raise Refusal("its gate does not clamp its two halves at one limit")
        return float(limit)


def _match_gate(gate: Callable[[bool, Tensor], Tensor]) -> tuple[str, bool, float | None]:
    """The `act`, `interleaved` and `limit` with which the op computes `gate(training, preactivation)`."""
    both, identity = probe.rows(2 * _INNER).flatten(0, 1), torch.eye(2 * _INNER, dtype=torch.float32)[None]
    check_operations(gate, [both], _GATE_OPERATIONS)
    clamps = _Clamps(both)
    clamps.run(partial(gate, True, both), _GATE_OPERATIONS)
    if limit := clamps.limit():
        both = torch.cat([both, limit * both])
    indices = torch.zeros(len(both), 1, dtype=torch.int64)

    def ours(act: str, interleaved: bool, x: Tensor) -> Tensor:
        padded = _experts(False, act, interleaved, limit, x, indices, indices + 1.0, identity, identity[..., :_INNER])
        return padded[:, :_INNER]

    for act, interleaved in product(ACTS, (False, True)):
        if probe.agree(partial(ours, act, interleaved), partial(gate, True), both):
            return act, interleaved, limit
    raise Refusal("its gate is not SiLU, tanh GELU or gpt-oss's with alpha 1.702")


def _agree(ours: Callable[..., Tensor], theirs: Callable[..., Tensor], transposed: bool, has_bias: bool) -> bool:
    """Whether two whole layers agree. All inputs are parts of one vector, so no gradient is judged by a tiny row."""
    matrices = [(2 * _INNER, _HIDDEN), (_HIDDEN, _INNER)]
    stacks = [(_EXPERTS, *(shape[::-1] if transposed else shape)) for shape in matrices]
    biases = [(_EXPERTS, rows) for rows, _ in matrices if has_bias]
    shapes: list[tuple[int, ...]] = [(_TOKENS, _HIDDEN), (_TOKENS, 2), *stacks, *biases]
    sizes, indices = [prod(shape) for shape in shapes], torch.arange(2 * _TOKENS).view(-1, 2) % _EXPERTS

    def run(function: Callable[..., Tensor], vector: Tensor) -> Tensor:
        x, *others = [part.view(shape) for part, shape in zip(vector.split(sizes), shapes)]
        return function(x, indices, *others).flatten()

    return probe.agree(partial(run, ours), partial(run, theirs), probe.normal(sum(sizes)))


@kind(find)
def experts(
    original: Any, op: str, names: tuple[str, ...], children: tuple[str, ...], transposed: bool, act: str,
    interleaved: bool, limit: float | None,
) -> dict[str, Any]:  # fmt: skip
    """`names` are those of the weights, and `children` those of the activations that the op takes over."""

    def run(self: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor | None:
        """The result, or None for a call that the op does not take."""
        parameters = plain_tensors(self, names)
        if parameters is None or x.ndim != 2 or indices.ndim != 2 or indices.shape != weights.shape:
            return None
        dtype, count = parameters[0].dtype, len(parameters[0])
        if (
            count != self.num_experts
            or dtype not in FLOATING_DTYPES
            or any(other.dtype != dtype for other in parameters)
        ):
            return None
        layer = transposed, act, interleaved, limit
        if (autocast := autocast_dtype(x)) is None:
            return _experts(*layer, x, indices, weights, *parameters) if x.dtype == dtype else None
        if autocast == dtype or indices.numel() > count:
            return cast(_experts(*layer, x, indices, weights, *parameters), x.dtype)
        with without_autocast(x):  # to cast every expert would take far longer than to run these few
            return cast(_experts(*layer, cast(x, dtype), indices, weights, *parameters), x.dtype)

    @wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = in_order(interface.ARGUMENTS, args, kwargs)
        if given and self._opreg_guard(self) and not any(is_watched(self._modules[name]) for name in children):
            result = unfused(run, self, given[0], given[1], before_cast(given[2]))
            if result is not None:
                return result
        return original.forward(self, *args, **kwargs)

    return {"forward": forward}
