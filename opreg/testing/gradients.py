"""Columns about autograd and the transforms built on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from opreg.dispatch.call import as_tuple
from opreg.samples import Arguments, differentiable, tensors_in, with_tensors
from opreg.testing.cell import Cell, Skip
from opreg.testing.compare import assert_close, assert_same_bits
from opreg.testing.values import assert_raises


def of_tensors(function: Callable[..., Any], arguments: Arguments, chosen: list[Tensor]) -> Callable[..., Any]:
    """`function` of the `chosen` tensors alone. It returns a tuple."""
    return lambda *tensors: as_tuple(function(**with_tensors(arguments, chosen, tensors)))


def gradient_subsets(cell: Cell) -> None:
    """Every subset of the floating inputs needs a gradient, and each result alone has one coming in."""
    arguments = cell.arguments()
    floating = [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point()]
    for size in range(1, len(floating) + 1):
        for chosen in combinations(floating, size):
            cell.assert_like_fallback(cell.op, arguments, chosen=chosen)
    count = len(as_tuple(cell.fallback(**arguments)))
    for i in range(count if count > 1 else 0):
        expected = cell.outcome(lambda i=i, **given: cell.fallback(**given)[i], arguments)
        cell.assert_agree(cell.outcome(lambda i=i, **given: cell.op(**given)[i], arguments), expected)


def kept_graph(cell: Cell) -> None:
    """Backward runs twice on one graph, and its incoming gradient also feeds a residual branch."""
    arguments, leaves = cell.leaves(cell.arguments())
    with cell.served(), cell.repeatable():
        results = as_tuple(cell.op(**arguments))
        branches = [torch.zeros_like(result, requires_grad=True) for result in results]
        sums = [result + branch for result, branch in zip(results, branches)]
        first, second = (
            torch.autograd.grad(sums, leaves + branches, cell.incoming(results), retain_graph=True) for _ in range(2)
        )
    assert_same_bits(second, first, "the second backward")
    assert_same_bits(first[len(leaves) :], cell.incoming(results), "the residual branch")


def checkpointing(cell: Cell) -> None:
    expected = cell.outcome(cell.fallback, cell.arguments())
    for reentrant in (False, True):
        arguments, leaves = cell.leaves(cell.arguments())
        with cell.served():
            results = checkpoint(of_tensors(cell.op, arguments, leaves), *leaves, use_reentrant=reentrant)
            torch.autograd.backward(results, cell.incoming(results))
        assert_close([leaf.grad for leaf in leaves], expected.gradients, cell.dtype, "gradient")


def recorded_writes(cell: Cell) -> None:
    """In place, autograd's rules hold: fine on a non-leaf, refused on a leaf. `out=` refuses autograd."""
    arguments, parameters = cell.arguments(), cell.definition.parameters
    tracked, leaves = cell.leaves(arguments)
    if "out" in parameters:
        assert_raises(RuntimeError, "out=", cell.op, **tracked, out=cell.fallback(**arguments))
    elif "inplace" in parameters:
        before = [leaf.clone() for leaf in leaves]
        assert_raises(RuntimeError, "leaf", cell.op, **tracked, inplace=True)
        assert_same_bits(leaves, before, "a refused call wrote")
        floating = [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point()]
        for chosen in (None, floating):
            with cell.served():
                actual = cell.outcome(partial(in_place, cell.op), arguments, chosen)
            cell.assert_agree(actual, cell.outcome(cell.fallback, arguments, chosen))
    else:
        raise Skip(f"{cell.name} writes no argument")


def in_place(op: Any, **arguments: Any) -> Any:
    """Write to copies, and return what they then hold."""
    tensors = tensors_in(arguments)
    return op(**with_tensors(arguments, tensors, [tensor.clone() for tensor in tensors]), inplace=True)


def second_derivative(cell: Cell) -> None:
    """A gradient penalty."""

    def penalty(function: Any, **arguments: Any) -> Tensor:
        results = as_tuple(function(**arguments))
        losses = [(result.square() * grad).sum() for result, grad in zip(results, cell.incoming(results))]
        gradients = torch.autograd.grad(losses, differentiable(cell.name, arguments), create_graph=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).square()

    arguments = cell.arguments()
    with cell.served():
        actual = cell.outcome(partial(penalty, cell.op), arguments)
    cell.assert_agree(actual, cell.outcome(partial(penalty, cell.fallback), arguments))


def transforms(cell: Cell) -> None:
    """`torch.func`, forward-mode AD and batched gradients, each after a plain call has stored a plan."""
    arguments = cell.arguments()
    chosen = differentiable(cell.name, arguments)
    tangents = cell.incoming(chosen)
    incoming = cell.incoming(as_tuple(cell.op(**arguments)))

    def duals(function: Any) -> Any:
        with forward_ad.dual_level():
            results = function(*map(forward_ad.make_dual, chosen, tangents))
            return [forward_ad.unpack_dual(result).tangent for result in results]

    def batched_gradients(function: Any) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in chosen]
        stacked = [torch.stack((grad, -grad)) for grad in incoming]
        return torch.autograd.grad(function(*leaves), leaves, stacked, is_grads_batched=True)

    for transform in (
        lambda function: torch.func.vmap(function)(*map(torch.stack, zip(chosen, tangents))),
        lambda function: torch.func.vjp(function, *chosen)[1](tuple(incoming)),
        lambda function: torch.func.jvp(function, tuple(chosen), tuple(tangents))[1],
        duals,
        batched_gradients,
    ):
        actual, expected = (transform(of_tensors(function, arguments, chosen)) for function in (cell.op, cell.fallback))
        assert all(tensor is not None for tensor in actual), "a tangent was dropped"
        assert_close(actual, expected, cell.dtype)


def autocast(cell: Cell) -> None:
    """Autocast around the forward only."""
    other = torch.float16 if cell.dtype == torch.bfloat16 else torch.bfloat16
    under_autocast = torch.autocast(cell.device.type, other)
    arguments = cell.arguments()
    lowered = cell.definition.autocast
    with under_autocast:
        cell.accepted(arguments)

    def expect(**given: Any) -> Any:
        """A built-in op lowers what it says, and nothing else. An outside one does what its fallback does."""
        given |= {name: given[name].to(other) for name in lowered}
        return (cell.fallback if cell.definition.check else under_autocast(cell.fallback))(**given)

    expected, follows = cell.outcome(expect, arguments), lowered or not cell.definition.check
    cell.op(**arguments)
    with cell.served():
        actual = cell.outcome(under_autocast(cell.op), arguments)
    replace(cell, dtype=torch.bfloat16 if follows else cell.dtype).assert_agree(actual, expected)
