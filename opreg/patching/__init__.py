"""`patch` and `unpatch`: opreg's ops inside a transformers model, one instance at a time."""

from collections import Counter
from typing import NamedTuple

from torch import nn

from opreg.patching import classes, layers, loss, rotary
from opreg.patching.classes import Swap
from opreg.patching.probe import probing

# Each returns a swap, a reason to leave the module alone, or None for a module that is not of its kind.
_FINDERS = (layers.find_norm, layers.find_gated_mlp, layers.find_gelu, rotary.find)


class PatchReport(NamedTuple):
    """What `patch` did. Both parts are by the module's name, and the model's own is ""."""

    swapped: dict[str, str]  # the op that each now calls
    left: dict[str, str]  # the reason
    classes: dict[str, str]

    def __repr__(self) -> str:
        rows = [
            (verdict, f"{count} x {name}", text)
            for verdict, part in (("swapped", self.swapped), ("left", self.left))
            for (name, text), count in Counter((self.classes[key], text) for key, text in part.items()).items()
        ]
        width = max((len(row[1]) for row in rows), default=0)
        return "\n".join(f"{verdict:7}  {what:{width}}  {text}" for verdict, what, text in rows) or "nothing to swap"


def patch(model: nn.Module, *, fused_loss: bool = False) -> PatchReport:
    """Run `model`'s rotary embedding, RMS norms, gated MLPs, GELUs and loss on opreg's ops. Other models are untouched.

    Each module is first compared with its replacement on small CPU tensors, and left alone if they differ. With
    `fused_loss`, a call with labels in training mode never holds all the logits, and its output has none.
    """
    _check_model("patch", model)
    if not isinstance(fused_loss, bool):
        raise TypeError(f"patch: fused_loss must be True or False, but got {type(fused_loss).__name__}")
    report, swaps, fused_away = PatchReport({}, {}, {}), [], set[nn.Module]()
    with probing():
        for name, module in model.named_modules():
            swap, reason = (None, None) if module in fused_away else _examine(module, fused_loss)
            if swap:
                swaps.append((module, swap))
                report.swapped[name] = swap.op
                fused_away.update(module.children() if swap.kind == "gated_mlp" else ())
            if reason:
                report.left[name] = reason
            if swap or reason:
                report.classes[name] = type(module).__name__
    if fused_loss and "linear_cross_entropy" not in report.swapped.values() and "" not in report.left:
        report.left[""], report.classes[""] = "fused_loss needs a causal language model's head", type(model).__name__
    for module, swap in swaps:
        classes.apply(module, swap)
    return report


def _examine(module: nn.Module, fused_loss: bool) -> tuple[Swap | None, str | None]:
    if loss.has_head(module):
        return loss.find(module, fused_loss)
    found = classes.swap_of(module) or next(filter(None, (find(module) for find in _FINDERS)), None)
    if isinstance(found, Swap) and classes.has_foreign_forward(module):
        found = "something else has replaced its forward"
    return (found, None) if isinstance(found, Swap) else (None, found)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    _check_model("unpatch", model)
    patched = {name: module for name, module in model.named_modules() if classes.swap_of(module)}
    for name, module in patched.items():
        if not classes.is_outermost(module):
            raise RuntimeError(
                f"unpatch: {name or 'the model'} became a {type(module).__name__} after it was patched. Undo that first"
            )
    for module in patched.values():
        classes.apply(module, None)


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, but got {type(model).__name__}")
