"""A benchmark job: each contender is verified, then timed beside a baseline."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.accelerator import get_accelerator
from opreg.bench.contenders import Contender, op_of, own, plain_fallback
from opreg.bench.timing import Work, device_time, wall_times
from opreg.core import catalog
from opreg.core.numerics import TOLERANCE, is_continuous
from opreg.core.preference import AUTO
from opreg.dispatch.autograd import saved_names
from opreg.testing.cell import Cell
from opreg.testing.compare import formula_error, same_bits, worst_error
from opreg.testing.samples import Arguments, Make, Record, Sized, differentiable, record_of, tensors_in
from opreg.testing.step import backward, returned, with_leaves
from opreg.testing.values import values

ROTATION_BYTES = 400e6  # several times any L2
# A CPU learns the branches that a small input takes, and then `topk` runs five times as fast as on new values.
CPU_ROTATION_BYTES = 1e6
MOST_ROTATED = 100
MOST_HELD_BYTES = 8e9  # an op may touch only a little of a large cache
UNSEEN_SIZES = range(2, 33)
# Other libraries round after every step, and some keep tables in half precision.
PEER_ALLOWANCE = 4

Sizes = Mapping[str, Sequence[int]]  # the numbers of tokens for each measure


class Measure(NamedTuple):
    title: str
    on_device: bool = False  # the baseline is then a copy, and otherwise `torch.mul`
    grad: bool = False
    backward: bool = False


MEASURES = {
    "call": Measure("one call, by the host's clock"),
    "recording": Measure("one call, with autograd recording", grad=True),
    "unseen": Measure("one call at a shape not seen before"),
    "forward": Measure("forward", on_device=True),
    "training": Measure("forward + backward", on_device=True, grad=True, backward=True),
}


class Row(NamedTuple):
    """One measurement of all contenders."""

    op: str
    case: str
    tokens: int
    measure: str
    bytes: int  # the fewest that the work can move
    baseline: float  # microseconds
    times: dict[str, float]
    failures: dict[str, str]
    declined: dict[str, str]  # the reason of each of opreg's backends that does not take this call


class _Inputs(NamedTuple):
    arguments: Arguments
    leaves: list[Tensor]
    incoming: list[Tensor | None]  # gradients for the returned tensors, if the backward is timed
    written: list[Tensor]

    def work(self, contender: Contender) -> Work | None:
        forward = contender(**self.arguments)
        return partial(_with_backward, forward, self.leaves, self.incoming) if forward and self.incoming else forward

    def run(self, contender: Contender) -> tuple[Tensor, ...] | None:
        """The contender's results, its gradients and the arguments that it wrote. None if it cannot do the call."""
        work = self.work(contender)
        return None if work is None else (*returned(work, {}), *self.written)


