"""The two ways in which a captured step's attention sees the right keys, although their number grows."""

import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from opreg.patching.generation.cache import Paging, StepCache
from opreg.patching.generation.inputs import Inputs
from opreg.patching.guards import Refusal
from opreg.patching.placeholders import PlaceholderUsed, mask_placeholder

_ATTENTION_LAYERS = (None, "full_attention", "sliding_attention", "chunked_attention")


class NoMask:
    """Routed attention reads the lengths on the GPU. `length` keys are cached, and `most` may follow."""

    description = "on a paged cache"

    def __init__(self, model: Any, inputs: Inputs, length: int, most: int) -> None:
        config, cache, tokens = model.config.get_text_config(decoder=True), inputs.cache, inputs.input_ids
        if length + most > (getattr(config, "attention_chunk_size", None) or length + most):
            raise PlaceholderUsed("it attends in chunks")
        # As for a static cache, the config says which layers' masks have a window. A cache without one keeps all keys.
        typed = cache if cache.layer_class_to_replicate is None else DynamicCache(config=config)
        windows = {i: getattr(layer, "sliding_window", None) for i, layer in enumerate(typed.layers)}
        self.paging = Paging(windows, _left_padding(inputs.attention_mask) if length else [])
        self._mask = mask_placeholder(len(tokens), tokens.device) if length else None  # Mamba has no keys

    def argument(self, cache: StepCache) -> Tensor | None:
        return self._mask

    def update(self, cache: StepCache) -> None:
        pass


def _left_padding(mask: Tensor | None) -> list[int]:
    if mask is None:
        return []
    kept = mask.cpu().numpy() != 0
    first = kept.argmax(1)
    if (kept.sum(1) != kept.shape[1] - first).any():
        raise PlaceholderUsed("its mask has a hole")
    return first.tolist()


class StaticMask:
    """Any attention gets all rows of the cache, and the masks that transformers builds for a static cache."""

    paging = None

    def __init__(self, model: Any, inputs: Inputs, foreign: Iterable[FunctionType], cause: PlaceholderUsed) -> None:
        # transformers says which of its own models know that spare rows are no keys. Other code might count them.
        sees_cache = any(len(inspect.signature(forward).parameters) > 2 for forward in foreign)
        if sees_cache or not model._can_compile_fullgraph:
            raise Refusal(str(cause))
        name = model.config.get_text_config(decoder=True)._attn_implementation
        is_sdpa = name == "sdpa" and ALL_ATTENTION_FUNCTIONS[name].__module__.startswith("transformers.")
        if not (is_sdpa or name == "eager"):
            raise Refusal(f"its attention is {name}, and not transformers' own sdpa or eager")
        self._model, self._inputs, self.description = model, inputs, f"on a masked cache, because {cause}"
        self._masks: dict[str | None, Tensor | None] = {}

    def argument(self, cache: StepCache) -> object:
        """The mask, or one for each type of layer, in tensors that `update` overwrites."""
        self._masks = {name: mask if mask is None else mask.contiguous() for name, mask in self._build(cache).items()}
        if any(mask is None and name in _ATTENTION_LAYERS for name, mask in self._masks.items()):
            raise Refusal("its attention takes no mask that could hide the spare rows of a cache")
        return self._masks.get(None, self._masks)

    def update(self, cache: StepCache) -> None:
        """Make the next step's masks, between replays: transformers reads or copies host values to build some."""
        for name, mask in self._build(cache).items():
            if (target := self._masks[name]) is not None:
                target.copy_(mask)

    def _build(self, cache: StepCache) -> dict[str | None, Any]:
        model, inputs = self._model, self._inputs
        padding = inputs.input_ids.new_ones(len(inputs.input_ids), cache.end, dtype=torch.bool)
        if inputs.attention_mask is not None:
            padding[:, : inputs.attention_mask.shape[1]] = inputs.attention_mask
        masks = getattr(model, "create_masks_for_generate", create_masks_for_generate)(
            config=model.config, inputs_embeds=padding.new_empty(len(padding), 1, 0, dtype=model.dtype),
            attention_mask=padding, position_ids=cache.positions, **{inputs.cache_name: cache.for_model},
        )  # fmt: skip
        return masks if isinstance(masks, dict) else {None: masks}
