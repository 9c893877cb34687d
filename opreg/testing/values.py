"""Columns about values: each sample's results and gradients, and bad arguments."""

from typing import Any

import torch
from torch import Tensor

from opreg.dispatch.call import as_tuple
from opreg.registry import get_op
from opreg.samples import Arguments, map_tensors, tensors_in
from opreg.testing.cell import Cell, Outcome
from opreg.testing.compare import assert_close, assert_same_bits, assert_same_strides


def values(cell: Cell) -> None:
    """The backend agrees with the fallback and with the other backends, repeats itself, and writes no input."""
    arguments = cell.arguments()
    expected = cell.outcome(cell.fallback, arguments)
    incoming = cell.incoming(expected.results)
    untouched = [*tensors_in(arguments), *incoming]
    before = [tensor.clone() for tensor in untouched]

    with cell.served():
        _poison(expected)
        actual = cell.outcome(cell.op, arguments, incoming=incoming)
        assert_same_bits(untouched, before, "an input was written")
        if cell.backend != "torch":
            cell.assert_agree(actual, expected)
        # The second call takes the stored plan, and without gradients to record it takes another.
        if cell.backend != "torch" and (cell.device.type != "cpu" or cell.sample == "typical"):
            with cell.repeatable():
                first = (
                    actual if cell.record.repeats_by_default else cell.outcome(cell.op, arguments, incoming=incoming)
                )
                again = cell.outcome(cell.op, arguments, incoming=incoming)
            assert_same_bits([*again.results, *again.gradients], [*actual.results, *first.gradients], "a repeat")
            cell.assert_agree(again, expected)
            assert_same_bits(as_tuple(cell.op(**arguments)), actual.results, "a call without autograd")

    if cell.backend == "torch":
        exact = map_tensors(lambda t: t.double() if t.is_floating_point() else t, arguments)
        truth = cell.outcome(cell.record.reference, exact, incoming=[grad.double() for grad in incoming])
        cell.assert_agree(expected, truth)
        cell.assert_agree(actual, truth)  # a quicker form of the fallback, such as SDPA
        assert_close(as_tuple(cell.op(**arguments)), truth.results, cell.dtype)  # and one for calls without autograd
        return
    assert_same_strides(actual.results, as_tuple(get_op(cell.name, backend="torch")(**arguments)))
    for other in ("cuda", "triton"):
        if other == cell.backend:
            break  # each pair is compared once
        rival = get_op(cell.name, backend=other)
        if rival.explain(**arguments).backend == other:
            cell.assert_agree(actual, cell.outcome(rival, arguments, incoming=incoming))


def _poison(outcome: Outcome) -> None:
    """Leave NaN in the blocks that the allocator hands out next, so that an unwritten element cannot look right."""
    like = [tensor for tensor in (*outcome.results, *outcome.gradients) if tensor is not None]
    blocks = [torch.full_like(tensor, torch.nan) for tensor in like * 2 if tensor.is_floating_point()]
    del blocks


def write_modes(cell: Cell, arguments: Arguments) -> list[Arguments]:
    """The call again with each way of writing that the op has, on tensors of its own."""
    modes: list[Arguments] = []
    if "inplace" in cell.definition.parameters:
        modes.append({**map_tensors(clone_strided, arguments), "inplace": True})
    if "out" in cell.definition.parameters:
        modes.append({**arguments, "out": torch.full_like(cell.fallback(**arguments), torch.nan)})
    return modes


def clone_strided(tensor: Tensor) -> Tensor:
    """A copy with the same strides and offset, and the same values between its elements."""
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage()).clone()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def writes(cell: Cell) -> None:
    """`inplace=` and `out=` return their targets, bump their versions, and write nothing else."""
    arguments = cell.arguments()
    expected = as_tuple(cell.fallback(**arguments))
    for call in write_modes(cell, arguments):
        tensors = tensors_in(call)
        copies = {id(tensor): clone_strided(tensor) for tensor in tensors}
        watchers = {id(t): _save_for_backward(t) for t in tensors if t.is_floating_point()}
        with cell.served():
            results = as_tuple(cell.op(**call))
        assert_close(results, expected, cell.dtype)
        for result in results:
            assert id(result) in copies, "the result is not the tensor that was to be written"
            assert_raises(RuntimeError, "modified by an inplace", watchers[id(result)].backward)
            copies[id(result)].copy_(result)
        assert_same_bits(
            [storage_of(tensor) for tensor in tensors], [storage_of(copies[id(t)]) for t in tensors], "a stray write"
        )


def _save_for_backward(tensor: Tensor) -> Tensor:
    return (torch.ones((), device=tensor.device, requires_grad=True) * tensor).sum()


def storage_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def assert_raises(kind: type[Exception], text: str, function: Any, **arguments: Any) -> str:
    try:
        function(**arguments)
    except kind as error:
        assert text in str(error), f"expected {text!r} in {str(error)!r}"
        return str(error)
    raise AssertionError(f"expected {kind.__name__} with {text!r}, but nothing was raised")


def invalid(cell: Cell) -> None:
    """Bad arguments get the fallback's error, which names the op, and nothing is written."""
    cell.op(**cell.arguments())  # a stored plan must not let them through
    for sample, kind, text in cell.record.invalid.values():
        arguments = sample(cell.make())
        if "inplace" in cell.definition.parameters:
            arguments.setdefault("inplace", True)
        tensors = [tensor for tensor in tensors_in(arguments) if not tensor.is_meta]
        before = [tensor.clone() for tensor in tensors]
        message = assert_raises(kind, text, cell.op, **arguments)
        assert message.startswith(f"{cell.name}: "), f"the error does not name the op: {message}"
        assert message == assert_raises(kind, text, get_op(cell.name, backend="torch"), **arguments)
        assert_same_bits(tensors, before, "a refused call wrote")