@dataclass(frozen=True)
class Job:
    op: str
    case: str
    build: Sized
    tokens: int
    measure: str
    dtype: torch.dtype
    contenders: Mapping[str, Contender] = field(repr=False)

    def run(self) -> Row:
        measure, make = MEASURES[self.measure], self._make()
        arguments = self.build(make, self.tokens)
        results = returned(own(self.op, "torch")(**arguments), {})
        moved = _fewest_bytes(self.op, self._inputs(make, self.tokens, results), results)
        graphed = measure.on_device and make.device.type == "cuda"
        copies = _copies(graphed, moved, _bytes(tensors_in(arguments))) if measure.on_device else 1
        sizes = UNSEEN_SIZES if self.measure == "unseen" else [self.tokens] * copies
        sets = [self._inputs(make, tokens, results) for tokens in sizes]

        failures, declined, baselines = {}, {}, _baselines(measure, make, moved, arguments, copies)
        works = dict(baselines)
        truth = self._first_inputs(results).run(partial(plain_fallback, self.op)) or ()
        allowances = cache(partial(self._allowances, results, truth))
        for name, contender in self.contenders.items():
            try:
                if reason := _why_declined(contender, sets):
                    declined[name] = reason
                elif (trial := self._first_inputs(results).run(contender)) is not None:
                    off = _excess(trial, truth, self.dtype, 1 if op_of(contender) else PEER_ALLOWANCE, allowances)
                    if off and not self._passes_the_matrix(contender):
                        raise ValueError(f"a result is off by {off:.2g} of its size")
                    works[name] = [work for inputs in sets if (work := inputs.work(contender))]
            except Exception as error:  # one broken contender should not cost the others their figures
                failures[name] = f"{type(error).__name__}: {error}"

        if graphed:
            # A graph cannot hold a peer that synchronises, so the host's clock times it.
            waiting = {n: works.pop(n) for n in list(works) if getattr(self.contenders.get(n), "synchronises", False)}
            times = {}
            for name, calls in works.items():
                try:
                    times[name] = device_time(calls)
                except torch.OutOfMemoryError as error:  # a fallback may need far more memory in a graph
                    failures[name] = f"{type(error).__name__}: {error}"
            times |= wall_times(waiting, make.device)
        else:
            times = wall_times(works, make.device, catalog.forget_sizes if self.measure == "unseen" else None)
        baseline = min(times.pop(name) for name in baselines)
        return Row(self.op, self.case, self.tokens, self.measure, moved, baseline, times, failures, declined)

    def _allowances(self, results: Sequence[Tensor], truth: Sequence[Tensor]) -> list[tuple[float, float]]:
        """For each result and gradient, the error that the op's own roundings justify."""
        plain = getattr(record_of(self.op), "plain", None)
        if plain is None:
            return [(0.0, 0.0)] * len(truth)
        rounded = self._first_inputs(results).run(lambda **arguments: partial(plain, **arguments)) or ()
        return [formula_error(x, exact) if is_continuous(x) else (0.0, 0.0) for x, exact in zip(rounded, truth)]

    def _passes_the_matrix(self, contender: Contender) -> bool:
        """Whether it is a backend that the matrix accepts on this call. That takes float64, so it comes last."""
        if op := op_of(contender):
            arguments = self.build(self._make(), self.tokens)
            cell = Cell(values, self.op, AUTO, self.dtype)
            expected = cell.expected(arguments, None if MEASURES[self.measure].backward else [])
            with suppress(AssertionError):
                expected.assert_met(expected.step.run(op))
                return True
        return False

    def warm(self) -> None:
        """Compile what `run` will need, in any process."""
        results = returned(own(self.op, "torch")(**self.build(self._make(), self.tokens)), {})
        for contender in self.contenders.values():
            with suppress(Exception):  # `run` will report it
                self._first_inputs(results).run(contender)

    def _first_inputs(self, results: Sequence[Tensor]) -> _Inputs:
        """New tensors with the same values each time, because a contender may write to its inputs."""
        return self._inputs(self._make(), self.tokens, results)

    def _make(self) -> Make:
        return Make(get_accelerator().device, self.dtype)

    def _inputs(self, make: Make, tokens: int, results: Sequence[Tensor]) -> _Inputs:
        measure, arguments = MEASURES[self.measure], self.build(make, tokens)
        arguments, leaves = with_leaves(arguments, differentiable(self.op, arguments) if measure.grad else [])
        # Laid out like the results, as a model's gradients would be.
        incoming = [
            torch.empty_like(result).copy_(make.normal(*result.shape)) if is_continuous(result) else None
            for result in (results if measure.backward else ())
        ]
        return _Inputs(arguments, leaves, incoming, tensors_in(arguments, catalog.find(self.op).mutates))


def _copies(graphed: bool, moved: int, held: int) -> int:
    """How many sets of inputs take turns, if a call moves and holds so many bytes."""
    wanted = round((ROTATION_BYTES if graphed else CPU_ROTATION_BYTES) / moved)
    return max(2 if graphed else 1, min(MOST_ROTATED, wanted, int(MOST_HELD_BYTES / held)))


