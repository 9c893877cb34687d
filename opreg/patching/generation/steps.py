"""A model's decode steps, as replays of its captured forward.

A graph serves until the cache's room is used up. Then the cache grows, and the forward is captured again.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from opreg.patching.decode_ops import decode_ops
from opreg.patching.generation import log, obstacles, python_state
from opreg.patching.generation.cache import StepCache, checked_length, recurrent_states
from opreg.patching.generation.graph import Recorder
from opreg.patching.generation.inputs import Inputs
from opreg.patching.generation.masking import NoMask, StaticMask
from opreg.patching.guards import Refusal
from opreg.patching.placeholders import PlaceholderUsed

LEAST_ROOM = 256  # steps, beside which a capture takes little time. Later there is room for as many as have been taken
# Between a replay's logits and an eager step's, as a share of their norm. The two may attend with different kernels,
# but a kernel that the graph lacks leaves no likeness.
MOST_DIFFERENCE = 0.25


class Steps:
    """Up to `most` decode steps. Raises Refusal, and leaves the model and its cache as they were, if it cannot."""

    masking: NoMask | StaticMask
    _replay: Callable[[], Tensor]

    def __init__(self, model: Any, inputs: Inputs, most: int, recorder: Recorder, is_returned: bool) -> None:
        self.recorder, self._model, self._inputs, self._most = recorder, model, inputs, most
        self._tokens, self._is_returned = inputs.input_ids.clone(), is_returned
        self._modules = obstacles.checked_modules(model, self._tokens.device)
        self._foreign = python_state.foreign_forwards(self._modules)
        self._fast = nullcontext() if self._foreign else decode_ops(self._modules, len(self._tokens))
        length, self._states = checked_length(inputs.cache, inputs.attention_mask), recurrent_states(inputs.cache)
        self._taken = self._start = self._end = 0  # steps: so far, and at either end of the present graph's room
        try:
            self.masking = NoMask(model, inputs, length, most)
            self._begin()
            return
        except PlaceholderUsed as cause:
            self.masking = StaticMask(model, inputs, self._foreign, cause)
        self._begin()  # outside the handler, whose traceback holds the first attempt's cache

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next step needs no capture, and can be taken back. A recurrent state cannot be."""
        return self._taken < self._end and not (self._states and self._is_returned)

    def run(self, tokens: Tensor) -> Tensor:
        """Queue a step on the `[B, 1]` tokens. Its logits are valid until the next step."""
        if self._taken == self._end:
            self._grow()
        self._tokens.copy_(tokens)
        self.masking.update(self._cache)
        logits = self._replay()
        self._taken += 1
        return logits

    def take_back(self) -> None:
        self._taken -= 1

    def close(self) -> None:
        """Leave the stock cache as the stock loop would."""
        if "_cache" in vars(self):  # unless growing it has failed
            self._cache.hand_back(self._taken - self._start, compact=self._is_returned)
        vars(self).clear()  # frees the graph at once, even if a traceback holds this object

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
        self._make_room()
        inputs, cache = self._inputs, self._cache
        self._arguments = inputs.constants | {"input_ids": self._tokens, inputs.cache_name: cache.for_model}
        if cache.positions is not None:
            self._arguments["position_ids"] = cache.positions
        try:
            self._arguments["attention_mask"] = self.masking.argument(cache)
            self._replay = self._capture()
        except BaseException as error:
            torch.clear_autocast_cache()  # it may hold casts that were recorded and will never run
            if isinstance(error, Exception) and not isinstance(error, Refusal):
                raise Refusal(_failure(error)) from error
            raise

    def _make_room(self) -> None:
        """Where memory is short, less room is tried, so that a call that fits with the stock loop fits here too."""
        inputs, room = self._inputs, min(self._most - self._taken, max(LEAST_ROOM, self._taken))
        positions = None if inputs.position_ids is None else inputs.position_ids + self._taken
        for name in ("_arguments", "_cache"):
            vars(self).pop(name, None)  # so that the old rows are freed, layer by layer
        self._start = self._taken
        while True:
            try:
                self._cache = StepCache(inputs.cache, self._tokens, positions, room, self.masking.paging)
                break
            except torch.OutOfMemoryError:
                if not (room := room // 2):
                    raise
        self._end = self._taken + room

    def _capture(self) -> Callable[[], Tensor]:
        """Capture a step. Code that is not known to capture well first runs eagerly, and a replay must agree with that.

        Libraries tune themselves in such a run, and an extension may launch on a stream that a capture does not see.
        """
        owners = [*self._modules, self._cache.for_model, *self._cache.for_model.layers]
        with python_state.unchanged(owners, self._foreign, self._model.training):
            eager = self._without_effect(self._step) if self._foreign or not self.masking.paging else None
            replay = self.recorder.capture(self._step)
        if eager is not None and not (self._without_effect(replay) - eager).norm() <= MOST_DIFFERENCE * eager.norm():
            raise Refusal("a replay of its forward gives other logits than the forward does")
        return replay

    def _without_effect(self, step: Callable[[], Tensor]) -> Tensor:
        """The logits of a step that is then undone. The next one overwrites its keys."""
        states = [*self._states, self._cache.counters]
        before = [state.clone() for state in states]
        try:
            return step().float().nan_to_num(torch.nan, 0, 0)
        finally:
            for state, values in zip(states, before):
                state.copy_(values)

    def _step(self) -> Tensor:
        with self._cache.step(), self._fast:
            output = self._model(**self._arguments, return_dict=True)
            logits = output.logits[:, -1]
        if output.get(self._inputs.cache_name, self._cache.for_model) is not self._cache.for_model:
            raise Refusal("its forward returns another cache than it was given")
        return logits


def _failure(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    if "captur" in text.lower():  # CUDA and torch have several messages for it
        return f"its forward waits for the GPU, or does something else that a capture forbids ({text})"
    return f"capturing its forward raised {type(error).__name__}: {text}"
