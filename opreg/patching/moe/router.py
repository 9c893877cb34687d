"""The swap for a router: a module that gives the logits, the weights and the indices of each token's experts."""

import inspect
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opreg import ops
from opreg.backends.torch import cast
from opreg.core.spec import autocast_dtype
from opreg.patching import decode_ops
from opreg.patching.audit import stand_in
from opreg.patching.bypass import unfused
from opreg.patching.classes import Match, Swap, input_names, kind, stock_class
from opreg.patching.guards import Guard, Refusal
from opreg.patching.moe.calls import check_weights, in_order, lazy_cast, plain_tensors
from opreg.patching.moe.router_audit import Account, Casts, account_for


def _is_candidate(module: nn.Module) -> bool:
    name, code = type(module).__name__.lower(), getattr(inspect.unwrap(stock_class(module).forward), "__code__", None)
    return code is not None and ("router" in name or ("gat" in name and "topk" in code.co_names))


def find(module: Any) -> Match | None:
    if not _is_candidate(module):
        return None
    check_weights(module)
    held = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    linear = tuple(name for name in ("weight", "bias") if name in held)
    if "weight" not in held or held["weight"].ndim != 2:
        raise Refusal("its logits do not come from a matrix of its own")
    shapes = [held[name].shape for name in linear]
    # The bias for choosing is a vector that the router holds, or its second argument.
    arguments = tuple(input_names(module)[:2])
    vectors = [name for name, tensor in held.items() if name not in linear and tensor.shape == shapes[0][:1]]
    own_bias, guard = tuple(vectors[: 2 - len(arguments)]), Guard()

    def theirs(training: bool, x: Tensor, weights: list[Tensor], bias: Tensor) -> Any:
        parts = dict(zip(linear + own_bias, (*weights, bias)))
        return stand_in(module, guard, training=training, **parts)(*(x, bias)[: len(arguments)])

    account = account_for(theirs, shapes, has_bias=bool(own_bias or arguments[1:]))
    options = arguments, linear, own_bias, tuple(shapes[0]), tuple(account)
    return Match(Swap("router", "moe_route", options), guard.build(module))


def _logits(x: Tensor, casts: Casts, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    widens = x.dtype == weight.dtype == torch.bfloat16 and casts.x == casts.weight == torch.float32
    if widens and bias is None and decode_ops.current() and x.is_cuda and autocast_dtype(x) is None:
        # The same products and float32 sums, without two launches that copy the operands.
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(cast(x, casts.x), cast(weight, casts.weight), None if bias is None else cast(bias, casts.weight))


@kind(find)
def router(
    original: Any, op: str, arguments: tuple[str, ...], linear: tuple[str, ...], own_bias: tuple[str, ...],
    shape: tuple[int, ...], fields: tuple[Any, ...],
) -> dict[str, Any]:  # fmt: skip
    """`linear` names the linear layer's weights, and `own_bias` the bias for choosing, if the router holds one."""
    account = Account(*fields)
    options, known = dict(account.options), {setting: Casts(*casts) for setting, casts in account.casts}
    names, ranks = linear + own_bias, (2, 3) if account.flattens else (2,)

    def run(self: nn.Module, x: Tensor, *given_bias: Tensor | None) -> tuple[Tensor, ...] | None:
        """The results, or None for a call that the audit does not cover."""
        tensors = plain_tensors(self, names)
        if tensors is None or tensors[0].shape != shape or x.ndim not in ranks or x.shape[-1] != shape[1]:
            return None
        casts = known.get((x.dtype, tensors[0].dtype, autocast_dtype(x)))
        bias = (*tensors[len(linear) :], *given_bias)
        if casts is None or any(vector is None or vector.shape != shape[:1] for vector in bias):
            return None
        logits = _logits(x.flatten(0, -2), casts, *tensors[: len(linear)])
        if casts.logits != torch.float32:  # to widen them would not change the route
            logits = cast(logits, casts.logits)
        weights, indices = unfused(ops.moe_route, logits, bias=bias[0] if bias else None, **options)
        results = lazy_cast(logits, casts.logits), lazy_cast(weights, casts.weights), indices
        return tuple([results[place] for place in account.order])

    @wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = in_order(arguments, args, kwargs)
        results = run(self, *given) if given and self._opreg_guard(self) else None
        return original.forward(self, *args, **kwargs) if results is None else results

    return {"forward": forward}
