"""Rotary embedding in torch: the fallback, and two faster paths for a CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.backends.torch import upcast
from opreg.backends.torch.cpu import blocks
from opreg.core.call import Call, as_result, picker
from opreg.core.catalog import OpFunction, Planner
from opreg.core.spec import TensorSpec, arithmetic_dtype
from opreg.problems.rotary import Geometry, Rotation

FEW_ELEMENTS = 1 << 15  # up to this size, the number of torch calls matters more than the cache


def rotate(problem: Rotation) -> Any:
    """The fallback. It is the rotate-half formula, which Inductor compiles to a faster kernel than a flip of pairs."""
    geometry, results = problem.geometry, []
    cos, sin = _rows(geometry, problem.inputs[0], problem.cos, problem.sin, problem.index, problem.offset)
    cos = cos if geometry.per_channel else _joined(geometry, cos, cos)
    sin = sin if geometry.per_channel and not geometry.transposed else _joined(geometry, *_sines(geometry, sin))
    for x in problem.inputs:
        whole = geometry.rotated == x.shape[-1]
        head = upcast(x if whole else x[..., : geometry.rotated])
        a, b = _sides(geometry, head)
        turned = _joined(geometry, b, -a) if geometry.transposed else _joined(geometry, -b, a)
        y = torch.addcmul(head * cos, turned, sin).to(x.dtype)
        results.append(y if whole else torch.slice_scatter(x, y, -1, 0, geometry.rotated))
    return as_result(results)


def _rows(
    geometry: Geometry, x: Tensor, cos: Tensor, sin: Tensor, index: Tensor | None, offset: int, checked: bool = False
) -> list[Tensor]:
    """The tables' rows for these tokens, ready to broadcast against x. `checked` says that `index` is in range."""
    tables = [cos, sin]
    if index is not None:
        rows = index.long()
        if not geometry.gathers:
            rows = rows.unsqueeze(-1) + torch.arange(geometry.length, device=x.device)
            rows = rows if x.ndim == 4 else rows.flatten()
        # Send every bad row just past the end, where each device and compiler notices it. Left alone, a negative
        # one may wrap around, and a huge one be cut to 32 bits.
        rows = rows if checked else torch.where(rows < 0, len(cos), rows).clamp(max=len(cos))
        tables = [table.index_select(0, rows.flatten()).unflatten(0, rows.shape) for table in tables]
    elif cos.ndim == 2:
        tables = [table[offset : offset + geometry.length] for table in tables]
    if cos.ndim < x.ndim and not (geometry.heads_first and tables[0].shape[:-2] in ((), (1,))):  # else it broadcasts
        tables = [table.unsqueeze(-3 if geometry.heads_first else -2) for table in tables]
    return [upcast(tables[0], x), upcast(tables[1], x)]


def _sides(geometry: Geometry, x: Tensor) -> Sequence[Tensor]:
    """Views of the first and of the second channel of each pair."""
    return (x[..., ::2], x[..., 1::2]) if geometry.interleaved else x.tensor_split(2, -1)


def _joined(geometry: Geometry, a: Tensor, b: Tensor) -> Tensor:
    """The inverse of `_sides`: a tensor whose pairs of channels come from `a` and `b`."""
    if geometry.interleaved:  # `flatten` has no rule for batched gradients
        return torch.stack((a, b), -1).reshape(*a.shape[:-1], 2 * a.shape[-1])
    return torch.cat((a, b), -1)


def _sines(geometry: Geometry, sin: Tensor) -> Sequence[Tensor]:
    """The sines that the first and the second result of each pair need, without their signs."""
    if not geometry.per_channel:
        return sin, sin
    return _sides(geometry, sin)[:: -1 if geometry.transposed else 1]


