"""The swap for rotary embedding.

An attention's forward calls a function of its modeling file, which all models of the family share. So the subclass gets
the same compiled code with that one name changed, under the same decorators, and the new name is added to the file's
globals.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from opreg import ops
from opreg.patching import probe
from opreg.patching.classes import Swap, kind

NAME = "apply_rotary_pos_emb"


def _replacement(theirs: Callable[..., Any], interleaved: bool, channels_each: int) -> Callable[..., Any]:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or q.ndim != 4 or cos.ndim != 3 or q.dtype != k.dtype:
            return theirs(q, k, cos, sin, *args, **kwargs)
        return ops.rotary_emb_qk(q, k, cos, sin, interleaved, layout="bhsd", rotary_dim=channels_each * cos.size(2))

    return rotate


@kind
def rotary(original: Any, op: str, interleaved: bool, channels_each: int) -> dict[str, Any]:
    """A table's entry serves `channels_each` channels."""
    name, scope = f"_opreg_rotary_{int(interleaved)}_{channels_each}", inspect.unwrap(original.forward).__globals__
    scope.setdefault(name, _replacement(scope[NAME], interleaved, channels_each))
    return {"forward": _calling(name, original.forward)}


def _calling(name: str, function: Any) -> Any:
    """A copy of `function` that calls the global `name` in place of NAME, or whose wrapped function does."""
    code, closure = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        changed = CellType(_calling(name, inner))
        closure = tuple(changed if _holds(cell, inner) else cell for cell in closure)
    else:
        code = code.replace(co_names=tuple(name if old == NAME else old for old in code.co_names))
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value  # an empty cell has no contents to read


def _can_be_copied(function: Any) -> bool:
    """Whether each decorator is a plain closure over the function that it wraps."""
    inner = getattr(function, "__wrapped__", None)
    return isinstance(function, FunctionType) and (
        inner is None or (any(_holds(cell, inner) for cell in function.__closure__ or ()) and _can_be_copied(inner))
    )


@cache
def _calls_global(code: Any) -> bool:
    return {step.opname for step in dis.get_instructions(code) if step.argval == NAME} == {"LOAD_GLOBAL"}


def find(module: nn.Module) -> Swap | str | None:
    forward = inspect.unwrap(type(module).forward)
    if not (isinstance(forward, FunctionType) and _calls_global(forward.__code__)):
        return None
    if not _can_be_copied(type(module).forward):
        return "its forward has a decorator that is not a plain closure"
    theirs = forward.__globals__[NAME]
    for channels_each in (1, 2):
        q, k = probe.normal(2, 3, 5, 16), probe.normal(2, 1, 5, 16)
        whole, part = ([q, k, *probe.normal(2, 2, 5, width // channels_each)] for width in (16, 8))
        for interleaved in (False, True):
            ours = _replacement(theirs, interleaved, channels_each)
            if probe.agree(ours, theirs, *whole) and (
                not probe.attempt(theirs, part) or probe.agree(ours, theirs, *part)
            ):
                return Swap("rotary", "rotary_emb_qk", (interleaved, channels_each))
    return f"its {NAME} is not a rotation that rotary_emb_qk does"
