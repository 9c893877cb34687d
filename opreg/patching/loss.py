"""The swap for a causal language model's loss, plain or fused with the model's head."""

import ast
import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import nn

from opreg.patching import probe
from opreg.patching.call_sites import calls_of
from opreg.patching.classes import Match, Swap, has_foreign_forward, kind, stock_class, swap_of
from opreg.patching.dry_run import forward_obstacle
from opreg.patching.fusion import head_obstacle, run_fused, warn_unfused, weight_obstacle
from opreg.patching.generation import generation
from opreg.patching.guards import Guard, Refusal
from opreg.patching.next_token import causal_lm_loss
from opreg.sharding import is_dtensor

PLAIN_LOSS = Swap("loss", "cross_entropy")
OTHER_LOSS = "its loss_function is not the usual one for the next token"
REPLACED = "something else has replaced its forward"


def has_head(module: Any) -> bool:
    return (
        isinstance(getattr(type(module), "loss_function", None), property)
        and module.get_output_embeddings() is not None
    )


def without_labels(model: nn.Module) -> list[nn.Module]:
    """The language models within this one that its forward calls without labels, to compute a loss of its own."""
    code, found = inspect.unwrap(stock_class(model).forward).__code__, []
    for name, child in model.named_children():
        sites = calls_of(f"self.{name}", code) if has_head(child) else None
        if sites and not any("labels" in ast.unparse(site.call) for site in sites):
            found.append(child)
    return found


def _calls_loss_function(model: nn.Module) -> bool:
    """Whether the model's forward names `loss_function`, or leaves that to a base class's forward which does."""
    for cls in stock_class(model).__mro__:
        if "forward" in vars(cls):
            names = inspect.unwrap(cls.forward).__code__.co_names
            if "loss_function" in names or "forward" not in names:
                return "loss_function" in names
    return False


def find(model: Any) -> Match | None:
    """The swap that the model has, or else the plain one."""
    if not has_head(model):
        return None
    from transformers import PreTrainedModel
    from transformers.loss import loss_utils

    usual, cls = loss_utils.ForCausalLMLoss, stock_class(model)
    own_lookup = cls.loss_function is not PreTrainedModel.loss_function
    if own_lookup or not _chooses_usual_loss(model, loss_utils) or not _is_next_token_loss(usual):
        raise Refusal(OTHER_LOSS)
    if not _calls_loss_function(model):
        raise Refusal("its forward does not call loss_function")
    guard = Guard()
    guard.pin_attribute(loss_utils, "ForCausalLMLoss")
    guard.require(f"{guard.constant(_chooses_usual_loss)}(self, {guard.constant(loss_utils)})")
    swap = swap_of(model)
    return Match(swap if swap and swap.kind == "loss" else PLAIN_LOSS, guard.build(model))


def _chooses_usual_loss(model: Any, loss_utils: Any) -> bool:
    """Whether the stock `loss_function` gives the loss for the next token. That property logs, which breaks a graph."""
    by_type = loss_utils.LOSS_MAPPING.get(model.loss_type, loss_utils.LOSS_MAPPING["ForCausalLM"])
    chosen = getattr(model, "_loss_function", by_type)
    return chosen is loss_utils.ForCausalLMLoss or chosen is causal_lm_loss


def _is_next_token_loss(theirs: Callable[..., Any]) -> bool:
    labels = torch.tensor([[1, 2, -100, 3], [4, 0, 6, 5]])
    settings: Any = ({}, {"num_items_in_batch": 11}, {"shift_labels": labels.abs() % 7, "ignore_index": 3})
    calls = [{"labels": labels, "vocab_size": 7, **options} for options in settings]
    return all(probe.agree(partial(causal_lm_loss, **c), partial(theirs, **c), probe.normal(2, 4, 7)) for c in calls)


def fused_swap(model: Any) -> Swap:
    """The swap that fuses the model's head with its loss. Raises Refusal if it would not run as the model is now."""
    head = model.get_output_embeddings()
    name = next((name for name, child in model.named_children() if child is head), None)
    if name is None:
        raise Refusal("its head is part of another module")
    # FSDP2 keeps a weight as a DTensor between calls only.
    cause = head_obstacle(head) or (None if is_dtensor(head.weight) else weight_obstacle(head))
    if has_foreign_forward(model) and not (_reaches_fusion(model) or _wraps_stock_forward(model)):
        cause = cause or REPLACED
    if cause := cause or forward_obstacle(model, name):
        raise Refusal(cause)
    return Swap("loss", "linear_cross_entropy", (name,))


@kind(find)
def loss(original: Any, op: str, head: str = "") -> dict[str, Any]:
    """`head` names the child to fuse with the loss, if any."""
    stock = original.loss_function.fget

    def loss_function(self: Any) -> Any:
        if head and self.training and not torch.compiler.is_compiling() and not _reaches_fusion(self):
            warn_unfused(type(self).__name__, REPLACED)
        return causal_lm_loss if self._opreg_guard(self) else stock(self)

    attributes = generation(original, op) | {"loss_function": property(loss_function, original.loss_function.fset)}
    if head:
        # The original's forward is looked up at each call, in case it has been replaced since.
        inner = wraps(original.forward)(lambda *args, **kwargs: original.forward(*args, **kwargs))
        attributes["forward"] = _fusing(inner, head)
    return attributes


def _fusing(inner: Callable[..., Any], head: str) -> Callable[..., Any]:
    """A forward that runs `inner`, with the loss fused whenever the model is training on labels."""
    positions = list(inspect.signature(inner).parameters)[1:]
    place = positions.index("labels") if "labels" in positions else None
    calls_super = "__class__" in inspect.unwrap(inner).__code__.co_freevars

    @wraps(inner)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if place is not None and len(args) > place else kwargs.get("labels")
        if labels is not None and self.training:
            cause = head_obstacle(getattr(self, head)) if self._opreg_guard(self) else OTHER_LOSS
            if calls_super and torch.compiler.is_compiling():
                cause = "torch.compile cannot follow the `super()` in its forward"
            if cause is None:
                return run_fused(inner, self, head, args, kwargs)
            warn_unfused(type(self).__name__, cause)
        return inner(self, *args, **kwargs)

    forward._opreg_fusing = forward  # type: ignore[attr-defined]  # `wraps` copies this to any wrapper
    return forward


def _reaches_fusion(model: Any) -> bool:
    """Whether a call of the model goes through a forward that `_fusing` made, as far as its wrappers tell."""
    return hasattr(getattr(model, "_old_forward", model.forward), "_opreg_fusing")


def _wraps_stock_forward(model: Any) -> bool:
    """Whether the instance's forward is a method that wraps its class's, as accelerate's for mixed precision is."""
    forward = vars(model).get("forward")
    stock = inspect.unwrap(stock_class(model).forward)
    return isinstance(forward, MethodType) and inspect.unwrap(forward.__func__) is stock


def update_wrapped_forward(model: Any) -> None:
    """Add fusion to a forward that the instance holds, or take it out, to suit the swap that the model now has.

    Such a forward hides the one that the swap puts in the class.
    """
    swap = swap_of(model)
    if not (has_foreign_forward(model) and _wraps_stock_forward(model)):
        return
    function: Any = model.forward.__func__
    if swap and swap.options and not _reaches_fusion(model):
        model.forward = MethodType(_fusing(function, *swap.options), model)
    elif not swap and vars(function).get("_opreg_fusing") == function:
        model.forward = MethodType(function.__wrapped__, model)
