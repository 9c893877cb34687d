"""What is particular to the losses. The matrix covers the rest."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import opreg
from opreg.accelerator import Gpu
from opreg.backends.torch import loss_chunks
from opreg.problems.matmul import multiplies_into_float32
from opreg.testing import Cell, assert_close
from opreg.testing.memory import peak_bytes
from opreg.testing.samples import Make
from opreg.testing.samples.loss import labels_of, linear_reference, linear_usual, weights_of
from opreg.testing.tracing import traced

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
@pytest.mark.parametrize("width", [4, 40], ids=["summed-weight-gradient", "kept-logits"])
def test_many_chunks(reduction, width, backend, device, monkeypatch):
    for name, value in (("FEWEST_LOGITS", 1), ("MOST_TOKENS", 8), ("SCALED_LOGITS", 400)):
        monkeypatch.setattr(loss_chunks, name, value)
    make = Make(device, torch.float32)
    tensors, labels = (
        [make.normal(3, 9, width), make.normal(37, width) * 2 / width**0.5, make.normal(37)],
        labels_of(37, 3, 9)(make),
    )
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


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("scale", [64.0, 1e4, -1e4])
def test_float16_with_a_large_logit_scale(tokens, scale, backend, device):
    x, weight = torch.eye(2, dtype=torch.float16, device=device).repeat(2, 1, 1)
    x, labels = x[:1].repeat(tokens, 1).requires_grad_(), torch.full((tokens,), int(scale > 0), device=device)
    loss = opreg.get_op("linear_cross_entropy", backend=backend)(x, weight.requires_grad_(), labels, logit_scale=scale)
    size, (dx, d_weight) = abs(scale), torch.autograd.grad(loss, (x, weight))
    expected = torch.tensor([[size, -size]], dtype=torch.float64, device=device)
    assert loss.item() == size
    assert_close([dx, d_weight[:, 0]], [expected.expand(tokens, 2) / tokens, expected[0]], torch.float16)


def test_few_tokens_take_no_more_memory_than_the_plain_formula(backend, device):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in Triton's interpreter")
    make = Make(device, torch.bfloat16)
    x, weight, labels = make.normal(16, 1024), make.normal(4000, 1024) / 32, make.integers(4000, 16)

    def step(function):
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return lambda: torch.autograd.grad(function(*leaves, labels), leaves)

    op = opreg.get_op("linear_cross_entropy", backend=backend)
    ours, plain = (peak_bytes(step(function), device) for function in (op, linear_usual))
    assert ours <= 1.1 * plain


@pytest.fixture
def cublas():
    """torch's settings for cuBLAS, with fp16 accumulation turned off again afterwards."""
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize(
    ("hip", "arch", "library", "accumulates_in_half", "expected"),
    [
        (None, 90, "Cublas", False, [True, True]),
        (None, 75, "Cublas", False, [True, False]),
        (None, 90, "Cublas", True, [False, True]),
        ("7.0", 0, "Cublaslt", False, [True, True]),
        ("7.0", 0, "Ck", False, [False, False]),
    ],
)
def test_a_float32_product_is_asked_only_where_torch_has_it(
    hip, arch, library, accumulates_in_half, expected, cublas, monkeypatch
):
    gpu = SimpleNamespace(is_rocm=hip is not None, gpu=Gpu(arch, 1, 0))
    monkeypatch.setattr("opreg.problems.matmul.get_accelerator", lambda device: gpu)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: getattr(torch._C._BlasBackend, library))
    cublas.allow_fp16_accumulation = accumulates_in_half
    halves = torch.float16, torch.bfloat16
    assert [multiplies_into_float32(torch.device("cuda"), dtype) for dtype in halves] == expected


def test_training_with_fp16_accumulation_allowed(backend, gpu, cublas):
    cublas.allow_fp16_accumulation = True
    cell = Cell(None, "linear_cross_entropy", backend, torch.float16, "many-tokens")
    cell.assert_right(cell.op, cell.arguments())


def test_compiled_with_fixed_sizes(backend):
    cell = Cell(None, "linear_cross_entropy", backend, torch.float32, "mean")
    cell.assert_right(traced(cell.op, dynamic=False), cell.arguments())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_class_weight_is_torchs_weight(reduction, smoothing, backend, device):
    make, options = Make(device, torch.float32), {"reduction": reduction, "label_smoothing": smoothing}
    x, labels, weight = make.normal(9, 131).requires_grad_(), labels_of(131, 9)(make), weights_of(262)(make)[::2]
    ours = opreg.get_op("cross_entropy", backend)(x, labels, class_weight=weight, **options)
    theirs = F.cross_entropy(x.double(), labels, weight.double(), **options)
    assert_close(*[(loss, *torch.autograd.grad(loss.sum(), x)) for loss in (ours, theirs)], torch.float32)


@pytest.mark.parametrize("options", [{"class_weight": [1e4, 1e4]}, {"z_loss": 1.0}], ids=["class_weight", "z_loss"])
def test_float16_with_large_gradients_of_the_logits(options, backend, device):
    x, weight = torch.eye(2, dtype=torch.float16, device=device).repeat(2, 1, 1)
    options = {
        name: torch.tensor(value, device=device) if name != "z_loss" else value for name, value in options.items()
    }
    leaves, labels = [(100 * x).requires_grad_(), weight.requires_grad_()], torch.tensor([1, 0], device=device)
    ours = opreg.get_op("linear_cross_entropy", backend)(*leaves, labels, **options)
    theirs = linear_reference(*[leaf.double() for leaf in leaves], labels, **options)
    assert_close(*[torch.autograd.grad(loss, leaves) for loss in (ours, theirs)], torch.float16)


def test_an_unlikely_label_among_many_classes_keeps_its_gradient_exact(device):
    weight, labels = Make(device, torch.float32).normal(50_000, 32).requires_grad_(), torch.arange(32, device=device)
    op = opreg.get_op("linear_cross_entropy", backend="torch")
    (found,) = torch.autograd.grad(op(torch.eye(32, device=device), weight, labels, reduction="sum"), weight)
    torch.testing.assert_close(found.diagonal(), weight.detach().softmax(0).diagonal() - 1, rtol=2**-22, atol=0)
