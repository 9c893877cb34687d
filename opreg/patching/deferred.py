"""A tensor whose computation waits for its first use, so that the use can fuse it into its own launch."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_METADATA = frozenset({"shape", "size", "ndim", "dim", "dtype", "device", "is_cuda", "requires_grad"})


class Deferred(Tensor):
    """The result of `call`, which runs when any torch function needs the values. It has no memory of its own."""

    call: "partial[Tensor]"

    @staticmethod
    def of(call: "partial[Tensor]", shape: Sequence[int], like: Tensor) -> "Deferred":
        deferred: Any = Tensor._make_wrapper_subclass(Deferred, shape, dtype=like.dtype, device=like.device)
        deferred.call = call
        return deferred

    @cached_property
    def value(self) -> Tensor:
        return self.call()

    @property
    def is_pending(self) -> bool:
        return "value" not in vars(self)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(getattr(function, "__self__", function), "__name__", None) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Deferred, computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def computed(x: Tensor) -> Tensor:
    return x.value if isinstance(x, Deferred) else x
