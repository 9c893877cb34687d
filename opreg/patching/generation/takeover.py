"""Taking over from transformers' loop once it has read the prompt and drawn the first token.

The stock loop gets a view of the model, through which it asks for the inputs of its first decode step. If that step can
be captured, our loop makes all the other tokens, and an exception carries the result out. If not, the stock loop gets
its inputs and goes on, so its results are exactly those of a stock model.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from opreg.patching.fusion import View
from opreg.patching.generation import graph, log, log_stock_loop, obstacles
from opreg.patching.generation.choice import Chooser
from opreg.patching.generation.inputs import read_inputs
from opreg.patching.generation.loop import decode
from opreg.patching.generation.steps import Steps
from opreg.patching.generation.stopping import Stopping
from opreg.patching.guards import Refusal

# Preparing and capturing a step takes nearly as long as two eager ones, so fewer replays do not repay it.
FEWEST_STEPS = 3


class _Finished(Exception):
    """Its argument is the result of `generate`."""


class _Observed(list[Any]):
    """A list of processors or criteria that remembers its last call, whose results the stock loop keeps to itself."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self.given, self.result = scores, self.stock(input_ids, scores, **kwargs)
        return self.result


def sample(
    stock: Callable[..., Any], model: Any, /, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any,
    generation_config: Any, synced_gpus: bool = False, streamer: Any = None, **model_kwargs: Any,
) -> Any:  # fmt: skip
    """transformers' `_sample`, which is `stock`."""
    options = {"generation_config": generation_config, "synced_gpus": synced_gpus, "streamer": streamer}
    if reason := obstacles.in_call(model, input_ids, generation_config, synced_gpus):
        log_stock_loop(model, reason)
        return stock(model, input_ids, logits_processor, stopping_criteria, **options, **model_kwargs)
    takeover = _Takeover(model, _Observed(logits_processor), _Observed(stopping_criteria), generation_config, streamer)
    view = View(model, {"prepare_inputs_for_generation": takeover.prepare_inputs})
    try:
        return stock(view, input_ids, takeover.processors, takeover.criteria, **options, **model_kwargs)
    except _Finished as finished:
        return finished.args[0]


class _Takeover:
    def __init__(self, model: Any, processors: _Observed, criteria: _Observed, config: Any, streamer: Any) -> None:
        self.model, self.config, self.streamer = model, config, streamer
        self.processors, self.criteria = processors, criteria
        self.has_tried = False

    def prepare_inputs(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        prepared = self.model.prepare_inputs_for_generation(input_ids, **kwargs)
        if not self.has_tried:
            self.has_tried = True
            if (result := self._generate(input_ids, kwargs, prepared)) is not None:
                raise _Finished(result)
        return prepared

    def _generate(self, input_ids: Tensor, kwargs: dict[str, Any], prepared: dict[str, Any]) -> Any:
        """The result of the whole call, or None if it is left to the stock loop."""
        model, config = self.model, self.config
        stopping = Stopping(self.criteria.stock, self.criteria.result, config._pad_token_tensor)
        most_steps = stopping.max_length - input_ids.shape[1]
        if most_steps < FEWEST_STEPS:
            log_stock_loop(model, "it has too few tokens to make")
            return None
        with graph.recorder(input_ids.device) as recorder:
            try:
                inputs = read_inputs(model, input_ids, kwargs, prepared, stopping.max_length)
                is_returned = config.return_dict_in_generate or getattr(inputs.cache, "_is_user_defined", False)
                steps = Steps(model, inputs, most_steps, recorder, is_returned)
            except Refusal as refusal:
                log_stock_loop(model, refusal)
                return None
            log.info("%s.generate replays a CUDA graph, %s", type(model).__name__, steps.masking.description)
            chooser = Chooser(self.processors.stock, config, self.processors.given, self.processors.result)
            with closing(steps):
                sequences = decode(steps, chooser, stopping, self.streamer, input_ids)
        if self.streamer is not None:
            self.streamer.end()
        if not config.return_dict_in_generate:
            return sequences
        cache = {"cache" if inputs.cache_name == "cache" else "past_key_values": inputs.cache}
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=chooser.scores, logits=chooser.logits, **cache)
