"""A module is patched by giving that one instance a subclass of the same name.

Its parameters, children and hooks stay as they are, and so does everything that goes by a class's name.
"""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from opreg.dispatch.call import PLAIN

# For each kind of swap: from the original class and the swap's options to the subclass's attributes.
KINDS: dict[str, Callable[..., dict[str, Any]]] = {}


class Swap(NamedTuple):
    """A pickled model stores these, so a later version must still take the kinds and options of an earlier one."""

    kind: str
    op: str
    options: tuple[Any, ...] = ()


def kind(attributes: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    KINDS[attributes.__name__] = attributes
    return attributes


@cache
def subclass(original: type, swap: Swap) -> type:
    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        return restore, (original, *swap), self.__getstate__()

    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    ours = {"_opreg_swap": swap, "_opreg_original": original, "__reduce_ex__": __reduce_ex__}
    return type(original)(
        original.__name__, (original,), names | ours | KINDS[swap.kind](original, swap.op, *swap.options)
    )


def restore(original: type, *swap: Any) -> Any:
    """An empty patched module, for pickle and deepcopy to fill."""
    return object.__new__(subclass(original, Swap(*swap)))


def swap_of(module: nn.Module) -> Swap | None:
    return getattr(type(module), "_opreg_swap", None)


def is_outermost(module: nn.Module) -> bool:
    """FSDP and parametrizations also change a module's class."""
    return "_opreg_swap" in vars(type(module))


def original_of(module: nn.Module) -> Any:
    return getattr(type(module), "_opreg_original") if is_outermost(module) else type(module)  # noqa: B009


def _forward_slot(module: nn.Module) -> str:
    """accelerate's hooks keep the bound method in one attribute, and leave it in the other when they go."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def has_foreign_forward(module: nn.Module) -> bool:
    forward = getattr(module, _forward_slot(module))
    return getattr(forward, "__func__", None) is not type(module).forward


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain_linear(module: Any) -> bool:
    """Whether its weight is all there is to it. LoRA, quantisation and offloading live in a call to it."""
    plain = type(module) is nn.Linear and type(module.weight) in PLAIN
    return plain and not has_hooks(module) and "forward" not in vars(module)


def apply(module: nn.Module, swap: Swap | None) -> None:
    if swap == swap_of(module):
        return
    slot = _forward_slot(module)
    bound = slot in vars(module) and not has_foreign_forward(module)
    module.__class__ = subclass(original_of(module), swap) if swap else original_of(module)
    if bound:
        vars(module)[slot] = MethodType(type(module).forward, module)
