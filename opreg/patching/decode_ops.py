"""Running a decode step's linear layers on `fused_linear`, together with the gates and additions around them.

A step that a graph replays is bound by its weights, plus a microsecond or two for each launch. So while the model's own
forward is captured, the first of q, k and v computes all three, and a layer waits for the residual that is added to it.
Quantised layers get the same. A guess about what comes next can cost time, but it cannot change a result.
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
from opreg.core.spec import autocast_dtype
from opreg.nn.quantization.operands import Operands, quantized_forward
from opreg.patching.deferred import Deferred, computed
from opreg.patching.hooks import is_quantized, plain_operands
from opreg.problems.quantization import format_of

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
    x = weight.new_empty(batch, weight.shape[1])
    if autocast_dtype(x) not in (None, weight.dtype):
        return False
    return ops.fused_linear.explain(x, weight).backend not in (None, "torch")


def _key(layer: Any) -> int:
    """What the mode knows a layer by. It sees only the weight of a dense one."""
    return id(layer if is_quantized(layer) else layer._parameters.get("weight"))


def _sibling_layers(modules: Iterable[nn.Module]) -> dict[int, list[Any]]:
    """The layers that are likely to get the same input, by each one's key."""
    found: dict[int, list[Any]] = {}
    for module in modules:
        if SIBLINGS[0] in module._modules:
            layers: list[Any] = [module._modules.get(name) for name in SIBLINGS]
            layers = [getattr(layer, "base_layer", layer) for layer in layers]  # under LoRA
            if all(isinstance(layer, nn.Linear) for layer in layers):
                found |= dict.fromkeys(map(_key, layers), layers)
    return found


def _fits(x: Tensor, operands: Operands) -> bool:
    """Whether `fused_linear` computes what the layer's own call would."""
    weight, bias, scale, _ = operands
    if type(x) not in (Tensor, Deferred) or type(weight) not in PLAIN:
        return False
    has_usual_bias = bias is None or (type(bias) in PLAIN and (bias.dtype, bias.shape) == (x.dtype, weight.shape[:1]))
    if scale is not None and (format := format_of(weight.dtype)):
        return has_usual_bias and format.unpacked_shape(weight)[1:] == x.shape[-1:]
    return has_usual_bias and (weight.dtype, weight.shape[1:]) == (x.dtype, x.shape[-1:])


def _joined(x: Tensor, layers: Sequence[Any]) -> "partial[Tensor] | None":
    """One call of `fused_linear` for all the layers, if they are plain and stored alike."""
    each = [operands for layer in layers if (operands := plain_operands(layer)) and _fits(x, operands)]
    formats = {(weight.dtype, None if scale is None else scale.dtype, block) for weight, _, scale, block in each}
    if len(each) != len(layers) or len(formats) != 1:
        return None
    weights, biases, scales, blocks = map(list, zip(*each))
    scale = None if scales[0] is None else scales
    return partial(ops.fused_linear, computed(x), weights, biases, scale=scale, block=blocks[0])


def _gated(x: Tensor, layers: Sequence[Any], gate: str) -> Tensor | None:
    call = _joined(x, layers)
    return call(gate=gate) if call else None


def _writes(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = function.__name__.partition(".")[0]  # an operator's name ends in its overload's
    in_place = name.startswith(_IN_PLACE_OPERATORS) or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


class DecodeOps(TorchFunctionMode):
    def __init__(self, modules: Iterable[nn.Module], embedding: Tensor) -> None:
        super().__init__()
        self._dtype, self._width, self._siblings = embedding.dtype, embedding.shape[1], _sibling_layers(modules)
        self._deferred: list[ref[Deferred]] = []
        self._ahead: dict[int, tuple[Tensor, Tensor | None, Tensor]] = {}  # by a layer's key: x, the bias, the result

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
        if function is quantized_forward or (function is F.linear and len(args) == 3):
            x, operands = args[0], Operands(*args[1:]) if function is F.linear else args[1].operands()
            if _fits(x, operands) and x.dtype == self._dtype:
                return self._linear(x, id(args[1]), operands)
        elif function in _ADDITIONS and len(args) == 2 and not kwargs:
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

    def _linear(self, x: Tensor, key: int, operands: Operands) -> Tensor:
        layers = None if key in self._ahead else self._siblings.get(key)
        if layers and (call := _joined(x, layers)):
            _, weights, biases = call.args
            results = call().split_with_sizes([weight.shape[0] for weight in weights], -1)
            self._ahead = {_key(layer): (x, own_bias, y) for layer, own_bias, y in zip(layers, biases, results)}
        (weight, bias, scale, block), ahead = operands, self._ahead.pop(key, None)
        if ahead and ahead[0] is x and ahead[1] is bias:
            return ahead[2]
        call = partial(ops.fused_linear, computed(x), weight, bias, scale=scale, block=block)
        if weight.shape[0] != self._width:  # so it cannot be added to the residual stream
            return call()
        self._deferred.append(ref(deferred := Deferred.of(call, (*x.shape[:-1], self._width), x)))
        return deferred

    def gated(self, x: Tensor, layers: Sequence[Any], gate: str) -> Tensor | None:
        """The gate of an MLP, from its input and its one or two first layers. None if those must be called."""
        # That runs outside this mode, which sees each read of a shape, and would take the fallback's own `F.linear`.
        return handle_torch_function(_gated, (), x, layers, gate)
