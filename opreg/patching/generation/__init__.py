"""`generate`, with its decode steps replayed from a CUDA graph that each call captures afresh.

| File | Job |
|---|---|
| takeover.py | Lets the stock loop draw the first token, and then takes over if it can |
| obstacles.py, inputs.py | What rules a graph out, as far as that shows before a capture |
| steps.py | Captures the model's forward, and replays it |
| cache.py, masking.py | The cache that it writes, whose lengths are on the GPU, and how attention reads that |
| python_state.py | Detects a forward that changes Python objects, which a replay would not do |
| graph.py, constants.py | The part that needs CUDA |
| loop.py, choice.py, stopping.py | The work between replays |
"""

import inspect
import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from opreg.patching.classes import Match, Swap, kind

# transformers' names for its loops are private, so only this form of `_sample` is taken over.
_PARAMETERS = [
    "self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer",
    "model_kwargs",
]  # fmt: skip
_OTHER_LOOPS = {"_beam_search": "it searches with beams", "_assisted_decoding": "it has an assistant"}

log = logging.getLogger("opreg")


def log_stock_loop(model: nn.Module, reason: object) -> None:
    log.info("%s.generate runs the stock loop, because %s", type(model).__name__, str(reason))


def find(module: nn.Module) -> Match | None:
    """The swap for a model that can generate. One whose loss is swapped has these attributes through that swap."""
    return Match(Swap("generation", ""), _always) if _generates(type(module)) else None


def _generates(cls: type) -> bool:
    return any(base.__name__ == "GenerationMixin" and "_sample" in vars(base) for base in cls.__mro__)


def _always(module: nn.Module) -> bool:
    return True


@kind(find)
def generation(original: Any, op: str) -> dict[str, Any]:
    if not _generates(original):
        return {}

    @wraps(original._sample)
    def _sample(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stock = original._sample
        if stock.__module__ != "transformers.generation.utils" or [*inspect.signature(stock).parameters] != _PARAMETERS:
            log_stock_loop(self, "its loop is not the one that opreg knows")
            return stock(self, *args, **kwargs)
        from opreg.patching.generation.takeover import sample  # which imports transformers

        return sample(stock, self, *args, **kwargs)

    others = {name: _logged(original, name, why) for name, why in _OTHER_LOOPS.items() if hasattr(original, name)}
    return {"_sample": _sample, **others}


def _logged(original: Any, name: str, reason: str) -> Callable[..., Any]:
    @wraps(getattr(original, name))
    def loop(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        log_stock_loop(self, reason)
        return getattr(original, name)(self, *args, **kwargs)

    return loop
