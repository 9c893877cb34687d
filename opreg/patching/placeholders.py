"""What a model gets in place of its cached keys, values and mask, while a decode step is captured in a CUDA graph.

Their lengths grow with each replay, and only the GPU knows them. A routed attention passes them to `paged_attention`.
Any other use would freeze a length, or read rows that are not yet written, so it ends the capture.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from opreg.patching.layouts import Layout


class PlaceholderUsed(BaseException):
    """The model needs the real tensor. This is no `Exception`, so that the model's own code does not swallow it."""


class _Length:
    """The entry of a placeholder's shape that counts the keys."""

    def _refuse(self, *others: object) -> NoReturn:
        raise PlaceholderUsed("it reads the number of cached keys on the host")

    __index__ = __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __truediv__ = __mod__ = _refuse


class Placeholder(Tensor):
    """A tensor that tells only its dtype, its device and those of its sizes that do not grow."""

    hidden: Tensor
    layout_of_keys: Layout | None
    _role: str
    _shape: tuple[object, ...]

    @staticmethod
    def of(real: Tensor, role: str, growing: int, layout: Layout | None = None) -> "Placeholder":
        """A placeholder for `real`, whose dimension `growing` counts the keys. `role` names it in messages."""
        placeholder: Any = real.as_subclass(Placeholder)
        shape = (*real.shape[:growing], _Length(), *real.shape[growing + 1 :])
        vars(placeholder).update(hidden=real, layout_of_keys=layout, _role=role, _shape=shape)
        return placeholder

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self._role})"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(getattr(function, "__self__", function), "__name__", None) or function.__name__
        if args and isinstance(first := args[0], Placeholder):
            if name in ("shape", "size"):
                dims = (*args[1:], *(kwargs or {}).values())
                return first._shape[dims[0]] if dims else first._shape
            if name in ("dtype", "device", "is_cuda", "ndim", "dim", "requires_grad"):
                return function(first.hidden)
            if name == "contiguous" or (name == "to" and first.hidden.to(*args[1:], **kwargs or {}) is first.hidden):
                return first
        raise PlaceholderUsed(f"it calls `{function.__name__}` on its cache or its mask, outside a routed attention")


def mask_placeholder(batch: int, device: torch.device) -> Placeholder:
    """transformers hands a mask of four dimensions on to the layers, and builds none of its own."""
    return Placeholder.of(torch.empty(batch, 1, 1, 0, dtype=torch.bool, device=device), "mask", 3)


def layout_for(key: Placeholder, value: Placeholder, mask: object, window: object) -> Layout | None:
    """The layout of a layer's cache, if an attention got it whole. `window` is the one that the call names, if any."""
    layout = key.layout_of_keys
    is_whole = value.layout_of_keys is layout and isinstance(mask, Placeholder)
    return layout if is_whole and layout and window in (None, layout.window) else None
