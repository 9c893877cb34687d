"""One record of sample inputs for each op. The test matrix and `opreg bench` are both generated from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from opreg import catalog

Arguments = dict[str, Any]


class Make:
    """Seeded random tensors on one device, by default in the dtype under test."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(dtype or self.dtype)

    def uniform(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device).to(dtype or self.dtype)

    def integers(self, below: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device=self.device, dtype=dtype)


Sample = Callable[[Make], Arguments]
Sized = Callable[[Make, int], Arguments]  # also takes a number of tokens


def given(**arguments: Any) -> Sample:
    """A sample in which a tuple is the shape of a random normal tensor, and a function is given the `Make`."""

    def value(make: Make, recipe: Any) -> Any:
        return make.normal(*recipe) if isinstance(recipe, tuple) else recipe(make) if callable(recipe) else recipe

    return lambda make: {name: value(make, recipe) for name, recipe in arguments.items()}


def misaligned(make: Make, rows: int, width: int) -> Tensor:
    """Rows that each start one element further from a 16-byte boundary."""
    return make.normal(rows, width + 1)[:, 1:]


@dataclass(frozen=True)
class Record:
    """What the matrix and the benchmarks need to know of an op."""

    typical: Sized  # a small, ordinary call: compiled, exported, sharded and so on
    reference: Callable[..., Any]  # an independent formula with the op's signature, run in float64
    quick: Mapping[str, Sample] = field(default_factory=dict)  # each is there for one form or kernel regime
    thorough: Mapping[str, Sample] = field(default_factory=dict)  # small enough for Triton's interpreter
    large: Mapping[str, Sample] = field(default_factory=dict)  # thorough, and only for a GPU
    invalid: Mapping[str, tuple[Sample, type[Exception], str]] = field(default_factory=dict)  # with error and text
    rows_are_independent: bool = True  # a row's bits do not depend on how many rows came with it
    repeats_by_default: bool = True  # or else its backward repeats only under `torch.use_deterministic_algorithms`
    specialised: tuple[str, ...] = ()  # built-in backends that may decline a sample
    benchmarks: Mapping[str, Sized] = field(default_factory=dict)  # the first is the headline
    sizes: Mapping[str, tuple[int, ...]] | None = None  # for each measure on a GPU, if the usual ones do not suit
    # From a benchmark's arguments to the code that a user would write without opreg, ready to call.
    eager: Callable[..., Callable[[], Any]] | None = None


_records: dict[str, Record] = {}


def add_record(op: Any, record: Record) -> None:
    """Put an op into the test matrix and into `opreg bench`."""
    _records[op.name] = record


def record_of(name: str) -> Record | None:
    op = catalog.find(name)
    if op.family:
        import_module(f"{__name__}.{op.family}")
    return _records.get(op.name)


def differentiable(name: str, arguments: Arguments) -> list[Tensor]:
    """The tensors that training would need a gradient for."""
    gradient = catalog.find(name).gradient
    chosen = {key: value for key, value in arguments.items() if gradient is None or key in gradient.of}
    return [tensor for tensor in tensors_in(chosen) if tensor.is_floating_point()]


def tensors_in(arguments: Arguments) -> list[Tensor]:
    items = [item for value in arguments.values() for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], arguments: Arguments) -> Arguments:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        return function(value) if isinstance(value, Tensor) else value

    return {name: convert(value) for name, value in arguments.items()}


def with_tensors(arguments: Arguments, old: list[Tensor], new: Any) -> Arguments:
    """`arguments`, with each tensor of `old` swapped for its counterpart in `new`."""
    swap = {id(before): after for before, after in zip(old, new)}
    return map_tensors(lambda tensor: swap.get(id(tensor), tensor), arguments)
