"""What is particular to the losses. The matrix covers the rest."""

import pytest
import torch
import torch.nn.functional as F

import opreg
from opreg.backends import chunks
from opreg.samples import Make
from opreg.samples.loss import labels_of, linear_reference
from opreg.testing import assert_close

pytestmark = pytest.mark.inference_ops


@pytest.fixture(params=["cross_entropy", "linear_cross_entropy"])
def loss(request, backend, device):
    """A function of labels, and the tensors that it differentiates."""
    make, op = Make(device, torch.float32), opreg.get_op(request.param, backend=backend)
    shapes = [(4, 200)] if request.param == "cross_entropy" else [(4, 8), (200, 8)]
    leaves = [make.normal(*shape).requires_grad_() for shape in shapes]
    return lambda labels, **options: op(*leaves, torch.tensor(labels, device=device), **options), leaves


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_label_ignored(reduction, loss, device):
    function, leaves = loss
    result = function([-100] * 4, reduction=reduction)
    expected = F.cross_entropy(torch.ones(4, 2), torch.full((4,), -100), reduction=reduction)
    torch.testing.assert_close(result.cpu(), expected, equal_nan=True)
    assert all(grad.eq(0).all() for grad in torch.autograd.grad(result.sum(), leaves))


@pytest.mark.parametrize("label", [200, -1, 2**32])
def test_a_bad_label_is_an_error_on_a_cpu(label, loss, device):
    if device.type != "cpu":
        pytest.skip("on a GPU it is an assert")
    with pytest.raises(ValueError, match=f"labels must lie in 0 .. 199, for 200 classes.*holds {label}"):
        loss[0]([0, -100, label, 5])


@pytest.mark.parametrize("label", [200, 2**32])
@pytest.mark.parametrize("kernel", ["cuda", "triton"])
def test_a_bad_label_is_an_assert_on_a_gpu(label, kernel, gpu, python):
    code = f"""
        import torch, opreg
        print(opreg.ops.cross_entropy(torch.ones(1, 200, device="cuda"), torch.tensor([{label}], device="cuda")).item())
    """
    assert "a label is outside the classes" in python(code, check=False, OPREG_BACKEND=kernel)


def test_the_logits_can_be_used_again(backend, device):
    make = Make(device, torch.float32)
    x, labels = make.normal(5, 300).requires_grad_(), labels_of(300, 5)(make)
    results = []
    for function in (opreg.get_op("cross_entropy", backend=backend), F.cross_entropy):
        logits = 2 * x
        total = function(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()
        results.append([total, *torch.autograd.grad(total, x), logits])
    assert_close(*results, torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_many_chunks(reduction, backend, device, monkeypatch):
    monkeypatch.setattr(chunks, "FEWEST_LOGITS", 1)
    make = Make(device, torch.float32)
    tensors, labels = [make.normal(3, 9, 4), make.normal(37, 4), make.normal(37)], labels_of(37, 3, 9)(make)
    grad, results = make.normal(3, 9) if reduction == "none" else make.normal(), []
    op = opreg.get_op("linear_cross_entropy", backend=backend)
    for function, dtype in ((op, torch.float32), (linear_reference, torch.float64)):
        x, weight, bias = leaves = [tensor.to(dtype).requires_grad_() for tensor in map(torch.clone, tensors)]
        result = function(x, weight, labels, bias=bias, reduction=reduction)
        results.append([result, *torch.autograd.grad(result, leaves, grad.to(dtype))])
    assert_close(*results, torch.float32)


def test_float16_keeps_small_gradients_for_a_loss_scale(backend, device):
    make = Make(device, torch.float16)
    tensors, labels = [make.normal(16, 8), make.normal(20000, 8) / 8], make.integers(4, 16)
    op, results = opreg.get_op("linear_cross_entropy", backend=backend), []
    for function, dtype in ((op, torch.float16), (linear_reference, torch.float64)):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        results.append(torch.autograd.grad(function(*leaves, labels) * 2**15, leaves)[1][4:])
    assert (results[0] - results[1]).norm() <= 2**-10 * results[1].norm()


def test_all_the_logits_are_never_held(backend, gpu):
    make = Make(gpu, torch.bfloat16)
    x, weight = make.normal(8192, 128).requires_grad_(), make.normal(32000, 128).requires_grad_()
    op, labels = opreg.get_op("linear_cross_entropy", backend=backend), make.integers(32000, 8192)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    op(x, weight, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < 8192 * 32000 * 2 / 2
