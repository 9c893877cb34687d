"""`opreg.verify`, `opreg.trace`, the profiler's names and the log."""

import logging
import pickle

import pytest
import torch
import torch.nn.functional as F

import opreg
from opreg import ops
from opreg.ops.norm import norm_backward
from opreg.testing import Cell, Skip
from opreg.testing.cell import INNER_OPS
from opreg.testing.samples import Make


def right_norm(x, weight=None, eps=1e-6, *, weight_offset=0.0):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def one_element_off(x, *args, **options):
    y = right_norm(x, *args, **options)
    y[2, 5] += 0.25
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_wrong_element_is_named(dtype, register, device):
    register(ops.rms_norm, "mine", one_element_off, priority=99)
    x = Make(device, dtype).normal(300, 64)
    ops.rms_norm(x)  # a plan from before the block must not hide it
    with (
        opreg.verify(),
        pytest.raises(opreg.MismatchError, match=r"rms_norm: the mine .* at \[2, 5\].*x \[300, 64\]") as caught,
    ):
        ops.rms_norm(x)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.op, error.backend, str(error)) == ("rms_norm", "mine", str(caught.value))
    assert ops.rms_norm(x).shape == x.shape


@pytest.mark.parametrize(
    "fault", [lambda y: y * torch.nan, lambda y: y + torch.inf, torch.Tensor.double, lambda y: y[:1]]
)
def test_other_faults(fault, register):
    register(ops.rms_norm, "mine", lambda *args, **options: fault(right_norm(*args, **options)), priority=99)
    with opreg.verify(), pytest.raises(opreg.MismatchError):
        ops.rms_norm(torch.randn(3, 8))


def test_the_variable(register, set_variable):
    register(ops.rms_norm, "mine", one_element_off)
    op = opreg.get_op("rms_norm", backend="mine")
    set_variable("OPREG_VERIFY", " True\r")
    with pytest.raises(opreg.MismatchError):
        op(torch.randn(3, 8))
    set_variable("OPREG_VERIFY", "maybe")
    with pytest.raises(ValueError, match="OPREG_VERIFY must be 1 or 0"):
        op(torch.randn(4, 8))


def test_a_wrong_backward_kernel(register):
    register(ops.rms_norm, "mine", right_norm, priority=99)
    register(norm_backward, "mine", lambda grad, *rest: (grad.clone(), None, None, None))
    with opreg.verify():
        y = ops.rms_norm(torch.randn(3, 8, requires_grad=True))
        with pytest.raises(opreg.MismatchError, match=r"rms_norm in its backward .*mine"):
            y.backward(torch.randn(3, 8))


@pytest.mark.parametrize("factor", [2, 3])
def test_an_outside_ops_gradient_formula(factor, define):
    op = define(
        lambda x, y: x * x + y, gradient=opreg.Gradient(("x", "y"), lambda grads, x: (factor * x * grads[0], grads[0]))
    )
    op.register("mine", priority=99)(lambda x, y: x.square() + y)
    x, y = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    with opreg.verify():
        loss = op(x, y).sum()
    if factor == 2:
        torch.testing.assert_close(torch.autograd.grad(loss, (x, y)), (2 * x, torch.full_like(y, 3)))
    else:
        with pytest.raises(opreg.MismatchError, match="gradient 0"):
            loss.backward()


@pytest.mark.inference_ops
def test_in_place_is_applied_once(backend, device):
    make, op = Make(device, torch.float32), opreg.get_op("add_rms_norm", backend=backend)
    x, residual = make.normal(2, 3, 16)
    expected = op(x, residual)
    with opreg.verify():
        op(x, residual, inplace=True)
    torch.testing.assert_close((x, residual), expected)


def _outliers(x):
    scales = torch.ones_like(x, dtype=torch.float32)
    scales[..., ::7], scales[..., :1, :] = 20, scales[..., :1, :] * 30
    return (x * scales).to(x.dtype)


@pytest.mark.inference_ops
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * ("attention" in name)) for name in ops.__all__]
)
def test_hard_tensors_raise_no_false_alarm(name, backend, device):
    """Outliers, a gradient that cancels, and one that has overflowed."""
    if backend == "torch" or not opreg.core.catalog.find(name).has_kernel(backend):
        pytest.skip("there is no kernel to verify")
    for dtype in (torch.bfloat16, torch.float16, torch.float32)[: 3 if device.type == "cuda" else 1]:
        cell = Cell(None, name, backend, dtype)
        try:
            arguments = cell.arguments(tokens=200 if device.type == "cuda" else 5)
        except Skip:
            continue
        first = next(iter(arguments))
        arguments[first] = _outliers(arguments[first])
        with opreg.verify(), opreg.trace() as seen:
            incoming = [x for x in cell.incoming(cell.outcome(cell.op, arguments).results) if x is not None]
            for grads in (map(torch.ones_like, incoming), [grad.masked_fill(grad > 2, torch.inf) for grad in incoming]):
                cell.outcome(cell.op, arguments, incoming=list(grads))
        inner = {key for key in seen.counts if key[0] in INNER_OPS.get(name, ())}
        assert set(seen.counts) - inner == {(name, backend)}


def test_trace_counts_calls_and_gives_reasons(register):
    register(
        ops.rms_norm,
        "mine",
        right_norm,
        priority=99,
        supports=lambda x, *a, **k: "too wide" if x.shape[-1] > 8 else None,
    )
    narrow, wide = torch.randn(2, 8, requires_grad=True), torch.randn(2, 16)
    ops.rms_norm(narrow)
    with opreg.trace() as outer:
        with opreg.trace() as seen:
            for x in (narrow, narrow, wide):
                y = ops.rms_norm(x)
            ops.rms_norm(narrow).sum().backward()
            torch.func.vmap(ops.rms_norm)(wide)
        ops.add_rms_norm(wide, y, inplace=True)
    ops.rms_norm(wide)
    assert seen.counts == {("rms_norm", "mine"): 3, ("rms_norm", "torch"): 2}
    assert outer.counts == {**seen.counts, ("add_rms_norm", "torch"): 1}
    for text in ("mine: too wide; cuda, triton: x is on cpu", "torch.func", "_norm_backward has no mine kernel"):
        assert text in str(seen)


def test_the_profiler_shows_ops_by_name(device):
    x = torch.randn(2, 8, device=device)
    ops.rms_norm(x)
    with torch.autograd.profiler.profile() as old:
        ops.rms_norm(x)
    ops.rms_norm(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as new:
        for _ in range(3):
            ops.rms_norm(x)
    counts = [
        sum(event.name == "opreg::rms_norm" for event in events) for events in (old.function_events, new.events())
    ]
    assert counts == [1, 3]


def test_a_choice_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "opreg"):
        for _ in range(2):
            ops.softmax(torch.zeros(7, 1013))
    assert caplog.messages == ["softmax runs on torch for [[7, 1013]]: cuda, triton: x is on cpu"]
