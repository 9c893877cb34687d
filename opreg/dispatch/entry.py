"""The function that users call. With the plan that it finds, it is all that a repeated call runs."""

from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch

from opreg.core.catalog import Definition
from opreg.dispatch.codegen import define_function
from opreg.dispatch.plans import Plans
from opreg.errors import BrokenBackendError

# The key is only a hint, so it is the cheapest one that tells most calls apart.
_SOURCE = """\
def entry({args}):
    if not _dynamo_is_tracing():
        try:
            _candidates = _by_size.get(a0.numel(), _any_size)
        except _UNPLANNED:
            _candidates = ()
        try:
            for _plan in _candidates:
                if (_result := _plan({args})) is not False:
                    return _result
        except _UNBUILT:
            pass
    return _dispatch(_op, _request, ({args},))
"""


@cache
def _template(arity: int) -> FunctionType:
    """An entry whose parameters are `a0, a1, ...`. Compiling one for each op would add milliseconds to the import."""
    return define_function(_SOURCE.format(args=", ".join(f"a{i}" for i in range(arity))), "entry", "entry", {})


def _code(op: Definition) -> CodeType:
    """The template's code, with the op's name and parameters."""
    arity = len(op.parameters)
    code = _template(arity).__code__
    return code.replace(
        co_name=op.name,
        co_varnames=op.parameters + code.co_varnames[arity:],
        co_posonlyargcount=sum(p.kind is p.POSITIONAL_ONLY for p in op.signature.parameters.values()),
        co_argcount=arity - len(op.keywords),
        co_kwonlyargcount=len(op.keywords),
    )


def make_entry(op: Definition, request: str | None, dispatch: Callable[..., object]) -> Any:
    """A function with the op's own signature, so that Python binds the arguments and nothing is repacked.

    It also has its own code object, which gives it its own recompile limit under `torch.compile`.
    """
    plans = Plans()
    namespace = {
        "__builtins__": __builtins__,
        "_dynamo_is_tracing": torch.compiler.is_dynamo_compiling,
        "_UNPLANNED": (AttributeError, TypeError),  # no tensor, or a size that torch.compile has made symbolic
        "_UNBUILT": BrokenBackendError,  # the plan's variant for another alignment, so a backend is chosen again
        "_by_size": plans.by_size,
        "_any_size": (plans.run_any_size,),
        "_dispatch": dispatch,
        "_op": op,
        "_request": request,
    }
    entry: Any = FunctionType(_code(op), namespace)
    entry.__doc__ = op.function.__doc__
    entry.__annotations__ = dict(getattr(op.function, "__annotations__", {}))
    defaults = {p.name: p.default for p in op.signature.parameters.values() if p.default is not p.empty}
    entry.__kwdefaults__ = {name: defaults.pop(name) for name in op.keywords if name in defaults} or None
    entry.__defaults__ = tuple(defaults.values()) or None
    entry.plans = plans
    return entry
