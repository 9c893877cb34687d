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


def _take_filters(processors: list[Any]) -> dict[str, Any]:
    """Take the processors that `sample` can do off the list's end, and give its options."""
    options = {}
    for name, kind in reversed(_FUSED.items()):
        if not processors or type(last := processors[-1]) is not kind:
            continue
        if getattr(last, "filter_value", -math.inf) != -math.inf or getattr(last, "min_tokens_to_keep", 1) != 1:
            break
        options[name] = getattr(processors.pop(), name)
    return options


def _ban_of(processor: Any) -> tuple[float, Tensor] | None:
    """The length up to which a processor bans tokens, and those tokens, if it does nothing else."""
    if type(processor) is logits_process.MinLengthLogitsProcessor:
        return processor.min_length, processor.eos_token_id
    if type(processor) is logits_process.MinNewTokensLengthLogitsProcessor:
        return processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id
    if type(processor) is logits_process.SuppressTokensLogitsProcessor:
        return math.inf, processor.suppress_tokens
    return None


def _take_bans(processors: list[Any], scores: Tensor) -> dict[float, Tensor]:
    """Take the bans off the list's end, and give a mask for each length. They would build theirs at every step."""
    masks: dict[float, Tensor] = {}
    while processors and (ban := _ban_of(processors[-1])):
        processors.pop()
        mask = torch.isin(torch.arange(scores.shape[1], device=scores.device), ban[1].to(scores.device))
        masks[ban[0]] = mask | masks.get(ban[0], False)
    return masks


class Chooser:
    """Chooses each step's tokens, and keeps the scores and logits that the caller wants, from the first step's on."""

    def __init__(self, processors: Any, config: Any, first_logits: Tensor, first_scores: Tensor) -> None:
        self.logits: Kept = (first_logits,) if config.return_dict_in_generate and config.output_logits else None
        self.scores: Kept = (first_scores,) if config.return_dict_in_generate and config.output_scores else None
        self._draws, self._processors = config.do_sample, processors
        self._options: dict[str, Any] = {} if self._draws else {"temperature": 0.0}
        self._bans: dict[float, Tensor] = {}
        if self.scores is None and type(processors) is logits_process.LogitsProcessorList:
            self._processors = logits_process.LogitsProcessorList(processors)
            self._options |= _take_filters(self._processors) if self._draws else {}
            self._bans = _take_bans(self._processors, first_scores)
        self._uniform = first_logits.new_zeros(len(first_logits))

    @property
    def reads_ids(self) -> bool:
        return len(self._processors) > 0

    def choose(self, input_ids: Tensor, length: int, logits: Tensor) -> Tensor:
        """The `[B]` tokens that follow `length` others. `input_ids` has those only if `reads_ids` asks for them."""
        scores = logits
        if self._processors or self.logits or self.scores:
            logits = logits.to(torch.float32, copy=True)  # the next replay overwrites the original
            scores = self._processors(input_ids, logits)
            self.logits = self.logits and (*self.logits, logits)
            self.scores = self.scores and (*self.scores, scores)
        for end, mask in self._bans.items():
            scores = scores.masked_fill(mask, -math.inf) if length < end else scores
        return ops.sample(scores, self._uniform.uniform_() if self._draws else self._uniform, **self._options)
