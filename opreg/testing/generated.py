"""Generated cases: seeded combinations of what the other columns vary one at a time.

A cell draws one call from the op's record, and makes it several times: with other layouts of the inputs and of the
incoming gradients, other subsets of gradients, unused results, and in other modes. The sizes stay the same, so a plan
or a library's cache that ignores a stride serves the wrong call, and shows. Every backend gets the same cases.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opreg.registry import get_op
from opreg.testing.cell import Cell, Skip
from opreg.testing.compare import assert_same_bits, assert_same_strides
from opreg.testing.expected import Expected
from opreg.testing.gradients import changeable_results, changing
from opreg.testing.samples import Arguments, Formula, Make, differentiable, may_need_gradient, tensors_in, with_tensors
from opreg.testing.step import Gradients, Outcome, Step, clone_strided, storage_of
from opreg.testing.strides import laid_out
from opreg.testing.tracing import traced, under_a_mode
from opreg.testing.writes import write_modes
from opreg.tools.verify import verify

CASES_PER_CELL = 3

Mode = Callable[[Cell, Expected], None]  # runs the expected step in some way, and asserts that it is met


def _eager(cell: Cell, expected: Expected) -> None:
    with cell.served() if _trains_as_usual(cell, expected.step) else nullcontext():
        actual = expected.step.run(cell.op)
    expected.assert_met(actual)
    assert_same_strides(actual.results, cell.results(get_op(cell.name, backend="torch"), expected.step.arguments))


def _trains_as_usual(cell: Cell, step: Step) -> bool:
    """Whether the kernels compute every gradient that is wanted."""
    return set(map(id, step.chosen)) <= set(map(id, differentiable(cell.name, step.arguments)))


def _within(context: Callable[[Cell], AbstractContextManager[object]]) -> Mode:
    def mode(cell: Cell, expected: Expected) -> None:
        with context(cell):
            actual = expected.step.run(cell.op)
        expected.assert_met(actual)

    return mode


def _wrapped(wrap: Callable[[Formula], Formula]) -> Mode:
    return lambda cell, expected: expected.assert_met(expected.step.run(wrap(cell.op)))


def _inference(cell: Cell, expected: Expected) -> None:
    with torch.inference_mode():
        results = cell.results(cell.op, expected.step.arguments)
    expected.assert_results([result.clone() for result in results])


def _written(cell: Cell, expected: Expected) -> None:
    arguments = expected.step.arguments
    is_broadcast = any(0 in tensor.stride() for tensor in tensors_in(arguments))
    for call in [arguments] if is_broadcast else write_modes(cell, arguments) or [arguments]:
        expected.assert_results(cell.results(cell.op, call))


def _changed(cell: Cell, expected: Expected) -> None:
    which, step = changeable_results(cell, expected.step.arguments), expected.step
    doubled = cell.expected(step.arguments, step.chosen, step.incoming, partial(changing, which, in_place=False))
    doubled.assert_met(step.run(changing(which, cell.op)))


def _batched_gradients(cell: Cell, expected: Expected) -> None:
    """`is_grads_batched`, over the incoming gradients and their negatives."""
    grads = [None if grad is None else torch.stack((-grad, grad)) for grad in expected.step.incoming]
    results, batches = replace(expected.step, incoming=grads).run(cell.op, is_grads_batched=True)
    expected.assert_met(Outcome(results, tuple(None if batch is None else batch[1] for batch in batches)))


def _with_graph_of_gradients(cell: Cell, expected: Expected) -> None:
    expected.assert_met(expected.step.run(cell.op, create_graph=True))


def _graphed(cell: Cell, expected: Expected) -> None:
    if cell.device.type != "cuda" or os.getenv("PYTORCH_NO_CUDA_MEMORY_CACHING"):  # a capture needs that cache
        return _eager(cell, expected)
    expected.step.run(cell.op)  # cuBLAS and cuDNN cannot start up in a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = expected.step.run(cell.op)
    graph.replay()
    expected.assert_met(actual)


def _autocast(cell: Cell, expected: Expected) -> None:
    """Autocast to the cell's own dtype, which should not change a built-in op's results."""
    enabled = cell.dtype != torch.float32 and cell.definition.check is not None
    autocast = torch.autocast(cell.device.type, cell.dtype if enabled else None, enabled)
    expected.assert_met(expected.step.run(autocast(cell.op)))


# Each mode, and how often it is drawn.
MODES: dict[str, tuple[Mode, int]] = {
    "eager": (_eager, 8),
    "inference": (_inference, 2),
    "written": (_written, 2),
    "changed in place": (_changed, 2),
    "batched gradients": (_batched_gradients, 1),
    "create_graph": (_with_graph_of_gradients, 1),
    "graphed": (_graphed, 1),
    "autocast": (_autocast, 1),
    "verified": (_within(lambda cell: verify()), 1),
    "deterministic": (_within(Cell.repeatable), 1),
    "checkpointed": (_wrapped(lambda op: partial(checkpoint, op, use_reentrant=False)), 1),
    "under a dispatch mode": (_wrapped(under_a_mode), 2),
    "compiled": (_wrapped(partial(traced, dynamic=False)), 1),
    "compiled with symbolic sizes": (_wrapped(traced), 1),
}


def _draw_call(cell: Cell, make: Make, rng: Random) -> Arguments:
    """A call from the record's own generator or, if it has none, one of its samples."""
    record = cell.record
    if record.drawn:
        return record.drawn(make, rng)
    typical = lambda make: record.typical(make, rng.randint(1, 40))  # noqa: E731
    return rng.choice([typical, typical, *record.quick.values(), *record.thorough.values()])(make)


