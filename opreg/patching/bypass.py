"""Calling code that has nothing to fuse, past the mode in which a decode step is captured."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.overrides import handle_torch_function

from opreg.patching import decode_ops
from opreg.patching.deferred import computed

T = TypeVar("T")


def unfused(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`, which must write to none of the model's activations.

    The mode sees even each read of a shape or a pointer, and an op makes dozens. So they would double a capture's time.
    """
    if decode_ops.current() is None:
        return function(*args, **kwargs)
    return handle_torch_function(function, (), *map(computed, args), **kwargs)
