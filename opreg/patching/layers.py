"""Swaps for RMS norms, gated MLPs and GELUs.

Generation is bound by the host, so each forward reads `_parameters` and `_modules` itself: `Module.__getattr__` would
cost as much as the op's own dispatch.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opreg import ops
from opreg.dispatch.library import LARGE_CALL
from opreg.ops.mlp import gated_linear
from opreg.patching import probe
from opreg.patching.classes import Swap, has_foreign_forward, has_hooks, is_plain_linear, kind, subclass

ONE_KERNEL = "it is a single kernel already"


def _matches(module: nn.Module, swap: Swap, parts: Callable[..., dict[str, Any]], *inputs: Tensor) -> bool:
    """Whether the swap changes nothing, in either mode. The inputs after the first become the module's `parts`."""

    def run(cls: type, training: bool) -> Callable[..., Any]:
        return lambda x, *rest: probe.stand_in(module, cls, training, **parts(*rest))(x)

    theirs: Any = type(module)
    ours = subclass(theirs, swap)
    return all(probe.agree(run(ours, training), run(theirs, training), *inputs) for training in (False, True))


def _like(original: Any, forward: Any) -> dict[str, Any]:
    """A caller may pass the input by the name that the original gives it."""
    name, names = list(inspect.signature(original.forward).parameters)[1], forward.__code__.co_varnames
    if name not in names:
        forward.__code__ = forward.__code__.replace(co_varnames=(names[0], name, *names[2:]))
    return {"forward": forward}


@kind
def norm(original: Any, op: str, eps: str, offset: float, widens: bool, narrows: bool) -> dict[str, Any]:
    """The last two say whether the result takes the dtype of a wider weight, and of a narrower one."""

    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self._parameters.get("weight")
        weight = self.weight if weight is None else weight  # FSDP and DataParallel make it a plain attribute
        y = ops.rms_norm(x, weight, getattr(self, eps), weight_offset=offset)
        if x.dtype != weight.dtype and (widens if weight.element_size() > x.element_size() else narrows):
            return y.to(weight.dtype)
        return y

    return _like(original, forward)


def find_norm(module: nn.Module) -> Swap | str | None:
    if "norm" not in type(module).__name__.lower() or any(module.children()):
        return None
    if type(module).__module__.startswith("torch."):
        return ONE_KERNEL if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) else None
    weights = [(name, weight.ndim) for name, weight in module.named_parameters()]
    if weights != [("weight", 1)] or any(True for _ in module.buffers()) or not probe.takes_one_argument(module):
        return "it is not a function of one input and one weight vector"
    width = module.get_parameter("weight").numel() or 8  # a sharded weight may be empty
    x, weight = probe.rows(width), probe.normal(width)

    def follows(x: Tensor, weight: Tensor) -> bool:
        found = probe.attempt(lambda x, w: probe.stand_in(module, type(module), weight=w)(x), (x, weight))
        return found is not None and found[0].dtype == weight.dtype

    dtypes = follows(x.bfloat16(), weight), follows(x, weight.bfloat16())
    for eps in [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]:
        for offset in (0.0, 1.0):
            swap = Swap("norm", "rms_norm", (eps, offset, *dtypes))
            if _matches(module, swap, lambda weight: {"weight": weight}, x, weight):
                return swap
    return "its results are not those of rms_norm"


@kind
def gated_mlp(original: Any, op: str, packed: bool, act: str, act_class: str, tanh: bool) -> dict[str, Any]:
    approximate = "tanh" if tanh else None
    gated, options = getattr(ops, op), {"approximate": approximate} if tanh else {}

    def forward(self: Any, x: Tensor) -> Tensor:
        parts = self._modules
        if type(parts.get(act)).__name__ != act_class or has_hooks(parts[act]):
            return original.forward(self, x)
        gate, up = (parts["gate_up_proj"](x), None) if packed else (parts["gate_proj"](x), parts["up_proj"](x))
        down = parts["down_proj"]
        if up is not None and gate.dtype != up.dtype:
            return down(parts[act](gate) * up)
        if gate.requires_grad and _repays_recomputing(gate, down):
            return gated_linear(gate, up, down.weight, op, approximate)
        return down(gated(gate, up, **options))

    return _like(original, forward)


def _repays_recomputing(gate: Tensor, down: Any) -> bool:
    """A compiler decides that for itself, and in a small step the host's time counts for more."""
    eager = gate.is_cuda and not torch.compiler.is_compiling() and type(gate) is Tensor
    return (
        eager
        and gate.numel() >= LARGE_CALL
        and is_plain_linear(down)
        and down.bias is None
        and down.weight.requires_grad
    )


def find_gated_mlp(module: nn.Module) -> Swap | str | None:
    children = dict(module.named_children())
    packed = "gate_up_proj" in children
    linear = {"down_proj", *(("gate_up_proj",) if packed else ("gate_proj", "up_proj"))}
    if not linear <= set(children):
        return None
    others = [name for name in children if name not in linear]
    if len(others) != 1 or any(True for _ in children[others[0]].parameters()) or not probe.takes_one_argument(module):
        return "it has more to it than three projections and an activation"
    name, act = others[0], children[others[0]]
    if has_hooks(act) or has_foreign_forward(act):
        return "its activation is hooked"

    def parts(gate: Tensor, up: Tensor, down: Tensor) -> dict[str, Any]:
        weights = {"gate_proj": gate, "up_proj": up, "gate_up_proj": torch.cat((gate, up)), "down_proj": down}
        return {name: _Bare(act), **{key: lambda x, w=weights[key]: x @ w.T for key in linear}}

    inputs = probe.rows(8), probe.normal(16, 8) / 2, probe.normal(16, 8), probe.normal(8, 16)
    for op, tanh in (("silu_and_mul", False), ("gelu_and_mul", True), ("gelu_and_mul", False)):
        # The probe must not take the way out for another activation, so it names the wrapper's class.
        if _matches(module, Swap("gated_mlp", op, (packed, name, _Bare.__name__, tanh)), parts, *inputs):
            return Swap("gated_mlp", op, (packed, name, type(act).__name__, tanh))
    return "its results are not those of a SiLU or GELU gate"


class _Bare(nn.Module):
    """A module's own forward, without accelerate's hook, which would move the probe to another device."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.forward = probe.stand_in(module, type(module))  # type: ignore[method-assign]


@kind
def gelu(original: Any, op: str) -> dict[str, Any]:
    function = getattr(ops, op)

    def forward(self: Any, x: Tensor) -> Tensor:
        return function(x)

    return _like(original, forward)


def find_gelu(module: nn.Module) -> Swap | str | None:
    if "gelu" not in type(module).__name__.lower() or module.state_dict() or not probe.takes_one_argument(module):
        return None
    x = torch.linspace(-8, 8, 4096, dtype=torch.float32)
    theirs = probe.stand_in(module, type(module))
    rounded = probe.attempt(theirs, [x.bfloat16()])
    for op in ("gelu_new", "gelu_fast"):
        swap = Swap("gelu", op)
        if (
            rounded
            and torch.equal(rounded[0], getattr(ops, op)(x.bfloat16()))
            and _matches(module, swap, dict, probe.rows(64))
        ):
            return swap
    builtin = rounded and any(torch.equal(rounded[0], nn.GELU(form)(x.bfloat16())) for form in ("none", "tanh"))
    return ONE_KERNEL if builtin else "its results are not those of gelu_new or gelu_fast"
