"""What is particular to softmax. The matrix covers the rest."""

from itertools import product

import pytest
import torch

import opreg
from opreg.testing import assert_close
from opreg.testing.samples import Make
from opreg.testing.samples.softmax import mask_of, reference
from opreg.testing.strides import shifted, stepped

pytestmark = pytest.mark.inference_ops


def with_gradients(function, grad, x, mask, *biases, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, *biases)]
    y = function(leaves[0], mask, leaves[1:], **options)
    return [y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


@pytest.mark.parametrize(
    "n",
    [31, 32, 128, 129, 256, 259, 512, *(pytest.param(n, marks=pytest.mark.xdist_group("scores")) for n in (700, 1024))],
)
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 1e-6), (torch.float16, 2e-4), (torch.bfloat16, 1e-3)], ids=str
)
def test_fastfold_check(n, dtype, limit, backend, device):
    op, make = opreg.get_op("softmax", backend=backend), Make(device, dtype)
    batches = [(3, 1), (3, 2), (1,), (2,)]
    if device.type != "cuda" and n > (129 if backend == "torch" else 31):
        pytest.skip("needs a GPU at this size")
    for batch in batches[2:3] if backend == "triton" and device.type == "cpu" else batches:
        x, grad, bias = (
            make.uniform(*batch, 8, 4, n, n),
            make.uniform(*batch, 8, 4, n, n),
            make.uniform(*batch, 1, 4, n, n),
        )
        mask = mask_of(*batch, 8, 1, 1, n)(make)
        actual = with_gradients(op, grad, x, mask, bias)
        for i in product(*map(range, batch)):  # one at a time, since float64 scores are large
            expected = with_gradients(reference, grad[i], x[i].double(), mask[i], bias[i].double())
            errors = [(mine[i] - exact).abs().max().item() for mine, exact in zip(actual, expected)]
            assert all(error <= limit for error in errors), (batch, errors)


def test_every_width(backend, device):
    op, make = opreg.get_op("softmax", backend=backend), Make(device, torch.float32)
    for width in [*range(1, 41), 1536, 2560] if device.type == "cuda" else (1, 2, 17, 40):
        x, grad, bias = make.normal(6, width), make.normal(6, width), make.normal(width)
        expected = with_gradients(reference, grad, x.double(), None, bias.double())
        assert_close(with_gradients(op, grad, x, None, bias), expected, x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_huge_bias_over_a_whole_row_is_still_a_softmax(dtype, backend, device):
    op, make = opreg.get_op("softmax", backend=backend), Make(device, dtype)
    x, grad = make.normal(2, 3, 40)
    lowest = torch.finfo(dtype).min
    bias = torch.tensor([[max(-1e5, lowest)], [max(-1e9, lowest)], [lowest]], dtype=dtype, device=device).repeat(1, 40)
    # The sum is a float32, and loses what float32 loses.
    expected = with_gradients(lambda x, _, biases: (x.float() + biases[0].float()).softmax(-1), grad, x, None, bias)
    assert_close(with_gradients(op, grad, x, None, bias), [tensor.double() for tensor in expected], dtype)


def test_everything_masked_gives_zeros_and_an_unmasked_nan_stays_in_its_row(backend, device):
    op, make = opreg.get_op("softmax", backend=backend), Make(device, torch.bfloat16)
    x, grad = make.normal(2, 3, 50)
    nothing = torch.zeros(50, dtype=torch.bool, device=device)
    assert not any(tensor.any() for tensor in with_gradients(op, grad, x * torch.nan, nothing, make.normal(50)))
    x[1, 7] = torch.nan
    assert op(x).isnan().all(-1).tolist() == [False, True, False]


def test_a_bias_that_is_constant_along_a_row_has_no_gradient(backend, device):
    op, make = opreg.get_op("softmax", backend=backend), Make(device, torch.float32)
    x, grad = make.normal(2, 4, 3, 50)
    *_, per_row, scalar = with_gradients(op, grad, x, None, make.normal(3, 1), make.normal())
    assert (per_row.shape, scalar.shape) == ((3, 1), ())
    assert per_row.abs().max() < 1e-6 > scalar.abs()


def test_a_vocabulary_in_float16_is_right_to_the_last_subnormal(backend, device):
    x = Make(device, torch.float16).normal(1, 50257)
    y = opreg.get_op("softmax", backend=backend)(x)
    torch.testing.assert_close(y.double(), x.double().softmax(-1), rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [20001, 50257, 151936])
def test_a_wide_row_has_the_same_bits_wherever_it_starts(width, dtype, gpu):
    op = opreg.get_op("softmax", backend="cuda")
    x, grad = Make(gpu, dtype).normal(2, 9, width)
    actual = with_gradients(op, grad, x, None)
    assert_close(actual, with_gradients(reference, grad, x.double(), None), dtype)
    for view in (shifted, stepped, lambda tensor: tensor[1:], lambda tensor: tensor[-1:]):
        for mine, whole in zip(with_gradients(op, view(grad), view(x), None), actual):
            assert torch.equal(mine, whole[-len(mine) :])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_cpu_gives_the_same_result_in_blocks(dtype):
    make = Make(torch.device("cpu"), dtype)
    x, mask, biases = (
        make.normal(3, 2, 700, 900),
        mask_of(3, 1, 1, 900)(make),
        [make.normal(2, 700, 900), make.normal(900)],
    )
    mask[1] = False
    y = opreg.ops.softmax(x, mask, biases, scale=0.5, causal=True)
    assert_close([y], [reference(x.double(), mask, [bias.double() for bias in biases], scale=0.5, causal=True)], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_minus_infinity_has_zero_derivatives_and_changes_no_other_row(device, dtype):
    def derivatives(x):
        y = opreg.ops.softmax(x.requires_grad_())
        (first,) = torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)
        return torch.stack((y, first, *torch.autograd.grad(first[:, 1].sum(), x)))

    x = torch.randn(3, 40).to(device, dtype)
    found = derivatives(torch.cat((x, torch.full_like(x[:1], -torch.inf))))
    assert found[:, :3].equal(derivatives(x))
    assert not found[:, 3].any()
