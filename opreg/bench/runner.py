"""What is measured, and against what."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg import catalog
from opreg.accelerator import get_accelerator, triton_interprets
from opreg.bench.timing import Work, device_time, wall_times
from opreg.dispatch.call import as_tuple
from opreg.registry import get_op
from opreg.samples import Arguments, Make, Sized, differentiable, map_tensors, record_of, tensors_in, with_tensors
from opreg.testing.compare import TOLERANCE, worst_error

# From a call's arguments, by keyword, to work that is ready to time. None means that it cannot do this call.
Contender = Callable[..., Work | None]

ROTATION_BYTES = 400e6  # several times any L2
MOST_ROTATED = 100
UNSEEN_SIZES = range(2, 33)
# Other libraries round after every step, and some keep tables in half precision.
PEER_ALLOWANCE = 4


class Measure(NamedTuple):
    title: str
    baseline: str
    on_device: bool = False
    grad: bool = False
    backward: bool = False


MEASURES = {
    "call": Measure("one call, by the host's clock", "torch.mul"),
    "recording": Measure("one call, with autograd recording", "torch.mul", grad=True),
    "unseen": Measure("one call at a shape not seen before", "torch.mul"),
    "forward": Measure("forward", "copy", on_device=True),
    "training": Measure("forward + backward", "copy", on_device=True, grad=True, backward=True),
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
        measure, device = MEASURES[self.measure], get_accelerator().device
        make = Make(device, self.dtype)
        first = self._arguments(make, self.tokens)
        expected = as_tuple(_own(self.op, "torch")(**first)())
        moved = _fewest_bytes(self.op, first, expected, measure.backward)
        graphed = measure.on_device and device.type == "cuda"
        if self.measure == "unseen":
            sets = [self._arguments(make, tokens) for tokens in UNSEEN_SIZES]
        else:
            count = min(MOST_ROTATED, max(2, round(ROTATION_BYTES / moved))) if graphed else 1
            sets = [first, *[self._arguments(make, self.tokens) for _ in range(count - 1)]]
        incoming = [[make.normal(*t.shape).to(t.dtype) for t in expected] for _ in sets] if measure.backward else []
        if measure.backward:  # laid out like the results, as a model's would be
            incoming = [[torch.empty_like(t).copy_(g) for t, g in zip(expected, grads)] for grads in incoming]

        def works(contender: Contender, sets: Sequence[Arguments]) -> list[Work] | None:
            calls = [contender(**arguments) for arguments in sets]
            if calls[0] is None or not measure.backward:
                return calls[0] and calls  # type: ignore[return-value]
            leaves = [differentiable(self.op, arguments) for arguments in sets]
            return [partial(_with_backward, *parts) for parts in zip(calls, leaves, incoming)]

        def sample(contender: Contender) -> tuple[Tensor, ...] | None:
            fresh = self._arguments(Make(device, self.dtype), self.tokens)  # a peer may write to its inputs
            kept, incoming[:1] = incoming[:1], [[grad.clone() for grad in grads] for grads in incoming[:1]]
            calls = works(contender, [fresh])
            incoming[:1] = kept
            return calls and as_tuple(calls[0]())  # type: ignore[return-value]

        truth, ready, failures = sample(_own(self.op, "torch")), {}, {}
        for name, contender in self.contenders.items():
            try:
                if (actual := sample(contender)) is not None:
                    _verify(actual, truth, self.dtype, 1 if getattr(contender, "func", None) is _bound else PEER_ALLOWANCE)
                    ready[name] = works(contender, sets)
            except Exception as error:  # one broken contender should not cost the others their figures
                failures[name] = f"{type(error).__name__}: {error}"

        baselines = _baselines(measure, make, moved, sets)
        if graphed:
            torch.cuda.empty_cache()
            times = {name: _timed_alone(calls) for name, calls in {**baselines, **ready}.items()}
        else:
            times = wall_times({**baselines, **ready}, device, catalog.forget_plans if len(sets) > 1 else None)
        baseline = min(times.pop(name) for name in baselines)
        return Row(self.op, self.case, self.tokens, self.measure, moved, baseline, times, failures)

    def _arguments(self, make: Make, tokens: int) -> Arguments:
        arguments = self.build(make, tokens)
        leaves = differentiable(self.op, arguments) if MEASURES[self.measure].grad else []
        return with_tensors(arguments, leaves, [leaf.detach().requires_grad_() for leaf in leaves])


def _timed_alone(calls: Any) -> float:
    microseconds = device_time(calls)
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 2:
        torch.cuda.empty_cache()  # each graph has its own pool
    return microseconds


def _with_backward(forward: Work, leaves: list[Tensor], incoming: list[Tensor]) -> tuple[Tensor, ...]:
    results = as_tuple(forward())
    return *results, *torch.autograd.grad(results, leaves, incoming)


def _verify(actual: Any, expected: Any, dtype: torch.dtype, allowance: int) -> None:
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:  # a peer may return the same memory with fewer dimensions
            got = got.as_strided(wanted.shape, wanted.stride())
        error, _ = worst_error(got, wanted)
        if error > allowance * TOLERANCE[dtype]:
            raise ValueError(f"a result is off by {error:.2g} of its size")


def _fewest_bytes(name: str, arguments: Arguments, results: Sequence[Tensor], backward: bool) -> int:
    """Each input read once and each result written once. A backward also reads what is saved."""
    moved = [*tensors_in(arguments), *results]
    if backward:
        gradient = catalog.find(name).gradient
        reads = inspect.signature(gradient.formula).parameters if gradient else arguments
        saved = tensors_in({key: value for key, value in arguments.items() if key in reads})
        moved += [*results, *saved, *results[-1:] * ("output" in reads), *differentiable(name, arguments)]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in moved)


def _baselines(measure: Measure, make: Make, moved: int, sets: Sequence[Arguments]) -> dict[str, list[Work]]:
    if not measure.on_device:
        x = tensors_in(map_tensors(lambda tensor: tensor.detach().contiguous(), sets[0]))[0]
        return {"torch.mul": [partial(torch.mul, x, x)]}
    sources = [make.normal(moved // 2 // make.dtype.itemsize // 8 * 8 + 8) for _ in sets]
    return {"clone": [x.clone for x in sources], "neg": [x.neg for x in sources]}


def _bound(op: Any, /, **arguments: Any) -> Work:
    call = inspect.signature(op).bind(**arguments)
    return partial(op, *call.args, **call.kwargs)


def _own(name: str, backend: str | None) -> Callable[..., Work]:
    return partial(_bound, get_op(name, backend=backend))


def contenders(name: str) -> dict[str, Contender]:
    """The op as users call it, each backend that can run here, and the usual eager code."""
    accelerator, op, record = get_accelerator(), catalog.find(name), record_of(name)
    found: dict[str, Contender] = {"opreg": _own(name, None)}
    for backend in op.priorities():
        usable = backend not in catalog.BUILT_IN or accelerator.status(backend).available
        if usable and not (backend == "triton" and triton_interprets()) and (backend == "torch" or op.kernel(backend)):
            found[backend] = _own(name, backend)
    return {**found, "eager": record.eager} if record and record.eager else found


def default_sizes() -> dict[str, tuple[int, ...]]:
    """For each measure, the numbers of tokens that suit this machine."""
    if get_accelerator().device.type != "cuda":
        return {"forward": (1, 32, 1024), "training": (512,)}
    return {"call": (1, 32), "recording": (1,), "unseen": (2,), "forward": (1, 32, 2048, 32768), "training": (2048, 16384)}


def jobs(
    name: str,
    lineup: Mapping[str, Contender],
    sizes: Mapping[str, Sequence[int]],
    dtype: torch.dtype,
    all_cases: bool = False,
) -> Iterator[Job]:
    record = record_of(name)
    if record is None:
        return
    cases = list(record.benchmarks.items()) or [("typical", record.typical)]
    for case, build in cases if all_cases else cases[:1]:
        for measure, counts in sizes.items():
            # Only opreg has plans to miss, and a compiled peer would recompile.
            field = {key: c for key, c in lineup.items() if measure != "unseen" or getattr(c, "func", None) is _bound}
            for tokens in counts:
                yield Job(name, case, build, tokens, measure, dtype, field)
