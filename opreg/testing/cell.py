"""One cell of the matrix, and the steps that its checks are built from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opreg.accelerator import get_accelerator
from opreg.core import catalog
from opreg.core.catalog import BUILT_IN, Definition
from opreg.core.numerics import is_continuous
from opreg.core.preference import AUTO, use_backend
from opreg.dispatch.hooks import watch
from opreg.registry import Op, get_op
from opreg.testing.expected import Expected
from opreg.testing.samples import (
    Arguments,
    Formula,
    Make,
    Record,
    claims,
    differentiable,
    family_of,
    record_of,
    tensors_in,
)
from opreg.testing.step import Gradients, Outcome, Step, backward, results_on_copies, with_leaves

TYPICAL_TOKENS = 5
# The ops that an op calls as a user would, so that they choose their own backends.
INNER_OPS = {"quantized_linear": ("dequantize",), "fused_linear": ("quantized_linear", "dequantize")}


class Skip(Exception):
    """This machine, or this backend, cannot run the cell. The message says why."""


@dataclass(frozen=True)
class Cell:
    """One check, or column, of one op on one backend, for one dtype and sample."""

    check: Callable[["Cell"], None]
    name: str
    backend: str  # or AUTO, for the choice that users get by default
    dtype: torch.dtype
    sample: str = "typical"
    thorough: bool = False

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name}-{self.backend}-{self.check.__name__}-{dtype}-{self.sample}"

    def run(self) -> None:
        """Raises AssertionError if the backend is wrong, and Skip if it cannot run here."""
        if self.backend not in ("torch", AUTO) and not self.definition.has_kernel(self.backend):
            raise Skip(f"{self.name} has no {self.backend} kernel")
        if self.backend in BUILT_IN:
            status = get_accelerator().status(self.backend)
            if not status.available:
                raise Skip(f"{self.backend}: {status.reason}")
        if self.dtype == torch.float64 and self.device.type not in ("cpu", "cuda"):
            raise Skip(f"{self.device.type} may have no float64")
        with use_backend(AUTO):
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
    def op(self) -> Op[..., Any]:
        return get_op(self.name, backend=None if self.backend == AUTO else self.backend)

    @property
    def device(self) -> torch.device:
        return get_accelerator().device

    @property
    def is_batch_invariant(self) -> bool:
        stated = self.record.rows_are_independent
        return self.definition.batch_invariant if stated is None else stated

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

    def training_arguments(self) -> Arguments:
        """`arguments`, for a check that is skipped unless one of them has a gradient."""
        if not self.definition.differentiable:
            raise Skip(f"{self.name} is not differentiable")
        if not differentiable(self.name, arguments := self.arguments()):
            raise Skip(f"no argument of {self.name} can have a gradient")
        return arguments

    def accepted(self, arguments: Arguments) -> Arguments:
        """The arguments, if the backend takes them. It may decline only a call that it does not claim."""
        if reason := self.op.explain(**arguments).declined.get(self.backend):
            assert not claims(self.name, self.backend, arguments), f"declined a call that it claims: {reason}"
            raise Skip(f"{self.backend} declined: {reason}")
        return arguments

    def fallback(self, **arguments: object) -> object:
        """The plain fallback, with nothing of the dispatcher around it."""
        return self.definition.fallback(*self.definition.positional(**arguments))

    def leaves(self, arguments: Arguments, chosen: Sequence[Tensor] | None = None) -> tuple[Arguments, list[Tensor]]:
        """The arguments with new leaves on the memory of `chosen`: by default, of all that training differentiates."""
        return with_leaves(arguments, differentiable(self.name, arguments) if chosen is None else chosen)

    def written(self, arguments: Arguments) -> list[Tensor]:
        """The tensors among the arguments that the op mutates."""
        return tensors_in(arguments, self.definition.mutates)

    def results(self, function: Formula, arguments: Arguments) -> tuple[Tensor, ...]:
        """Run forward. The results end with copies of the mutated arguments, which `function` wrote instead."""
        return results_on_copies(function, arguments, self.definition.mutates)

    def incoming(self, results: Sequence[Tensor]) -> list[Tensor | None]:
        """A random gradient for each result that can have one, and otherwise None.

        The values depend only on the shapes, and are exact in any dtype that is as fine as the cell's.
        """
        make, trains = self.make(seed=1), self.definition.differentiable
        return [
            make.normal(*y.shape).to(y.device).to(y.dtype) if trains and is_continuous(y) else None for y in results
        ]

    def outcome(
        self,
        function: Formula,
        arguments: Arguments,
        chosen: Sequence[Tensor] | None = None,
        incoming: Gradients | None = None,
    ) -> Outcome:
        """Run forward and backward."""
        arguments, leaves = self.leaves(arguments, chosen)
        results = self.results(function, arguments)
        return Outcome(results, backward(results, leaves, incoming or self.incoming(results)))

    def expected(
        self,
        arguments: Arguments,
        chosen: Sequence[Tensor] | None = None,
        incoming: Gradients | None = None,
        through: Callable[[Formula], Formula] = lambda formula: formula,
    ) -> Expected:
        """What `outcome` should give for `through(op)`."""
        chosen = differentiable(self.name, arguments) if chosen is None else chosen
        outcome = self.outcome(through(self.fallback), arguments, chosen, incoming)
        step = Step(arguments, chosen, incoming or self.incoming(outcome.results), self.definition.mutates)
        return Expected(step, outcome, self.record, self.dtype, through)

    def assert_right(self, function: Formula, arguments: Arguments, **options: Any) -> None:
        """Assert that `function` runs the cell's backend, and gives what the op should. `options` are `expected`'s."""
        expected = self.expected(arguments, **options)
        with self.served():
            actual = expected.step.run(function)
        expected.assert_met(actual)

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
        """Assert that the block ran the op on the cell's backend, and a built-in backward where its forward ran."""
        with watch() as seen:
            yield
        ran = {backend for name, backend in seen if name == self.name}
        # A tracer is shown the fallback's own code, and no plan runs.
        is_served = self.backend in (*ran, AUTO) or (not ran and self.backend == "torch")
        assert is_served, f"ran on {ran or 'no backend'}"
        if family_of(self.name) and ran <= BUILT_IN.keys():
            backends = {backend for name, backend in seen if name not in INNER_OPS.get(self.name, ())}
            allowed = ran if self.backend == AUTO else {self.backend}
            assert backends <= allowed, f"another backend took part: {seen}"