def _why_declined(contender: Contender, sets: Sequence[_Inputs]) -> str | None:
    """Why one of opreg's own backends declines one of these calls, or None. A broken build shows only when it runs."""
    if op := op_of(contender):
        for inputs in sets:
            explanation = op.explain(**inputs.arguments)
            if explanation.backend is None:
                return "; ".join(explanation.declined.values())
    return None


def _with_backward(forward: Work, leaves: list[Tensor], incoming: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    results = returned(forward, {})
    return *results, *backward(results, leaves, incoming)


def _excess(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    dtype: torch.dtype,
    factor: int,
    allowances: Callable[[], list[tuple[float, float]]],
) -> float | None:
    """The error of the first tensor that exceeds `factor` times both the tolerance and what `allowances` gives it."""
    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape:  # a peer may return the same memory with fewer dimensions
            got = got.as_strided(wanted.shape, wanted.stride())
        if (error := worst_error(got, wanted)) > factor * TOLERANCE[dtype]:
            allowed, floor = allowances()[i]
            if worst_error(got, wanted, floor) > factor * allowed:
                return error
    return None


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _fewest_bytes(name: str, inputs: _Inputs, results: Sequence[Tensor]) -> int:
    """Each input read once and each result written once. A backward also reads what is saved.

    Of a mutated argument, such as a cache, only the elements that change count.
    """
    op, arguments = catalog.find(name), inputs.arguments
    moved = [*tensors_in(arguments, [key for key in arguments if key not in op.mutates]), *results]
    before = [tensor.clone() for tensor in inputs.written]
    outcome = (inputs.run(own(name, None)) or ()) if inputs.incoming or before else ()
    moved += [new[~same_bits(old, new)] for old, new in zip(before, inputs.written)]
    if inputs.incoming:
        reads = saved_names(op, op.positional(**arguments))
        moved += tensors_in(arguments, list(reads))
        moved += results[-1:] if "output" in reads else ()
        # A gradient that is handed on unchanged, or to two inputs, counts once.
        gradients = [*inputs.incoming, *outcome[len(results) : len(outcome) - len(before)]]
        moved += {gradient.data_ptr(): gradient for gradient in gradients if gradient is not None}.values()
    return _bytes(moved)


def _baselines(measure: Measure, make: Make, moved: int, arguments: Arguments, copies: int) -> dict[str, list[Work]]:
    if not measure.on_device:
        x = make.normal(*tensors_in(arguments)[0].shape)
        return {"torch.mul": [partial(torch.mul, x, x)]}
    sources = [make.normal(moved // 2 // make.dtype.itemsize // 8 * 8 + 8) for _ in range(copies)]
    return {"clone": [x.clone for x in sources], "neg": [x.neg for x in sources]}


def default_sizes(record: Record) -> Sizes:
    """The sizes that suit this machine."""
    if get_accelerator().device.type != "cuda":
        return {"forward": (32,), "training": (32,)} if record.sizes else {"forward": (1, 32, 1024), "training": (512,)}
    if record.sizes:
        return record.sizes
    return {
        "call": (1, 32),
        "recording": (1,),
        "unseen": (2,),
        "forward": (1, 32, 2048, 32768),
        "training": (2048, 16384),
    }


def jobs(
    name: str, record: Record, lineup: Mapping[str, Contender], sizes: Sizes, dtype: torch.dtype, wanted: str | None
) -> Iterator[Job]:
    """The jobs of the cases whose names hold `wanted`. An op that is not differentiable has none that record."""
    cases = list(record.benchmarks.items()) or [("typical", record.typical)]
    text = (wanted or "").strip().lower()
    for case, build in [item for item in cases if text in item[0].lower() or text == "all"] if text else cases[:1]:
        for measure, counts in sizes.items():
            if MEASURES[measure].grad and not catalog.find(name).differentiable:
                continue
            # Only opreg has plans to miss, and a compiled peer would recompile.
            entered = {key: c for key, c in lineup.items() if measure != "unseen" or op_of(c)}
            for tokens in counts:
                yield Job(name, case, build, tokens, measure, dtype, entered)
