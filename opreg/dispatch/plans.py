"""The hot path: the function that users call, its cache of plans, and the guard of each plan.

A plan is a pair of functions of the op's arguments. `matches` says whether they are like those of the call that
the plan was made for, and `run` does the work. So a repeated call checks nothing else and chooses nothing.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opreg import torch_private
from opreg.catalog import Definition, Run
from opreg.dispatch.call import Call, Path
from opreg.dispatch.code import Code, variable
from opreg.preference import state

MAX_KEYS = 512
MAX_PLANS_PER_KEY = 16

Plan = tuple[Callable[..., bool], Run]

# The key is only a hint, so it is the cheapest one that tells most calls apart.
_ENTRY = """\
def entry{signature}:
    if not _dynamo_is_tracing():
        try:
            _candidates = _plans[{first}.numel()]
        except _UNPLANNED:
            _candidates = ()
        for _matches, _run in _candidates:
            if _matches({args}):
                return _run({args})
    return _dispatch(_op, _request, ({args},))
"""


def make_entry(op: Definition, request: str | None, dispatch: Callable[..., Any]) -> Any:
    """A function with the op's own signature, so that Python binds the arguments and nothing is repacked.

    It also has its own code object, which gives it its own recompile limit under `torch.compile`.
    """
    bare = [Parameter(parameter.name, parameter.kind) for parameter in op.signature.parameters.values()]
    signature = op.signature.replace(parameters=bare, return_annotation=op.signature.empty)
    plans: dict[int, Sequence[Plan]] = {}
    namespace: dict[str, Any] = {
        "_dynamo_is_tracing": torch.compiler.is_dynamo_compiling,
        "_UNPLANNED": (KeyError, AttributeError, TypeError),  # a new size, no tensor, a symbolic size
        "_plans": plans,
        "_dispatch": dispatch,
        "_op": op,
        "_request": request,
    }
    source = _ENTRY.format(signature=signature, first=op.parameters[0], args=", ".join(op.parameters))
    exec(compile(source, f"<opreg {op.name}>", "exec"), namespace)

    entry = namespace["entry"]
    entry.__code__ = entry.__code__.replace(co_name=op.name)
    entry.__name__, entry.__doc__ = op.name, op.function.__doc__
    entry.__annotations__ = dict(getattr(op.function, "__annotations__", {}))
    defaults = {p.name: p.default for p in op.signature.parameters.values() if p.default is not p.empty}
    entry.__kwdefaults__ = {name: defaults.pop(name) for name in op.keywords if name in defaults} or None
    entry.__defaults__ = tuple(defaults.values()) or None
    entry.plans = plans
    return entry


def store(call: Call, request: str | None, preference: str, run: Run, verdicts: Sequence[tuple[Run, Any]]) -> None:
    """Keep `run` for calls like this one, while each `supports` in `verdicts` gives the same answer."""
    if not isinstance(call.args[0], Tensor):
        return
    code = Code(len(call.args))
    if request is None:
        code.add("if $state.preference != $planned: return False", state=state, planned=preference)
    if call.needs_grad:
        code.add("if $enabled() is not $planned: return False", enabled=torch.is_grad_enabled, planned=call.recording)
    code.add(f"if {torch_private.DUAL_LEVEL_TEST}: return False", forward_ad=forward_ad)

    distinct: dict[int, tuple[str, Tensor]] = {}
    free = call.form.free_integers()
    for i, (name, value) in enumerate(zip(call.op.parameters, call.args)):
        if name in free:
            low, high = free[name]
            code.add(f"if type(a{i}) is not int or not $low <= a{i} <= $high: return False", low=low, high=high)
        elif not _guard(code, (i,), value, distinct):
            return
    names, tensors = zip(*distinct.values())
    code.add(f"if not $check({', '.join(names)}): return False", check=torch_private.tensor_guard(tensors))
    for supports, verdict in verdicts:  # it may look at pointers or at anything else
        code.add("if $supports($args) != $verdict: return False", supports=supports, verdict=verdict)
    code.add("return True")

    plans, key = call.op.entries[request].plans, call.args[0].numel()
    if len(plans) >= MAX_KEYS:
        plans.clear()  # plans in use come back after one miss each, and hits pay for no bookkeeping
    plans[key] = ((code.build("matches"), run), *plans.get(key, ())[: MAX_PLANS_PER_KEY - 1])


def _guard(code: Code, path: Path, value: Any, distinct: dict[int, tuple[str, Tensor]]) -> bool:
    """Add the test for one value. False means that it could change unseen, so no plan may rely on it."""
    name = variable(path)
    if value is None or value is True or value is False:
        code.add(f"if {name} is not {value}: return False")
    elif isinstance(value, Tensor):
        if id(value) in distinct:  # torch's guard takes no tensor twice
            code.add(f"if {name} is not {distinct[id(value)][0]}: return False")
        else:
            distinct[id(value)] = name, value
    elif isinstance(value, (int, float, str, torch.dtype, torch.device)):
        code.add(f"if type({name}) is not $kind or {name} != $value: return False", kind=type(value), value=value)
    elif isinstance(value, (list, tuple)):
        code.add(f"if type({name}) is not $kind or len({name}) != $size: return False", kind=type(value), size=len(value))
        return all(_guard(code, (*path, j), item, distinct) for j, item in enumerate(value))
    else:
        return False
    return True