def _with_new_layouts(cell: Cell, drawn: Arguments, rng: Random) -> Arguments:
    """A mutating op gets no broadcast target or index, which would make several tokens write one element."""
    tensors, written = tensors_in(drawn), set(map(id, cell.written(drawn)))
    distinct = written | {id(x) for x in tensors if written and not x.is_floating_point()}
    layouts = zip(tensors, *laid_out(tensors, rng))
    return with_tensors(
        drawn, tensors, [x if id(x) in distinct and name == "broadcast" else y for x, y, name in layouts]
    )


def _describe(arguments: Arguments) -> str:
    def text(value: object) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype)[6:]}{list(value.shape)}/{list(value.stride())}+{value.storage_offset()}"
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else repr(value)

    return ", ".join(f"{name}={text(value)}" for name, value in arguments.items())


def generated(cell: Cell) -> None:
    """Draw a call from the seed that the cell's sample names, and check it in several layouts and modes."""
    rng = Random(f"{cell.name} {cell.sample}")
    drawn = _draw_call(cell, cell.make(rng.getrandbits(31)), rng)
    dense_grads = cell.incoming(cell.results(cell.fallback, drawn))
    arguments, skipped = drawn, list[Skip]()
    for case in range(CASES_PER_CELL):
        if case != 1:  # the second case keeps the inputs of the first, so that only a gradient's layout differs
            arguments = _with_new_layouts(cell, drawn, rng)
        floating = may_need_gradient(cell.name, arguments)
        chosen = differentiable(cell.name, arguments)
        if rng.random() < 0.4:
            chosen = rng.sample(floating, rng.randint(min(1, len(floating)), len(floating)))
        grads, names = laid_out([grad for grad in dense_grads if grad is not None], rng)
        unused = rng.randrange(3 * len(grads)) if len(grads) > 1 else None
        used = iter([None if i == unused else grad for i, grad in enumerate(grads)])
        incoming = [None if grad is None else next(used) for grad in dense_grads]
        (mode,) = rng.choices(list(MODES), [weight for _, weight in MODES.values()])
        try:
            _check(replace(cell, sample="typical"), arguments, chosen, incoming, MODES[mode][0])
        except Skip as reason:
            skipped.append(reason)
        except Exception as error:  # a kernel under test may raise anything
            wanted = [i for i, tensor in enumerate(tensors_in(arguments)) if any(tensor is x for x in chosen)]
            raise AssertionError(
                f"case {case}, {mode}: {type(error).__name__}: {error}\n{cell.name}({_describe(arguments)}), with "
                f"gradients for tensors {wanted}, from incoming ones that are {names}"
            ) from error
    if len(skipped) == CASES_PER_CELL:
        raise skipped[0]


def _check(cell: Cell, arguments: Arguments, chosen: list[Tensor], incoming: Gradients, mode: Mode) -> None:
    cell.accepted(arguments)
    inputs = [*tensors_in(arguments), *[grad for grad in incoming if grad is not None]]
    before = list(map(clone_strided, inputs))
    expected = cell.expected(arguments, chosen, incoming)
    if cell.backend == "torch":
        expected.assert_met(expected.fallback, by_formula=True)
    mode(cell, expected)
    assert_same_bits(list(map(storage_of, inputs)), list(map(storage_of, before)), "an input's memory was written")
