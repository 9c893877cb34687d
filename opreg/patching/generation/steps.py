"""A model's decode steps, as replays of its captured forward.

A graph serves until the cache's room is used up. Then the cache grows, and the forward is captured again.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_masks_for_generate

from opreg.patching.decode_ops import decode_ops
from opreg.patching.generation import log, obstacles, python_state
from opreg.patching.generation.cache import StepCache, layers_with_keys, recurrent_states
from opreg.patching.generation.graph import Recorder
from opreg.patching.generation.inputs import Inputs
from opreg.patching.guards import Refusal
from opreg.patching.placeholders import PlaceholderUsed, mask_placeholder

# A cache grows by a share of its length, but by enough tokens to make a capture's time small beside theirs.
LEAST_ROOM, GROWTH = 256, 0.25
# Between a replay's logits and an eager step's, as a share of their norm. Attention's kernels may differ, but a kernel
# that the graph lacks leaves no likeness.
MOST_DIFFERENCE = 0.25


class Steps:
    """Up to `most` decode steps. Raises Refusal, and leaves the model and its cache as they were, if it cannot."""

    def __init__(self, model: Any, inputs: Inputs, most: int, recorder: Recorder, is_returned: bool) -> None:
        self.recorder, self._model, self._inputs, self._most = recorder, model, inputs, most
        self._tokens, self._is_returned = inputs.input_ids.clone(), is_returned
        self._modules = obstacles.checked_modules(model, self._tokens.device)
        self._foreign = python_state.foreign_forwards(self._modules)
        self._fast = nullcontext() if self._foreign else decode_ops(self._modules, len(self._tokens))
        layers = layers_with_keys(inputs.cache)
        self._first_length = next((layer.get_seq_length() for layer in layers.values()), 0)
        self._states = recurrent_states(inputs.cache)
        self._masks: dict[str | None, Any] = {}
        self._taken = self._start = self._end = 0  # steps: so far, and at either end of the present graph's room
        self._padding = _left_padding(inputs.attention_mask, self._first_length + 1) if layers else []
        try:
            self._windows: list[int | None] | None = self._paged_windows()
            self._begin()
            self.description = "on a paged cache"
        except PlaceholderUsed as cause:
            if not self._takes_static_cache():
                raise Refusal(str(cause)) from None
            self._windows, self.description = None, f"on a masked cache, because {cause}"
        if self._windows is None:
            self._begin()

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next step is cheap to run and can be taken back. A recurrent state cannot be."""
        return self._taken < self._end and not (self._states and self._is_returned)

    def run(self, tokens: Tensor) -> Tensor:
        """Queue a step on the `[B, 1]` tokens. Its logits are valid until the next step."""
        if self._taken == self._end:
            self._grow()
        self._tokens.copy_(tokens)
        if self._windows is None:
            self._update_masks()
        logits = self._replay()
        self._taken += 1
        return logits

    def take_back(self) -> None:
        self._taken -= 1

    def close(self) -> None:
        """Leave the stock cache as the stock loop would."""
        self._cache.hand_back(self._taken - self._start, compact=self._is_returned)
        vars(self).clear()  # frees the graph at once, even if a traceback holds this object

    def _takes_static_cache(self) -> bool:
        """Whether the model knows that spare rows are not keys. transformers says so, but only of its own code."""
        sees_cache = any(len(inspect.signature(forward).parameters) > 2 for forward in self._foreign)
        return self._model._can_compile_fullgraph and not sees_cache

    def _paged_windows(self) -> list[int | None]:
        """Each layer's window. As for a static cache, the config says which mask the model would build for it."""
        config, cache = self._model.config.get_text_config(decoder=True), self._inputs.cache
        if self._padding is None:
            raise PlaceholderUsed("its mask has a hole")
        chunk = getattr(config, "attention_chunk_size", None)
        if chunk and self._first_length + self._most > chunk:
            raise PlaceholderUsed("it attends in chunks")
        # A cache that was made without a config keeps all keys, even for a layer whose mask has a window.
        typed = cache if cache.layer_class_to_replicate is None else DynamicCache(config=config)
        windows = [getattr(layer, "sliding_window", None) for layer in typed.layers]
        return windows + [None] * (len(cache.layers) - len(windows))

    def _grow(self) -> None:
        del self._replay
        self._cache.hand_back(self._taken - self._start, compact=False)
        try:
            self._begin()
        except (Refusal, PlaceholderUsed) as cause:  # as when another thread waits for the whole GPU
            log.info("%s.generate goes on without a graph, because %s", type(self._model).__name__, str(cause))
            self._replay = self._step

    def _begin(self) -> None:
        """Make room in the cache, and capture a step on it."""
        inputs, batch, device = self._inputs, len(self._tokens), self._tokens.device
        room = min(self._most - self._taken, max(LEAST_ROOM, int(GROWTH * (self._first_length + self._taken))))
        self._start, self._end = self._taken, self._taken + room
        positions = None if inputs.position_ids is None else inputs.position_ids + self._taken
        self._cache = StepCache(inputs.cache, batch, room, positions, device, self._windows, self._padding or [])
        self._arguments = inputs.constants | {"input_ids": self._tokens, inputs.cache_name: self._cache.for_model}
        if positions is not None:
            self._arguments["position_ids"] = self._cache.positions
        try:
            if self._windows is None:
                self._masks = {}
                self._update_masks()
                self._arguments["attention_mask"] = self._masks.get(None, self._masks)
            elif self._first_length:  # which a model without attention does not have
                self._arguments["attention_mask"] = mask_placeholder(batch, torch.bool, device)
            self._replay = self._capture()
        except BaseException as error:
            torch.clear_autocast_cache()  # it may hold casts that were recorded and will never run
            self._cache.forget_writes()
            if isinstance(error, Exception) and not isinstance(error, Refusal):
                raise Refusal(_failure(error)) from error
            raise

    def _capture(self) -> Callable[[], Tensor]:
        """Capture a step. Code that is not known to capture well first runs eagerly, and a replay must agree with that.

        Libraries tune themselves in such a run, and an extension may launch on a stream that a capture does not see.
        """
        owners = [*self._modules, self._cache.for_model, *self._cache.for_model.layers]
        with python_state.unchanged(owners, self._foreign, self._model.training):
            eager = self._without_effect(self._step) if self._foreign or self._windows is None else None
            replay = self.recorder.capture(self._step)
        if eager is not None and not (self._without_effect(replay) - eager).norm() <= MOST_DIFFERENCE * eager.norm():
            raise Refusal("a replay of its forward gives other logits than the forward does")
        return replay

    def _without_effect(self, step: Callable[[], Tensor]) -> Tensor:
        """The logits of a step that is then undone. The next one overwrites its keys."""
        states = [*self._states, self._cache.counters]
        before = [state.clone() for state in states]
        try:
            return step().to(torch.float32, copy=True).nan_to_num(torch.nan, 0, 0)
        finally:
            for state, values in zip(states, before):
                state.copy_(values)

    def _step(self) -> Tensor:
        with self._fast:
            output = self._model(**self._arguments, return_dict=True)
        if output.get(self._inputs.cache_name, self._cache.for_model) is not self._cache.for_model:
            raise Refusal("its forward returns another cache than it was given")
        self._cache.advance()
        return output.logits[:, -1]

    def _update_masks(self) -> None:
        """Build the next step's masks as transformers does for a static cache, into the graph's own tensors."""
        model, inputs, batch, device = self._model, self._inputs, len(self._tokens), self._tokens.device
        padding = torch.ones(batch, max(self._cache.end, 1), dtype=torch.bool, device=device)
        if inputs.attention_mask is not None:
            padding[:, : inputs.attention_mask.shape[1]] = inputs.attention_mask
        masks = getattr(model, "create_masks_for_generate", create_masks_for_generate)(
            config=model.config, inputs_embeds=torch.empty(batch, 1, 0, dtype=model.dtype, device=device),
            attention_mask=padding, position_ids=self._cache.positions, **{inputs.cache_name: self._cache.for_model},
        )  # fmt: skip
        for name, mask in (masks if isinstance(masks, dict) else {None: masks}).items():
            if mask is None and name in (None, "full_attention", "sliding_attention", "chunked_attention"):
                raise Refusal("its attention takes no mask that could hide the spare rows of a cache")
            if self._masks.get(name) is None:
                self._masks[name] = mask.contiguous() if isinstance(mask, Tensor) else mask
            else:
                self._masks[name].copy_(mask)


def _left_padding(mask: Tensor | None, length: int) -> list[int] | None:
    """The tokens of padding before each sequence, or None if there is any after a token."""
    if mask is None:
        return []
    if mask.shape[1] != length:
        raise Refusal("its mask and its cache differ in length")
    kept = mask.cpu().numpy() != 0
    first = kept.argmax(1)
    return first.tolist() if (kept.sum(1) == length - first).all() else None


def _failure(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    if "captur" in text.lower():  # CUDA and torch have several messages for it
        return f"its forward waits for the GPU, or does something else that a capture forbids ({text})"
    return f"capturing its forward raised {type(error).__name__}: {text}"