def _rotate_into(geometry: Geometry, aliased: bool, y: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Write the rotation of `x` to `y`. `aliased` says that they are the same memory."""
    wide = upcast(x)
    scratch = aliased or wide is not x
    cos = cos if geometry.per_channel else _joined(geometry, cos, cos)
    total = wide * cos if scratch else torch.mul(wide, cos, out=y)
    (a, b), (sin_a, sin_b) = _sides(geometry, wide), _sines(geometry, sin)
    sign = -1 if geometry.transposed else 1
    if geometry.interleaved:  # strided arithmetic is not vectorized, and `complex` is the quickest way to swap pairs
        swapped = torch.view_as_real(torch.complex(b, a)).flatten(-2)
        total.addcmul_(swapped, _joined(geometry, -sin_a, sin_b), value=sign)
    else:
        total_a, total_b = _sides(geometry, total)
        total_a.addcmul_(b, sin_a, value=-sign)
        total_b.addcmul_(a, sin_b, value=sign)
    if scratch:
        y.copy_(total)


def _in_few_steps(problem: Rotation) -> OpFunction:
    """A rotation in the fewest torch calls, for small tensors, where a call costs more than its arithmetic."""
    half, per_channel = int(problem.geometry.rotated // 2), problem.geometry.per_channel
    ones = torch.ones(half, dtype=arithmetic_dtype(problem.inputs[0]), device="cpu")
    signs = torch.cat((-ones, ones))

    def run(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        cos, sin = (cos, sin * signs) if per_channel else (torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1))
        return [(wide := upcast(x)).mul(cos).addcmul_(wide.roll(half, -1), sin) for x in inputs]

    def rounded(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [y.to(dtype=x.dtype) for x, y in zip(inputs, run(inputs, cos, sin))]

    return run if ones.dtype == problem.inputs[0].dtype else rounded


def _in_blocks(
    geometry: Geometry, specs: Sequence[TensorSpec | None], inputs: Sequence[Tensor], cos: Tensor, sin: Tensor
) -> list[Tensor]:
    """Rotate each input in blocks that fit the cache: into a new tensor, or in place if its spec is None."""
    results, rotated = [], geometry.rotated
    for x, spec in zip(inputs, specs):
        y = x.new_empty_strided(spec.shape, spec.stride()) if spec else x
        results.append(y)
        if rotated < x.shape[-1]:
            if spec:
                y[..., rotated:] = x[..., rotated:]
            x, y = x[..., :rotated], y[..., :rotated]
        for block in blocks([y, x, cos, sin]):
            _rotate_into(geometry, not spec, *block)
    return results


def _suits_few_steps(call: Call) -> bool:
    """Whether `_in_few_steps` applies: a small, out-of-place, rotate-half forward of whole heads of dense inputs."""
    problem, geometry = call.problem, call.problem.geometry
    plain = not (call.written or geometry.interleaved or geometry.transposed)
    small = 0 < problem.inputs[0].numel() <= FEW_ELEMENTS and geometry.rotated == problem.inputs[0].shape[-1]
    pairs = zip(problem.inputs, problem.outputs)
    return (
        plain and small and all(n == 1 or a == b for x, y in pairs for n, a, b in zip(x.shape, x.stride(), y.stride()))
    )


def _prepare(call: Call) -> OpFunction:
    problem: Rotation = call.problem
    inputs = picker([call.path_of(x) for x in problem.inputs])
    tables = picker([call.path_of(table) for table in (problem.cos, problem.sin)])
    index_at = None if problem.index is None else call.path_of(problem.index)[0]
    offset_at = call.op.parameters.index("offset")
    few_steps = _in_few_steps(problem) if _suits_few_steps(call) else None

    def run(geometry: Geometry, specs: Sequence[TensorSpec | None], *args: Any) -> Any:
        index = None if index_at is None else args[index_at]
        rows = _rows(geometry, args[0], *tables(args), index, args[offset_at], True)  # type: ignore[call-arg]
        return as_result(
            few_steps(inputs(args), *rows) if few_steps else _in_blocks(geometry, specs, inputs(args), *rows)
        )

    return partial(run, problem.geometry, [y if isinstance(y, TensorSpec) else None for y in problem.outputs])


on_cpu = Planner(_prepare, declines=lambda call: None if call.device.type == "cpu" else "tuned for CPUs", any_size=True)
