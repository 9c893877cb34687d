"""A backend-dispatch op registry for PyTorch: one call, the fastest correct kernel for this machine."""

from importlib import import_module
from typing import TYPE_CHECKING

from opreg import ops, sharding
from opreg.accelerator import Accelerator, get_accelerator
from opreg.core.preference import use_backend
from opreg.core.problem import Gradient, Problem
from opreg.errors import FallbackWarning, MismatchError, ProfileWarning, UnsupportedError
from opreg.registry import Op, define, get_op, list_ops
from opreg.tools.trace import Trace, trace
from opreg.tools.verify import verify

if TYPE_CHECKING:
    from opreg import nn
    from opreg.patching import PatchReport, patch, unpatch

__version__ = "0.2.0"

__all__ = [
    "Accelerator",
    "FallbackWarning",
    "Gradient",
    "MismatchError",
    "Op",
    "PatchReport",
    "Problem",
    "ProfileWarning",
    "Trace",
    "UnsupportedError",
    "define",
    "get_accelerator",
    "get_op",
    "list_ops",
    "nn",
    "ops",
    "patch",
    "sharding",
    "trace",
    "unpatch",
    "use_backend",
    "verify",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    """Import `nn` and `patching` when they are first asked for. Many programs need neither."""
    if name not in __all__:
        raise AttributeError(f"module 'opreg' has no attribute {name!r}")
    return import_module("opreg.nn") if name == "nn" else getattr(import_module("opreg.patching"), name)
