"""What the swapped forwards of the router and of the experts share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opreg.backends.torch import cast
from opreg.core.call import PLAIN
from opreg.patching import decode_ops
from opreg.patching.deferred import Deferred
from opreg.patching.guards import Refusal
from opreg.problems.quantization import FLOATING_DTYPES
from opreg.sharding import is_dtensor


def check_weights(module: nn.Module) -> None:
    """Refuse quantised weights. DTensors pass, because FSDP makes them whole for each call."""
    for name, weight in module.named_parameters(recurse=False):
        if type(weight) not in PLAIN and not is_dtensor(weight):
            raise Refusal(f"its `{name}` is a {type(weight).__name__}")
        if weight.dtype not in FLOATING_DTYPES:
            raise Refusal(f"its `{name}` is quantised to {weight.dtype}")


def plain_tensors(module: Any, names: Sequence[str]) -> list[Tensor] | None:
    """The module's tensors of these names as they are in this call, or None if one is not an ordinary tensor."""
    # `Module.__getattr__` is slow, but only it finds a parametrized weight, as under LoRA.
    tensors = [module._parameters[name] if name in module._parameters else getattr(module, name) for name in names]
    return tensors if all(type(tensor) in PLAIN for tensor in tensors) else None


def in_order(names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """A call's arguments, if it has exactly the parameters `names`."""
    if len(args) + len(kwargs) != len(names) or not all(name in kwargs for name in names[len(args) :]):
        return None
    return (*args, *[kwargs[name] for name in names[len(args) :]])


def lazy_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. In a captured decode step it waits for a use, and takes no launch if there is none."""
    if x.dtype == dtype or decode_ops.current() is None:
        return cast(x, dtype)
    return Deferred.of(partial(cast, x, dtype), x.shape, x.new_empty(0, dtype=dtype))


def before_cast(x: Tensor) -> Tensor:
    """What `lazy_cast` was given, if nothing has used its result `x`, which might have changed that. Otherwise `x`."""
    return x.call.args[0] if isinstance(x, Deferred) and x.is_pending and x.call.func is cast else x
