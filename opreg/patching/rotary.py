"""The swap for rotary embedding: a replacement for the function that an attention's forward calls."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from opreg import ops
from opreg.patching import probe
from opreg.patching.audit import ARITHMETIC, check_operations
from opreg.patching.bypass import unfused
from opreg.patching.call_sites import calls_of
from opreg.patching.classes import stock_class
from opreg.patching.guards import Guard, Refusal
from opreg.patching.hooks import is_watched
from opreg.patching.renaming import can_be_copied, is_only_a_global

NAME = "apply_rotary_pos_emb"
_ANY_ROTATION = re.compile(r"apply_\w*(rotary|rope)")
_OPERATIONS = ARITHMETIC | {
    *("shape", "size", "ndim", "dim", "getitem", "chunk", "split", "unbind", "cat", "stack", "repeat_interleave"),
    *("unsqueeze", "flatten", "view", "reshape", "transpose", "expand"),
}


class Rotation(NamedTuple):
    options: tuple[Any, ...]  # of `replacement`
    guard: Callable[[Any], bool]


def replacement(
    scope: dict[str, Any], interleaved: bool, channels_each: int, layout: str = "bhsd", keywords: Any = ()
) -> Callable[..., Any]:
    """What runs in place of the function NAME of `scope`, for calls with these keyword arguments.

    An entry of the table serves `channels_each` channels.
    """
    expected = dict(keywords)

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs != expected or q.ndim != 4 or cos.ndim != 3 or q.dtype != k.dtype:
            return scope[NAME](q, k, cos, sin, *args, **kwargs)
        rotary_dim = channels_each * cos.size(2)
        return unfused(ops.rotary_emb_qk, q, k, cos, sin, interleaved, layout=layout, rotary_dim=rotary_dim)

    return rotate


def find(module: nn.Module) -> Rotation | None:
    cls = stock_class(module)
    forward = inspect.unwrap(cls.forward)
    names = [*filter(_ANY_ROTATION.search, forward.__code__.co_names)] if isinstance(forward, FunctionType) else []
    if not names:
        return None
    sites = calls_of(NAME, forward.__code__) if is_only_a_global(NAME, forward.__code__) else []
    if sites is None:
        raise Refusal("the source of its forward cannot be read")
    reached = [site.is_reached(module) for site in sites]
    if True not in reached:
        if None in reached:
            raise Refusal("whether it rotates depends on what its caller passes")
        if sites and names == [NAME]:
            raise Refusal("it is set not to rotate")
        other = next((name for name in names if name != NAME), "a function of its own")
        raise Refusal(f"it rotates with {other}, not with its file's {NAME}")
    if not can_be_copied(cls.forward):
        raise Refusal("its forward has a decorator that is not a plain closure")
    keywords = sites[reached.index(True)].keywords(4)
    if keywords is None:
        raise Refusal(f"it does not pass {NAME} just q, k, cos, sin and constants")
    guard = Guard()
    guard.pin_global(forward, NAME)
    if isinstance(theirs := forward.__globals__[NAME], nn.Module):  # the `kernels` package makes it one
        if is_watched(theirs):
            raise Refusal(f"its {NAME} is hooked")
        guard.require(f"not {guard.constant(is_watched)}({guard.constant(theirs)})")
        for cell in type(theirs).forward.__closure__ or ():  # holds the modeling file's own function
            guard.pin_reads(cell.cell_contents)
    return Rotation(_options(forward.__globals__, keywords), guard.build(module))


def _options(scope: dict[str, Any], keywords: Any) -> tuple[Any, ...]:
    """The options with which `replacement` does what the function NAME of `scope` does."""
    theirs = partial(scope[NAME], **dict(keywords))
    for layout, channels_each in (("bhsd", 1), ("bhsd", 2), ("bshd", 1), ("bshd", 2)):
        q, k = (probe.normal(2, heads, 5, 16).transpose(1, layout.index("h")) for heads in (3, 1))
        whole, part = ([q, k, *probe.normal(2, 2, 5, width // channels_each)] for width in (16, 8))
        for interleaved in (False, True):
            unusual = (layout, keywords) if keywords or layout != "bhsd" else ()
            options: tuple[Any, ...] = (interleaved, channels_each, *unusual)
            ours = partial(replacement(scope, *options), **dict(keywords))
            # Many functions cannot take a table for part of each head, and then no model gives them one.
            cases = [whole, part] if probe.attempt(theirs, part) else [whole]
            if all(probe.agree(ours, theirs, *case) for case in cases):
                for case in cases:
                    check_operations(lambda training, *inputs: theirs(*inputs), case, _OPERATIONS)
                return options
    raise Refusal(f"its {NAME} is not a rotation that rotary_emb_qk does")
