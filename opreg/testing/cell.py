"""One cell of the matrix, and the steps that its checks are built from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg import catalog
from opreg.accelerator import get_accelerator
from opreg.catalog import BUILT_IN, Definition
from opreg.dispatch.call import as_tuple
from opreg.registry import get_op
from opreg.samples import Arguments, Make, Record, differentiable, record_of, with_tensors
from opreg.testing.compare import assert_close
from opreg.tools.observers import watch

TYPICAL_TOKENS = 5


class Skip(Exception):
    """This machine, or this outside backend, cannot run the cell. The message says why."""


class Outcome(NamedTuple):
    results: tuple[Tensor, ...]
    gradients: tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Cell:
    check: Callable[["Cell"], None]
    name: str
    backend: str
    dtype: torch.dtype
    sample: str = "typical"
    thorough: bool = False

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name}-{self.backend}-{self.check.__name__}-{dtype}-{self.sample}"

    def run(self) -> None:
        """Raises AssertionError if the backend is wrong, and Skip if it cannot run here."""
        if self.backend in BUILT_IN:
            status = get_accelerator().status(self.backend)
            if not status.available:
                raise Skip(f"{self.backend}: {status.reason}")
        if self.backend != "torch" and self.definition.kernel(self.backend) is None:
            raise Skip(f"{self.name} has no {self.backend} kernel")
        self.check(self)

    @property
    def definition(self) -> Definition:
        return catalog.find(self.name)

    @property
    def record(self) -> Record:
        record = record_of(self.name)
        assert record
        return record

    @property
    def op(self) -> Any:
        return get_op(self.name, backend=self.backend)

    @property
    def device(self) -> torch.device:
        return get_accelerator().device

    def need_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Skip("needs a GPU")

    def make(self, seed: int = 0) -> Make:
        return Make(self.device, self.dtype, seed)

    def arguments(self, tokens: int = TYPICAL_TOKENS, seed: int = 0) -> Arguments:
        record = self.record
        if self.sample in record.large:
            self.need_gpu()
        sample = {**record.quick, **record.thorough, **record.large}.get(self.sample)
        return self.accepted(sample(self.make(seed)) if sample else record.typical(self.make(seed), tokens))

    def accepted(self, arguments: Arguments) -> Arguments:
        """An outside or specialised backend may decline a sample. Any other may not, and fails when it is called."""
        may_decline = self.backend not in BUILT_IN or self.backend in self.record.specialised
        if may_decline and (reason := self.op.explain(**arguments).declined.get(self.backend)):
            raise Skip(f"{self.backend} declined: {reason}")
        return arguments

    def fallback(self, **arguments: Any) -> Any:
        """The plain fallback, with nothing of the dispatcher around it."""
        return self.definition.fallback(*self.definition.positional(**arguments))

    def leaves(self, arguments: Arguments, chosen: Sequence[Tensor] | None = None) -> tuple[Arguments, list[Tensor]]:
        """The arguments with new leaves on the memory of `chosen`: by default, of all that training differentiates."""
        chosen = list(differentiable(self.name, arguments) if chosen is None else chosen)
        leaves = [tensor.detach().requires_grad_() for tensor in chosen]
        return with_tensors(arguments, chosen, leaves), leaves

    def incoming(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The same random gradients for any results of these shapes, exact in any dtype as fine as the cell's."""
        make = self.make(seed=1)
        return [make.normal(*result.shape).to(result.dtype) for result in results]

    def outcome(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        chosen: Sequence[Tensor] | None = None,
        incoming: Sequence[Tensor] | None = None,
    ) -> Outcome:
        """Run forward and backward."""
        arguments, leaves = self.leaves(arguments, chosen)
        results = as_tuple(function(**arguments))
        live = [pair for pair in zip(results, incoming or self.incoming(results)) if pair[0].requires_grad]
        if not live:
            return Outcome(results, (None,) * len(leaves))
        outputs, grads = zip(*live)
        return Outcome(results, torch.autograd.grad(outputs, leaves, grads, allow_unused=True))

    def assert_agree(self, actual: Outcome, expected: Outcome) -> None:
        assert_close(actual.results, expected.results, self.dtype)
        assert_close(actual.gradients, expected.gradients, self.dtype, "gradient")

    def assert_like_fallback(self, function: Callable[..., Any], arguments: Arguments, **options: Any) -> None:
        expected = self.outcome(self.fallback, arguments, **options)
        with self.served():
            actual = self.outcome(function, arguments, **options)
        self.assert_agree(actual, expected)

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """The setting under which the op's backward repeats bit for bit."""
        before = torch.are_deterministic_algorithms_enabled()
        if before or self.record.repeats_by_default:
            yield
            return
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)

    @contextmanager
    def served(self) -> Iterator[None]:
        """Assert that the block ran the op on the cell's backend, and a built-in backward there too."""
        with watch() as seen:
            yield
        ran = {backend for name, backend in seen if name in (self.name, self.definition.in_training)}
        # A tracer is shown the fallback's own code, and no plan runs.
        assert self.backend in ran or (not ran and self.backend == "torch"), f"ran on {ran or 'no backend'}"
        if self.backend in BUILT_IN and self.definition.family:
            assert {backend for _, backend in seen} <= {self.backend}, f"another backend took part: {seen}"
