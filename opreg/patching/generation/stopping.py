"""Which sequences have finished. The host decides on lengths and stop tokens, so those cost the GPU nothing."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class Stopping:
    """`finished` has the criteria's verdict on each sequence's first token."""

    def __init__(self, criteria: list[Any], finished: Tensor, pad: Tensor | None) -> None:
        self._limits = [c for c in criteria if type(c) is MaxLengthCriteria]
        self.max_length = min((limit.max_length for limit in self._limits), default=sys.maxsize)
        self._positions = min((c.max_position_embeddings or sys.maxsize for c in self._limits), default=sys.maxsize)
        stops = [c.eos_token_id for c in criteria if type(c) is EosTokenCriteria]
        self._stop_tokens = {token for tokens in stops for token in tokens.flatten().tolist()}
        self._others = StoppingCriteriaList(c for c in criteria if type(c) not in (MaxLengthCriteria, EosTokenCriteria))
        # As in the stock loop, a sequence that has finished gets padding only if there is a stop token.
        self._pad = pad if any(hasattr(c, "eos_token_id") for c in criteria) else None
        self._finished, self._finished_on_device = finished.tolist(), finished

    @property
    def reads_ids(self) -> bool:
        return len(self._others) > 0

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or not any(self._finished):
            return tokens
        return torch.where(self._finished_on_device, self._pad, tokens)

    def may_go_on(self, length: int) -> bool:
        """Whether a step may be tried after `length` tokens. Beyond a table of positions, it would be a CUDA error."""
        return length < self.max_length and length <= self._positions

    def ask_others(self, input_ids: Tensor, scores: tuple[Tensor, ...] | None) -> Tensor | None:
        """The verdict on each sequence of the criteria that are run as they are, if there are any."""
        return self._others(input_ids, scores) if self._others else None

    def all_finished(self, length: int, tokens: Tensor, verdicts: Tensor | None) -> bool:
        """Take in a step's tokens, and the verdicts of `ask_others`. Both are on the CPU."""
        if length > self._positions:
            for limit in self._limits:
                limit(tokens.new_empty(0, length), None)  # for its warning
        finished = [done or token in self._stop_tokens for done, token in zip(self._finished, tokens.tolist())]
        if verdicts is not None:
            finished = [done or bool(verdict) for done, verdict in zip(finished, verdicts.tolist())]
        if length >= self.max_length or all(finished):
            return True
        if finished != self._finished:
            flags = torch.tensor(finished, device="cpu")
            self._finished_on_device = flags.to(self._finished_on_device.device, non_blocking=True)
            self._finished = finished
        return False
