"""Running a decode step's linear layers on `fused_linear`, together with the gates and additions around them.

A step that a graph replays is bound by its weights, plus a microsecond or two for each launch. So while the model's own
forward is captured, the first of q, k and v computes all three, and a layer waits for the residual that is added to it.
A guess about what comes next can cost time, but it cannot change a result.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import get_ident
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from opreg import ops
from opreg.core.call import PLAIN
from opreg.patching.deferred import Deferred, computed
from opreg.patching.hooks import is_plain_linear

SIBLINGS = ("q_proj", "k_proj", "v_proj")
_ADDITIONS = (Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add)
_IN_PLACE_OPERATORS = ("__i", "__set")  # as in `__iadd__` and `__setitem__`

_active: dict[int, "DecodeOps"] = {}  # by the thread that is inside each


def current() -> "DecodeOps | None":
    """The context that this thread is in. Dynamo can trace the test for an empty dictionary, but not a thread-local."""
    return _active.get(get_ident()) if _active else None


def decode_ops(modules: Sequence[nn.Module], batch: int) -> AbstractContextManager[object]:
    """The context for a forward of `modules` on one token in each row. They must not launch kernels unseen by torch."""
    tables = [module.weight for module in modules if isinstance(module, nn.Embedding)]
    if tables and type(tables[0]) in PLAIN and has_kernel(tables[0], batch):
        return DecodeOps(modules, tables[0])
    return nullcontext()


def has_kernel(weight: Tensor, batch: int) -> bool:
    """Whether layers like this one get a kernel. The fallback would take more launches than the model's own code."""
    x, device = weight.new_empty(batch, weight.shape[1]), weight.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != weight.dtype:
        return False
    return ops.fused_linear.explain(x, weight).backend not in (None, "torch")


def _sibling_layers(modules: Iterable[nn.Module]) -> dict[int, list[Any]]:
    """The layers that are likely to get the same input, by the id of each one's weight."""
    found: dict[int, list[Any]] = {}
    for module in modules:
        if SIBLINGS[0] in module._modules:
            layers: list[Any] = [module._modules.get(name) for name in SIBLINGS]
            layers = [getattr(layer, "base_layer", layer) for layer in layers]  # under LoRA
            if all(isinstance(layer, nn.Linear) and is_plain_linear(layer) for layer in layers):
                found |= {id(layer.weight): layers for layer in layers}
    return found


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if type(x) not in (Tensor, Deferred) or type(weight) not in PLAIN or weight.shape[1:] != x.shape[-1:]:
        return False
    has_usual_bias = bias is None or (type(bias) in PLAIN and (bias.dtype, bias.shape) == (x.dtype, weight.shape[:1]))
    return weight.dtype == x.dtype and has_usual_bias


def _writes(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = function.__name__.partition(".")[0]  # an operator's name ends in its overload's
    in_place = name.startswith(_IN_PLACE_OPERATORS) or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


class DecodeOps(TorchFunctionMode):
    def __init__(self, modules: Iterable[nn.Module], embedding: Tensor) -> None:
        super().__init__()
        self._dtype, self._width, self._siblings = embedding.dtype, embedding.shape[1], _sibling_layers(modules)
        self._deferred: list[ref[Deferred]] = []
        self._ahead: dict[int, tuple[Tensor, Tensor | None, Tensor]] = {}  # by a weight's id: x, the bias, the result

    def __enter__(self) -> "DecodeOps":
        _active[get_ident()] = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        del _active[get_ident()]
        self._deferred, self._ahead = [], {}
        super().__exit__(*error)

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.linear and len(args) == 3 and _fits(*args) and args[0].dtype == self._dtype:
            return self._linear(*args)
        if function in _ADDITIONS and len(args) == 2 and not kwargs:
            for y, residual in (args, args[::-1]):
                is_pending = isinstance(y, Deferred) and y.is_pending and type(residual) in (Tensor, Deferred)
                if is_pending and (residual.shape, residual.dtype) == (y.shape, y.dtype):
                    return y.call(residual=computed(residual))
        elif _writes(function, kwargs):
            self._before_write()
        return function(*args, **kwargs)

    def _before_write(self) -> None:
        """The write may change an input of whatever is deferred, or of whatever was computed ahead."""
        for reference in self._deferred:
            if (deferred := reference()) is not None:
                computed(deferred)
        self._deferred, self._ahead = [], {}

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layers = None if id(weight) in self._ahead else self._siblings.get(id(weight))
        if layers and all(_fits(x, layer.weight, layer.bias) for layer in layers):
            weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
            results = ops.fused_linear(computed(x), weights, biases).split_with_sizes([len(one) for one in weights], -1)
            self._ahead = {id(one): (x, own_bias, y) for one, own_bias, y in zip(weights, biases, results)}
        ahead = self._ahead.pop(id(weight), None)
        if ahead and ahead[0] is x and ahead[1] is bias:
            return ahead[2]
        call = partial(ops.fused_linear, computed(x), weight, bias)
        if len(weight) != self._width:  # so it cannot be added to the residual stream
            return call()
        self._deferred.append(ref(deferred := Deferred.of(call, (*x.shape[:-1], self._width), x)))
        return deferred

    def gated(self, x: Tensor, layers: Sequence[Any], gate: str) -> Tensor | None:
        """The gate of an MLP, from its input and its one or two first layers. None if those must be called."""
        if not all(is_plain_linear(layer) and _fits(x, layer.weight, layer.bias) for layer in layers):
            return None
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        # That runs the op outside this mode, where its fallback's own `F.linear` is torch's.
        return handle_torch_function(ops.fused_linear, (), computed(x), weights, biases, gate=gate)
