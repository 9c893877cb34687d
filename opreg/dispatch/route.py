"""Every call that no plan matches: where it goes, and the plan that is made for it."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import catalog, preference, sharding, torch_private
from opreg.catalog import Definition, Run
from opreg.contract import Blank, Expect
from opreg.dispatch import autograd, library, plans, writes
from opreg.dispatch.call import PLAIN, Call, as_result, as_tuple
from opreg.dispatch.choice import Choice, Explanation
from opreg.dispatch.code import built
from opreg.errors import UnsupportedError
from opreg.preference import AUTO, Request
from opreg.tools import verify
from opreg.tools.observers import Served, observed, observers, profiled

# Why a call does not go straight to a kernel. Only SHARDED and TRACED can still reach one.
SHARDED = "DTensor inputs run on their local shards"
TRACED = "a compiler or dispatch mode sees the call as a torch operator"
TRANSFORMED = "torch.func, forward-mode AD and jit tracing take the fallback"
UNUSUAL = "tensor subclasses and tensors without plain storage take the fallback"
META = "meta tensors take the fallback"
NO_PRIVATE_API = "this torch lacks something that kernels need"

_log = logging.getLogger("opreg")


def dispatch(op: Definition, request: str | None, args: tuple[Any, ...]) -> Any:
    """Check the call and run it. `request` is None unless the op was pinned to a backend."""
    if op.autocast and (lowered := _lowered(op, args)) is not args:
        return _enter(request, op.name, lowered)
    call = Call(op, args)
    detour = _detour(call)
    if call.written:
        writes.check_targets(call)
    if detour is None:
        return _plan(call, request)(*args)
    if call.written:
        return writes.by_copy(call, partial(_enter, request, op.name))(*args)
    if detour is SHARDED:
        return sharding.run(call, partial(_enter, request))
    if detour is TRACED and (kept := _request_to_keep(call, request)):
        if op.in_training is not None and call.recording and _twin_serves(kept):
            return _enter(kept, op.in_training, (*args, *_needed(call)))[0]
        return library.emit(call, kept)
    if detour is NO_PRIVATE_API and not torch.compiler.is_compiling():
        Choice(call, _resolve(op, request)).prepare()  # says which backends this has cost
    if not torch.compiler.is_compiling() and observers:
        return observed(
            Served(op.name, "torch", detour, call.recording, planned=False), arranged(call, op.fallback), *args
        )
    return arranged(call, op.fallback)(*args)


def _lowered(op: Definition, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments as autocast would pass them: `args` itself if it changes none. Like torch's, `out=` is exempt."""
    if "out" in op.parameters and args[op.parameters.index("out")] is not None:
        return args
    for name in op.autocast:
        i = op.parameters.index(name)
        x = args[i]
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
        if eligible and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.get_autocast_dtype(x.device.type):
            args = (*args[:i], x.to(torch.get_autocast_dtype(x.device.type)), *args[i + 1 :])
    return args


def _enter(request: str | None, name: str, args: tuple[Any, ...]) -> Any:
    op = catalog.OPS[name]
    return dispatch(op, request, args) if torch.compiler.is_dynamo_compiling() else op.run(request, args)


def explain(op: Definition, request: str | None, /, *args: Any, **kwargs: Any) -> Explanation:
    call = Call(op, _lowered(op, op.positional(*args, **kwargs)))
    detour, asked = _detour(call), _resolve(op, request, preference.current())
    if detour in (TRANSFORMED, UNUSUAL, META):
        return Explanation(op.name, "torch", {}, detour)
    return Choice(call, asked).explain(detour or "")


def _detour(call: Call) -> str | None:
    """Why the call cannot be planned, or None. The first reason that applies wins."""
    if torch_private.MISSING:
        return NO_PRIVATE_API
    if torch_private.functorch_active() or torch_private.in_dual_level() or torch.jit.is_tracing():
        return TRANSFORMED
    subclassed = [tensor for tensor in call.tensors if type(tensor) not in PLAIN]
    if subclassed and any(sharding.is_dtensor(tensor) for tensor in subclassed):
        return SHARDED
    if torch.compiler.is_dynamo_compiling() or torch_private.dispatch_mode_count():
        return TRACED if all(type(tensor) in torch_private.TRACING_TENSORS for tensor in subclassed) else UNUSUAL
    if subclassed or not all(map(torch_private.has_plain_storage, call.tensors)):
        return UNUSUAL
    return META if call.tensors[0].is_meta else None


def _resolve(op: Definition, request: str | None, preferred: str | None = None) -> Request:
    return Request.parse(request) if request else preference.request_for(op.name, preferred or preference.current())


