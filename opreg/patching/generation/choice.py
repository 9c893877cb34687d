"""From a step's logits to its tokens: the logits processors, and the draw."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process

from opreg import ops

# The processors that `sample` does itself, in its order. Each has an attribute with the name of the op's option.
_FUSED = {
    "temperature": logits_process.TemperatureLogitsWarper,
    "top_k": logits_process.TopKLogitsWarper,
    "top_p": logits_process.TopPLogitsWarper,
    "min_p": logits_process.MinPLogitsWarper,
}

Kept = tuple[Tensor, ...] | None  # a tensor for each step, if the caller wants them


def _split(processors: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The processors that must run as they are, and the options with which `sample` does those that follow them."""
    rest, options = [*processors], {}
    for name, kind in reversed(_FUSED.items()):
        if not rest or type(last := rest[-1]) is not kind:
            continue
        if getattr(last, "filter_value", -math.inf) != -math.inf or getattr(last, "min_tokens_to_keep", 1) != 1:
            break
        options[name] = getattr(rest.pop(), name)
    return rest, options


class Chooser:
    """Chooses each step's tokens, and keeps the scores and logits that the caller wants, from the first step's on."""

    def __init__(self, processors: Any, config: Any, first_logits: Tensor, first_scores: Tensor) -> None:
        self.logits: Kept = (first_logits,) if config.return_dict_in_generate and config.output_logits else None
        self.scores: Kept = (first_scores,) if config.return_dict_in_generate and config.output_scores else None
        self._draws, self._processors = config.do_sample, processors
        self._options: dict[str, Any] = {} if self._draws else {"temperature": 0.0}
        if self._draws and self.scores is None and type(processors) is logits_process.LogitsProcessorList:
            rest, self._options = _split(processors)
            self._processors = logits_process.LogitsProcessorList(rest)
        self._uniform = first_logits.new_zeros(len(first_logits))

    @property
    def reads_ids(self) -> bool:
        return len(self._processors) > 0

    def choose(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """The `[B]` tokens. Only processors read `input_ids`."""
        scores = logits
        if self._processors or self.logits or self.scores:
            logits = logits.to(torch.float32, copy=True)  # the next replay overwrites the original
            scores = self._processors(input_ids, logits)
            self.logits = self.logits and (*self.logits, logits)
            self.scores = self.scores and (*self.scores, scores)
        return ops.sample(scores, self._uniform.uniform_() if self._draws else self._uniform, **self._options)
