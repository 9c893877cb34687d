"""What the torch backend's CPU kernels share: blocks that stay in cache, and planners that take only CPU calls."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import cast, sum_rows, upcast
from opreg.core.call import PLAIN, Call, as_result, as_tuple
from opreg.core.catalog import OpFunction, Planner
from opreg.core.spec import TensorSpec, arithmetic_dtype

# Elements that a CPU processes at a time, so that each pass after the first finds them in cache.
BLOCK = 1 << 19
# From this many blocks on, whole float32 copies cost a training step more than working the forward out again does.
MANY_BLOCKS = 2


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether a fallback may read `x`'s values, and use what is quick on a CPU but may not trace or transform."""
    return torch_private.is_eager() and x.is_cpu and type(x) in PLAIN


def exceeds_block(x: Tensor) -> bool:
    return bool(x.numel() > BLOCK)


def copies_much(x: Tensor) -> bool:
    """Whether `x` is large and in half precision, so that autograd would make whole float32 copies of it."""
    return x.element_size() == 2 and bool(x.numel() > MANY_BLOCKS * BLOCK)


def blocks(tensors: Sequence[Any], most: int | None = None, dim: int = 0) -> Iterator[Sequence[Any]]:
    """Cut tensors of one shape, or that broadcast to the first, into blocks of whole rows and about `most` elements.

    Whatever is not a tensor comes with every block.
    """
    lead, most = tensors[0], most or BLOCK
    if lead.numel() <= most or dim == lead.ndim - 1:
        yield tensors
        return
    size, axis = lead.shape[dim], dim - lead.ndim
    step = max(1, size * most // lead.numel())
    is_cut = [isinstance(t, Tensor) and t.ndim >= -axis and t.shape[axis] == size for t in tensors]
    for start in range(0, size, step):
        count = min(step, size - start)
        block = [t.narrow(axis, start, count) if cut else t for t, cut in zip(tensors, is_cut)]
        yield from blocks(block, most, dim + 1)


def cpu_blocks(*tensors: Any) -> Iterator[Sequence[Any]]:
    """`blocks` on a CPU. Other devices take all at once."""
    return blocks(tensors) if tensors[0].is_cpu else iter([tensors])


def for_cpu(prepare: Callable[[Call], OpFunction], fits: Callable[[Call], bool] = lambda call: True) -> Planner:
    """A torch kernel for the eager CPU calls that `fits` accepts. Other calls take the fallback.

    Autograd does not see inside it, so it may overwrite its temporaries. Its gradient comes from the op's backward.
    """

    def declines(call: Call) -> str | None:
        return None if call.device.type == "cpu" and fits(call) else "tuned for other calls"

    return Planner(prepare, declines, fills_outputs=False, any_size=True)


def in_float32_blocks(formula: OpFunction, fits: Callable[[Call], bool] = lambda call: True) -> Planner:
    """A CPU kernel that gives `formula` a backward op's arguments upcast, a block of rows at a time.

    Float32 copies of whole tensors would cost more than the arithmetic. Each result is summed to the shape of its
    output, as a bias's gradient is, and rounded once.
    """
    return for_cpu(
        lambda call: partial(_by_block, formula, list(call.problem.outputs)),
        lambda call: not call.recording and fits(call),
    )


def _by_block(formula: OpFunction, specs: Sequence[TensorSpec | None], *args: Any) -> Any:
    lead = args[0]

    def results(*block: Any) -> Sequence[Any]:
        return as_tuple(formula(*[upcast(x, lead) if _is_floating(x) else x for x in block]))

    if not exceeds_block(lead) or lead.ndim == 1:
        return as_result([spec and sum_rows(y, spec) for spec, y in zip(specs, results(*args))])
    is_sum = [spec and spec.shape[:-1] != lead.shape[:-1] for spec in specs]
    outputs: list[Any] = [
        spec and (lead.new_zeros(spec.shape, dtype=arithmetic_dtype(lead)) if sums else spec.allocate(lead.device))
        for spec, sums in zip(specs, is_sum)
    ]
    for block in blocks([*args, *outputs]):
        for target, y, sums in zip(block[len(args) :], results(*block[: len(args)]), is_sum):
            if target is not None:
                (target.add_ if sums else target.copy_)(y.sum_to_size(target.shape))
    return as_result([spec and cast(y, spec.dtype) for spec, y in zip(specs, outputs)])


def _is_floating(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