def _plan(call: Call, request: str | None) -> Run:
    """Choose a kernel for a plain eager call, and keep it for calls like this one."""
    op, planned_under = call.op, preference.current()
    asked = _resolve(op, request, planned_under)
    copying = writes.by_copy(call, partial(_enter, request, op.name)) if call.written else None
    if copying and call.recording:
        run = writes.checked(call, None, copying)
        plans.store(call, request, planned_under, run, ())
        return run

    choice = Choice(call, asked)
    backend, kernel, planner = choice.prepare()
    fills_outputs = planner is not None and planner.fills_outputs
    twin = catalog.OPS[op.in_training] if op.in_training and call.recording else None
    if twin and twin.kernel(backend):
        kernel, run = None, partial(_first_result, twin.entry(str(Request((backend,), "raise"))), _needed(call))
    else:
        run = kernel if kernel and fills_outputs else arranged(call, kernel or op.fallback)
    if call.tensors[0].is_cpu and (indices := call.form.indices()):
        run = _bounded(call, built(run), *indices)
    verifying = verify.is_on() and kernel is not None and backend != "torch"
    if verifying:
        run = verify.verified(call, backend, built(run))
    if observers:
        served = Served(op.name, backend, choice.why() if backend == "torch" else "", call.recording)
        run = partial(observed, served, built(run))
    if copying:
        run = writes.checked(call, run if fills_outputs else None, copying)
    elif planner and planner.differentiable and call.recording:
        run = autograd.with_higher_orders(call, run)
    elif kernel and call.recording:
        run = autograd.recorded(call, run, (backend,))
        if verifying and op.gradient and not op.family:
            run = verify.with_verified_formula(call, backend, run, autograd.derived(call))
    if torch_private.is_profiling():
        run = partial(profiled, op.name, built(run))
    if _log.isEnabledFor(logging.INFO):
        _log.info("%s runs on %s for %s: %s", op.name, backend, [list(x.shape) for x in call.tensors], choice.why())
    plans.store(call, request, planned_under, run, choice.verdicts)
    return run


def _needed(call: Call) -> tuple[Any, ...]:
    """The last argument of an op that stands in for training, if it has one named `needed`."""
    twin = catalog.OPS[call.op.in_training or ""]
    if twin.parameters[-1] != "needed" or twin.gradient is None:
        return ()
    values = [call.argument(name) for name in twin.gradient.of]
    return (tuple([value is not None and value.requires_grad for value in values]),)


def _first_result(run: Run, extra: tuple[Any, ...], *args: Any) -> Any:
    return run(*args, *extra)[0]


def arranged(call: Call, function: Run) -> Run:
    """`function`, with the strides that the op states for its results."""
    name, blanks = call.op.name, [output if isinstance(output, Blank) else None for output in call.form.outputs]

    def run(*args: Any) -> Any:
        result = function(*args)
        if isinstance(result, Tensor):
            return blanks[0].arrange(result) if blanks and blanks[0] else result.contiguous()
        results = as_tuple(result)
        if blanks:
            return as_result([blank and blank.arrange(tensor) for blank, tensor in zip(blanks, results)])
        if len(results) < 2 or not all(isinstance(tensor, Tensor) for tensor in results):
            raise TypeError(f"{name}: an op returns a tensor or a tuple of several, but got {result!r}")
        return tuple(tensor.contiguous() for tensor in results)

    return run


def _bounded(call: Call, run: Run, indices: Tensor, highest: int, meaning: str, exempt: int | None) -> Run:
    """On a CPU, reading indices stalls nothing, so a bad one is an error before anything is written."""
    (place,), expect, name = call.path_of(indices), Expect(call.op.name), call.name_of(indices)

    def checked(*args: Any) -> Any:
        values = args[place]
        for value in map(int, (values if exempt is None else values.masked_fill(values == exempt, 0)).aminmax()):
            if not 0 <= value <= highest:
                raise expect.value(name, f"lie in 0 .. {highest}, {meaning}", f"holds {value}")
        return run(*args)

    return checked if indices.numel() else run


def _request_to_keep(call: Call, request: str | None) -> str | None:
    """The request that the op's torch operator should carry, or None to let the tracer see the fallback."""
    op = call.op
    first, text = _traced_request(op.name, request, "" if request else preference.current())
    if first == AUTO:
        if (torch.compiler.is_compiling() or op.in_training is not None) and not text.endswith("ignore"):
            # An exported program should run where opreg is not installed.
            may_keep = call.device.type == "cuda" and not _is_exporting()
            keep = may_keep and op.beats_inductor is not None and op.beats_inductor(call)
        else:
            keep = call.device.type == "cuda" or _has_outside_priority(op.name)
        return text if keep and library.can_carry(call.args) else None
    if first == "torch" or call.device.type == "meta":
        return None
    if not library.can_carry(call.args):
        raise UnsupportedError(
            f"{op.name}: a traced call can take only tensors, numbers, strings, dtypes, None and lists of them to "
            f"the {first} backend. Use the torch backend for other arguments"
        )
    return text


@torch_private.constant_when_traced
def _traced_request(name: str, request: str | None, preferred: str) -> tuple[str, str]:
    catalog.load_plugins()
    # The caller reads the preference, so that Dynamo guards on it and recompiles when it changes.
    asked = _resolve(catalog.OPS[name], request, preferred)
    return asked.backends[0], str(asked)


@torch_private.constant_when_traced
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # which torch 2.11's Dynamo, if it saw the call, would take for always true


@torch_private.constant_when_traced
def _twin_serves(request: str) -> bool:
    return all(backend == AUTO or backend in catalog.BUILT_IN for backend in Request.parse(request).backends)


@torch_private.constant_when_traced
def _has_outside_priority(name: str) -> bool:
    kernels = catalog.OPS[name].kernels
    return any(kernel.priority is not None for backend, kernel in kernels.items() if backend not in catalog.BUILT_IN)
