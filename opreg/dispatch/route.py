"""Where a call goes that no plan matches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import sharding, torch_private
from opreg.core import catalog, preference
from opreg.core.call import PLAIN, Call, replace
from opreg.core.catalog import Definition
from opreg.core.spec import autocast_dtype
from opreg.dispatch import dtensor, extras, mutation, operators, traced
from opreg.dispatch.hooks import Served, observed
from opreg.dispatch.planning import as_fallback, plan
from opreg.dispatch.selection import Explanation, Selection

# Why a call does not go straight to a kernel. Only SHARDED and TRACED can still reach one.
SHARDED = "DTensor inputs run on their local shards"
TRACED = "a compiler or dispatch mode sees the call as a torch operator"
TRANSFORMED = "torch.func, forward-mode AD and jit tracing take the fallback"
UNUSUAL = "tensor subclasses and tensors without plain storage take the fallback"
META = "meta tensors take the fallback"
NO_PRIVATE_API = "this torch lacks something that kernels need"


def dispatch(op: Definition, request: str | None, args: tuple[Any, ...]) -> Any:
    """Check the call and run it. `request` is None unless the op was pinned to a backend."""
    if op.autocast and (lowered := _lowered(op, args)) is not args:
        return _enter(request, op.name, lowered)
    call = Call(op, args)
    bypass = _bypass(call)
    if call.written:
        mutation.check_targets(call)
    if bypass is None:
        return plan(call, request, partial(_enter, request, op.name))(*args)
    if not op.differentiable and (call.recording or bypass is TRANSFORMED):
        read = [x if op.parameters[path[0]] in op.mutates else x.detach() for path, x in zip(call.paths, call.tensors)]
        call = Call(op, tuple(replace(args, call.paths, read)))
    if call.written and not op.mutates:
        hidden = bypass is TRACED and traced.is_compiling_only() and call.problem.breaks_inductor()
        compute = partial(traced.as_operator, op, request) if hidden else partial(_enter, request, op.name)
        return mutation.by_copy(call, compute)(*call.args)
    if bypass is SHARDED:
        return dtensor.run(call, request, partial(_enter, request))
    if bypass is TRACED and (kept := traced.request_to_keep(call, request)):
        return operators.emit(call, kept)
    if torch.compiler.is_compiling():
        return as_fallback(call)(*call.args)
    asked = preference.resolve(op.name, request, preference.current())
    if bypass is NO_PRIVATE_API:
        Selection(call, asked).prepare()  # warns of the backends that this rules out
    fallback = as_fallback(call.for_training(asked.needs))
    return observed(Served(op.name, "torch", bypass, call.recording, tunable=False), fallback, *call.args)


def _lowered(op: Definition, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments as autocast would pass them: `args` itself if it changes none. Like torch's, `out=` is exempt."""
    if "out" in op.parameters and args[op.parameters.index("out")] is not None:
        return args
    lead = args[op.parameters.index(op.autocast[0])] if op.autocast else None
    if isinstance(lead, Tensor) and lead.dtype in (torch.float8_e4m3fn, torch.int8):
        return args  # quantized values mean nothing without their scales, and such a call names its result's dtype
    for name in op.autocast:
        i = op.parameters.index(name)
        x = args[i]
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        if eligible and (dtype := autocast_dtype(x)) not in (None, x.dtype):
            args = (*args[:i], x.to(dtype), *args[i + 1 :])
    return args


def _enter(request: str | None, name: str, args: tuple[Any, ...]) -> Any:
    op = catalog.OPS[name]
    return dispatch(op, request, args) if torch.compiler.is_dynamo_compiling() else op.run(request, args)


def explain(op: Definition, request: str | None, /, *args: object, **kwargs: object) -> Explanation:
    call = Call(op, _lowered(op, op.positional(*args, **kwargs)))
    call.recording &= op.differentiable
    bypass, asked = _bypass(call), preference.resolve(op.name, request, preference.current())
    if bypass in (TRANSFORMED, UNUSUAL, META):
        return Explanation(op.name, "torch", {}, bypass)
    return Selection(extras.with_extras(call, asked), asked).explain(bypass or "")


def _bypass(call: Call) -> str | None:
    """Why the call cannot be planned, or None. The first reason that applies wins."""
    if torch_private.MISSING:
        return NO_PRIVATE_API
    if torch_private.is_transformed() or torch.jit.is_tracing():
        return TRANSFORMED
    subclassed = [tensor for tensor in call.tensors if type(tensor) not in PLAIN]
    if subclassed and any(sharding.is_dtensor(tensor) for tensor in subclassed):
        return SHARDED
    if torch.compiler.is_dynamo_compiling() or torch_private.dispatch_mode_count():
        return TRACED if all(type(tensor) in torch_private.TRACING_TENSORS for tensor in subclassed) else UNUSUAL
    if subclassed or not all(map(torch_private.has_plain_storage, call.tensors)):
        return UNUSUAL
    return META if call.tensors[0].is_meta else None
