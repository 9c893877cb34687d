"""A backend-dispatch op registry for PyTorch: one call, the fastest correct kernel for this machine."""

from opreg import nn, ops, sharding
from opreg.accelerator import Accelerator, get_accelerator
from opreg.contract import Gradient
from opreg.errors import FallbackWarning, UnsupportedError
from opreg.patching import PatchReport, patch, unpatch
from opreg.preference import use_backend
from opreg.registry import Op, define, get_op, list_ops

__version__ = "0.1.0.dev0"

__all__ = [
    "Accelerator",
    "FallbackWarning",
    "Gradient",
    "Op",
    "PatchReport",
    "UnsupportedError",
    "define",
    "get_accelerator",
    "get_op",
    "list_ops",
    "nn",
    "ops",
    "patch",
    "sharding",
    "unpatch",
    "use_backend",
]
