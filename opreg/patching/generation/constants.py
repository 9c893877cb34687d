"""Constants that a forward copies to the GPU at each call, as Gemma 3n's does. A graph cannot hold such a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def is_copy_from_host(error: Exception) -> bool:
    return "Cannot copy between CPU and CUDA tensors" in str(error)


class Constants(TorchFunctionMode):
    """Makes those copies at once, on a stream that is not being captured. `kept` must live as long as the graph."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__()
        self.stream, self.kept = stream, list[Tensor]()

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        makes = function is torch.tensor and args and isinstance(args[0], (int, float))
        if not (makes or (function is Tensor.to and type(args[0]) is Tensor and args[0].is_cpu)):
            return function(*args, **kwargs)
        with torch.cuda.stream(self.stream):
            result = function(*args, **kwargs)
        if result.is_cpu:
            return result
        self.kept.append(result)
        return result.clone()  # which the forward may change in place
