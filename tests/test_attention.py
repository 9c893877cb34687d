"""What is particular to attention. The matrix covers the rest."""

from functools import partial

import pytest
import torch

import opreg
from opreg.accelerator import Gpu
from opreg.backends.cuda import attention as hopper
from opreg.backends.torch import attention_blocks
from opreg.problems.softmax import as_list
from opreg.testing import Cell, assert_close
from opreg.testing.compare import worst_error
from opreg.testing.gradients import changing
from opreg.testing.memory import peak_bytes
from opreg.testing.samples import Make, record_of
from opreg.testing.samples.attention import MODEL_CALLS, reference
from opreg.testing.samples.softmax import mask_of

pytestmark = pytest.mark.inference_ops

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture
def op(backend):
    if backend == "cuda" and opreg.get_accelerator().gpu.arch != 90:
        pytest.skip("the CUDA kernel needs a Hopper GPU")
    return opreg.get_op("attention", backend=backend)


def with_gradients(function, grad, q, k, v, mask, bias, dtype=None):
    q, k, v, *biases = leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in (q, k, v, *as_list(bias))]
    out = function(q, k, v, mask, biases)
    return [out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


@pytest.mark.parametrize("n", [32, 129, 256, 700, 1600])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_fastfold_check(n, dtype, op, backend, device):
    if (backend, dtype) == ("cuda", torch.float32):
        pytest.skip("the CUDA kernel is for half precision")
    if device.type != "cuda" and n > (129 if backend == "torch" else 32):
        pytest.skip("needs a GPU at this size")
    make = Make(device, dtype)
    for batch in [(3, 1), (3, 2), (2,)] if device.type == "cuda" and n < 700 else [(2,)]:
        rows = 8 if device.type == "cuda" else 2
        q, k, v, grad = make.uniform(4, *batch, rows, 4, n, 32)
        inputs = q, k, v, mask_of(*batch, rows, 1, 1, n)(make), make.uniform(*batch, 1, 4, n, n)
        actual, exact = (
            with_gradients(op, grad - 0.5, *inputs),
            with_gradients(reference, grad - 0.5, *inputs, torch.float64),
        )
        two_roundings = 2 * torch.finfo(dtype).eps if dtype in HALVES else 2**-17
        torch.testing.assert_close(actual[0].double(), exact[0], rtol=two_roundings, atol=0)
        # These inputs are all positive, so most of each gradient cancels. A delta taken from the rounded result fails.
        for mine, theirs in zip(actual[1:], exact[1:]):
            assert (mine - theirs).norm() <= two_roundings * theirs.norm()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scores_far_from_zero_and_rising_from_key_to_key(dtype, op, device):
    make = Make(device, dtype)
    q, (k, v), grad = make.normal(2, 1, 6, 32) / 4, make.normal(2, 2, 1, 200, 32), make.normal(2, 1, 6, 32)
    ramp = torch.linspace(0, 1, 200, device=device)
    bias = torch.stack((80 * ramp, -80 * ramp, ramp - 40, ramp + 40, 600 * ramp - 300, 1000 + ramp)).to(dtype)
    inputs = q, k, v, mask_of(2, 1, 1, 200)(make), bias
    actual, exact = with_gradients(op, grad, *inputs), with_gradients(reference, grad, *inputs, torch.float64)
    assert_close(actual[:1], exact[:1], dtype)
    # Where one key has nearly all the weight, its gradient is a small difference of rounded terms.
    assert all(
        (mine - theirs).norm() <= 2 * torch.finfo(dtype).eps * theirs.norm() for mine, theirs in zip(actual, exact)
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_huge_bias_over_a_whole_row(dtype, op, device):
    make, lowest = Make(device, dtype), torch.finfo(dtype).min
    q, (k, v), grad = make.normal(2, 1, 3, 32) / 4, make.normal(2, 2, 1, 100, 32), make.normal(2, 1, 3, 32)
    bias = torch.tensor([[max(-1e5, lowest)], [max(-1e9, lowest)], [lowest]], dtype=dtype, device=device).repeat(1, 100)
    # The scores are float32, and lose what float32 loses.
    expected = with_gradients(reference, grad, q, k, v, None, bias, torch.float32)
    for mine, theirs in zip(with_gradients(op, grad, q, k, v, None, bias), expected):
        assert worst_error(mine, theirs) <= 2**-6  # float32's spacing at 1e5 is 2^-7
    assert worst_error(op(q, k, v, None, bias), expected[0]) <= 2**-6


@pytest.mark.parametrize("wide", [False, True], ids=["half-biases", "float32-biases"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_an_additive_mask_over_a_whole_row_or_a_leading_tile(dtype, wide, op, device):
    make, bias_dtype = Make(device, dtype), torch.float32 if wide else dtype
    q, (k, v), grad = make.normal(6, 1, 9, 32) / 4, make.normal(2, 6, 1, 100, 32), make.normal(6, 1, 9, 32)
    lowest = torch.finfo(bias_dtype).min
    terms = torch.tensor([-1e4, max(-1e9, lowest), lowest, -torch.inf, max(-1e9, lowest), lowest], device=device)
    key_bias = terms.to(bias_dtype).view(6, 1, 1, 1).repeat(1, 1, 1, 100)
    key_bias[4:, ..., 70:] = 0
    inputs = q, k, v, None, [key_bias, make.normal(9, 100, dtype=bias_dtype)]
    # The scores are float32, and lose what float32 loses.
    for mine, theirs in zip(with_gradients(op, grad, *inputs), with_gradients(reference, grad, *inputs, torch.float32)):
        assert worst_error(mine, theirs) <= 2**-6  # float32's spacing at fp16's lowest number is 2^-8


@pytest.mark.parametrize("sample", MODEL_CALLS)
def test_the_hopper_kernels_take_the_calls_of_models(sample, device):
    arguments = MODEL_CALLS[sample](Make(device, torch.bfloat16))
    definition = opreg.core.catalog.find("attention")
    assert hopper.why_not(definition.check(*definition.positional(**arguments)), Gpu(90, 132, 232448)) is None
    if device.type == "cuda" and opreg.get_accelerator().gpu.arch == 90:
        assert opreg.ops.attention.explain(**arguments).backend == "cuda"


@pytest.mark.parametrize(("sharing", "left_to_triton"), [(1, False), (2, True), (3, True), (4, False)])
def test_a_bias_that_few_matrices_share_is_left_to_triton(sharing, left_to_triton, device):
    make, definition = Make(device, torch.bfloat16), opreg.core.catalog.find("attention")
    arguments = dict(zip("qkv", make.normal(3, sharing, 2, 16, 32)), bias=make.normal(2, 16, 16))
    problem = definition.check(*definition.positional(**arguments))
    assert bool(hopper._slower(problem, Gpu(90, 132, 232448))) == left_to_triton


@pytest.mark.parametrize("with_bias", [False, True])
def test_everything_masked_gives_zeros(with_bias, op, backend, device):
    if backend == "cuda" and not with_bias:
        pytest.skip("the CUDA kernel needs a bias")
    leaves = [x.requires_grad_() for x in Make(device, torch.bfloat16).normal(4, 2, 1, 32, 32)][: 3 + with_bias]
    out = op(*leaves[:3], torch.zeros(32, dtype=torch.bool, device=device), leaves[3:])
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_without_a_bias_sdpa_runs_and_still_has_a_second_derivative(device):
    q, k, v = (x.requires_grad_() for x in Make(device, torch.float32).normal(3, 1, 2, 8, 16))
    assert opreg.ops.attention.explain(q, k, v).backend == "torch"
    with torch.autograd.profiler.profile() as profile:
        opreg.ops.attention(q, k, v)
    assert "aten::scaled_dot_product_attention" in {event.name for event in profile.function_events}
    results = []
    for function in (opreg.ops.attention, reference):
        (dq,) = torch.autograd.grad(function(q, k, v, causal=True).square().sum(), q, create_graph=True)
        results.append(torch.autograd.grad(dq.square().sum(), (q, k, v)))
    assert_close(*results, torch.float32)


def test_a_misaligned_call_leaves_the_hopper_kernels_plan(gpu):
    make = Make(gpu, torch.bfloat16)
    memory, bias = make.normal(8 * 40 * 32 + 1), make.normal(40, 40)
    for x in (memory[:-1].view(8, 1, 40, 32), memory[1:].view(8, 1, 40, 32)):
        assert_close([opreg.ops.attention(x, x, x, bias=bias)], [reference(*[x.double()] * 3, bias=bias)], x.dtype)


def test_memory_stays_near_that_of_the_inputs(op, backend, gpu):
    if backend == "torch":
        pytest.skip("the torch backend stores a block of scores")
    make = Make(gpu, torch.bfloat16)
    q, k, v, grad = make.normal(4, 256, 2, 1024, 16)
    inputs = q, k, v, mask_of(256, 1, 1, 1024)(make), make.normal(2, 1024, 1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(op, grad, *inputs)
    assert torch.cuda.max_memory_allocated() - before < 3 * sum(x.nbytes for x in inputs)


def test_autocast_leaves_the_bias_unrounded(device):
    q, k, v = (
        torch.zeros(1, 1, 16, device=device),
        torch.zeros(1, 2, 16, device=device),
        torch.eye(2, 16, device=device),
    )
    with torch.autocast(device.type, torch.bfloat16):
        out = opreg.ops.attention(q, k, v[None], bias=torch.tensor([1001.0, 1000.0], device=device))
    assert_close([out[0, 0, :2]], [torch.tensor([1.0, 0.0], device=device).double().softmax(0)], torch.bfloat16)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_one_key_gives_its_value_and_no_gradient_to_the_scores(dtype, op, device):
    arguments = record_of("attention").quick["one-key"](Make(device, dtype))
    grad = Make(device, dtype, seed=1).normal(*arguments["q"].shape)
    with opreg.verify():
        out, dq, dk, _, d_bias = with_gradients(op, grad, *[arguments[n] for n in ("q", "k", "v", "mask", "bias")])
    assert torch.equal(out, (arguments["v"] * arguments["mask"].mT).sum(-2, keepdim=True).expand_as(out))
    assert max(x.abs().max() for x in (dq, dk, d_bias)) < 1e-5


@pytest.mark.parametrize("most", [40, 700, 3000])
@pytest.mark.parametrize(
    "sample", ["typical", "grouped-causal", "two-biases", "more-queries-than-keys", "nothing-left"]
)
def test_the_torch_backend_in_blocks(sample, most, monkeypatch):
    """By the limit, a block is some queries of one head, some heads, or some of the batch."""
    monkeypatch.setattr(attention_blocks, "MOST_SCORES", most)
    cell = Cell(None, "attention", "torch", torch.bfloat16, sample)
    arguments = cell.arguments() | {"scale": -0.3}  # which keeps it from SDPA
    cell.assert_right(cell.op, arguments)
    cell.expected(arguments).assert_results([cell.op(**arguments)])
    cell.assert_right(changing([0], cell.op), arguments, through=partial(changing, [0], in_place=False))


def test_the_torch_backend_holds_only_a_block_of_scores(device, monkeypatch):
    monkeypatch.setattr(attention_blocks, "MOST_SCORES", 1 << 16)
    make = Make(device, torch.float32)
    (q, k, v, grad), bias = make.normal(4, 16, 2, 256, 8), make.normal(256, 256)
    step = partial(with_gradients, opreg.get_op("attention", backend="torch"), grad, q, k, v, None, bias)
    assert peak_bytes(step, device) < 16 * 2 * 256 * 256 * 4


def test_triton_declines_a_gpu_without_its_tensor_cores():
    pytest.importorskip("triton")
    from opreg.backends.triton.attention import why_not

    problem = opreg.core.catalog.find("attention").check(*torch.zeros(3, 1, 8, 16), None, None, None, False)
    assert [why_not(problem, Gpu(arch, 40, 65536)) for arch in (75, 80, 0)] == [
        "the GPU is sm_75, and the kernel needs sm_80",
        None,
        None,
    ]
