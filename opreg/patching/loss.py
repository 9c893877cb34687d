"""The swap for a causal language model's loss.

The fused loss runs the model's own forward on a view of the model, whose head only keeps its input. What the forward
would do to the logits, a scale or a cap, is measured once.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opreg import ops
from opreg.patching import probe
from opreg.patching.classes import Swap, has_foreign_forward, is_plain_linear, kind, original_of, swap_of


def _next_token_loss(
    op: Callable[..., Tensor], device: torch.device, shape: Any, labels: Any, num_items_in_batch: Any = None,
    ignore_index: int = -100, shift_labels: Any = None, **other: Any,
) -> Tensor:  # fmt: skip
    targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = op(targets.reshape(shape).to(device), ignore_index=ignore_index, reduction=reduction)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def causal_lm_loss(logits: Tensor, labels: Any, vocab_size: int, *args: Any, **options: Any) -> Tensor:
    """A `loss_function` for transformers."""
    logits = logits if logits.shape[-1] == vocab_size else logits.reshape(-1, vocab_size)
    return _next_token_loss(
        partial(ops.cross_entropy, logits), logits.device, logits.shape[:-1], labels, *args, **options
    )


class _View:
    """A model, but for some of its attributes."""

    def __init__(self, model: nn.Module, own: dict[str, Any]) -> None:
        self._model, self._own = model, own

    def __getattr__(self, name: str) -> Any:
        return self._own[name] if name in self._own else getattr(self._model, name)


class _FusedHead:
    def __init__(self, head: Any, scale: float, cap: float | None) -> None:
        self.head, self.scale, self.cap = head, scale, cap

    def keep(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty(*hidden.shape[:-1], 0)

    def loss(self, logits: Tensor, labels: Any, vocab_size: int, *args: Any, **options: Any) -> Tensor:
        x, head = self.hidden, self.head
        op = partial(ops.linear_cross_entropy, x, head.weight, bias=head.bias, logit_scale=self.scale, softcap=self.cap)
        return _next_token_loss(op, x.device, x.shape[:-1], labels, *args, **options)


@kind
def loss(original: Any, op: str, head: str = "", scale: float = 1.0, cap: float | None = None) -> dict[str, Any]:
    chosen = property(lambda self: getattr(self, "_loss_function", causal_lm_loss), original.loss_function.fset)
    if not head:
        return {"loss_function": chosen}
    place = list(inspect.signature(original.forward).parameters).index("labels") - 1

    @wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if len(args) > place else kwargs.get("labels")
        linear = getattr(self, head)
        if (
            labels is None
            or not self.training
            or not is_plain_linear(linear)
            or self.loss_function is not causal_lm_loss
        ):
            return original.forward(self, *args, **kwargs)
        fused = _FusedHead(linear, scale, cap)
        output = original.forward(_View(self, {head: fused.keep, "loss_function": fused.loss}), *args, **kwargs)
        if isinstance(output, tuple):
            return tuple([None if isinstance(x, Tensor) and x.shape[-1:] == (0,) else x for x in output])
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})

    return {"loss_function": chosen, "forward": forward}


def has_head(module: Any) -> bool:
    return (
        isinstance(getattr(type(module), "loss_function", None), property)
        and module.get_output_embeddings() is not None
    )


def find(model: Any, fused: bool) -> tuple[Swap | None, str | None]:
    """The swap, and the reason why it is less than was asked for."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    plain, present = Swap("loss", "cross_entropy"), swap_of(model)
    if present and (present != plain or not fused):
        return present, None
    theirs = getattr(model, "_loss_function", None) or LOSS_MAPPING.get(model.loss_type, LOSS_MAPPING["ForCausalLM"])
    if hasattr(model, "_loss_function") or not _is_next_token_loss(theirs):
        return None, "its loss_function is not the usual one for the next token"
    if not _uses_loss_function(model):
        return None, "its forward does not call loss_function"
    if not fused:
        return plain, None
    name = next((name for name, child in model.named_children() if child is model.get_output_embeddings()), None)
    if name is None or not is_plain_linear(getattr(model, name)):
        return plain, "fused_loss needs a head that is a plain nn.Linear, without hooks"
    transform = None if has_foreign_forward(model) else _transform(model, name)
    if transform is None:
        return plain, "fused_loss needs a forward that only scales or caps the logits"
    return Swap("loss", "linear_cross_entropy", (name, *transform)), None


def _uses_loss_function(model: nn.Module) -> bool:
    return "loss_function" in inspect.unwrap(original_of(model).forward).__code__.co_names


def _is_next_token_loss(theirs: Callable[..., Tensor]) -> bool:
    labels = torch.tensor([[1, 2, -100, 3], [4, 0, 6, 5]])
    settings: Any = ({}, {"num_items_in_batch": 11}, {"shift_labels": labels.abs() % 7, "ignore_index": 3})
    calls = [{"labels": labels, "vocab_size": 7, **options} for options in settings]
    return all(probe.agree(partial(causal_lm_loss, **c), partial(theirs, **c), probe.normal(2, 4, 7)) for c in calls)


class _Decoded:
    """A decoder's output, with nothing in it but the hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]


def _transform(model: Any, head: str) -> tuple[float, float | None] | None:
    """The scale and the cap between the head and the loss, if the forward does nothing else with the logits."""
    given = torch.tensor([[[1e-20, 1e20, -300.0, -40.0, -2.0, 0.0, 0.5, 9.0, 70.0]]], dtype=torch.float64)
    labels, marker, seen = torch.zeros(1, 1, dtype=torch.int64), torch.tensor(0.75), []

    def record(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        seen.append((logits, labels))
        return marker.clone()

    own = {head: lambda hidden: given.clone(), "loss_function": record, "training": True}
    own[model.base_model_prefix] = lambda *args, **kwargs: _Decoded(probe.normal(1, 1, 4))
    try:
        output = original_of(model).forward(_View(model, own), input_ids=labels, labels=labels, return_dict=True)
        ((logits, passed),) = seen
        scale, limit = (float(f"{value:.12g}") for value in (logits[0, 0, 0] / given[0, 0, 0], logits[0, 0, 1].abs()))
        cap = None if limit > 1e10 else limit
        expected = given * scale if cap is None else (given * scale / cap).tanh() * cap
        same = torch.equal(output.loss, marker) and torch.equal(passed, labels)
        return (scale, cap) if same and torch.allclose(logits.double(), expected, rtol=1e-6, atol=0) else None
    except Exception:  # anybody's code, on a model that is mostly missing
        return None
