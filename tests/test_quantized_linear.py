"""quantized_linear's routes to the 8-bit tensor cores, its memory, and what the matrix cannot see of it."""

from functools import partial
from importlib import import_module

import pytest
import torch

import opreg
from opreg import ops, torch_private
from opreg.accelerator import Gpu
from opreg.backends.torch import linear as fallback
from opreg.backends.torch import linear_cpu, scaled_mm
from opreg.core import catalog
from opreg.testing import assert_close
from opreg.testing.memory import peak_bytes
from opreg.testing.samples import Make, map_tensors
from opreg.testing.samples.linear import layer
from opreg.testing.samples.quantized_layers import dequantized, quantized
from opreg.testing.samples.quantized_linear import GROUP, ROW, SQUARE, TENSOR, reference
from opreg.testing.strides import shifted, transposed

OP, CPU = catalog.find("quantized_linear"), torch.device("cpu")
H100, A100 = Gpu(90, 132, 232448), Gpu(80, 108, 166912)


def call(shape, rows, format, block=ROW, *, device=CPU, dtype=torch.bfloat16, **options):
    return quantized(layer(shape, rows, biased=True), format, block, **options)(Make(device, dtype))


def exact(arguments):
    return reference(**map_tensors(lambda x: x.double() if x.element_size() > 1 else x, arguments))


def cublas_scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype):
    """`torch._scaled_mm` on a CPU, for only the operands that it takes on Hopper and multiplies rightly."""
    (m, k), n = a.shape, b.shape[1]
    assert a.stride() == (k, 1) and b.stride() == (1, k) and k % 16 == n % 16 == 0
    assert not any(x.data_ptr() % 16 for x in (a, b, scale_a, scale_b, bias) if x is not None)
    assert scale_a.dtype == scale_b.dtype == torch.float32 and (bias is None or bias.stride() == (1,))
    if scale_a.numel() == scale_b.numel() == 1:
        blocks = TENSOR, TENSOR
    elif scale_a.shape == (m, 1) and scale_b.shape == (1, n):
        assert scale_a.stride() == (1, 1) and scale_b.is_contiguous()
        blocks = ROW, ROW
    else:
        assert scale_a.shape == (m, k // 128) and scale_a.stride() == (1, m) and m % 4 == 0 and bias is None
        assert scale_b.shape == (k // 128, n // 128) and scale_b.stride() == (1, k // 128) and k % 512 == 0
        blocks = GROUP, SQUARE
    y = dequantized(a, scale_a, blocks[0], torch.float32) @ dequantized(b.T, scale_b.T, blocks[1], torch.float32).T
    return (y if bias is None else y + bias).to(out_dtype)


@pytest.fixture
def product_for(monkeypatch):
    monkeypatch.setattr(scaled_mm, "HAS_CUBLAS_SCALES", True)
    monkeypatch.setattr(torch_private, "scaled_mm", cublas_scaled_mm)
    return lambda arguments, gpu=H100: scaled_mm.product_for(OP.check(*OP.positional(**arguments)), gpu)


@pytest.mark.parametrize(
    ("format", "block", "x_block"),
    [("fp8", TENSOR, TENSOR), ("fp8", ROW, ROW), ("fp8", ROW, TENSOR), ("fp8", TENSOR, ROW), ("fp8", SQUARE, GROUP),
     ("fp8", SQUARE, TENSOR)],
)  # fmt: skip
def test_the_builtins_get_operands_that_they_take(product_for, format, block, x_block):
    for shape, half_scales, layout in (((20, 512), False, shifted), ((3, 7, 512), True, transposed)):
        arguments = call(shape, 256, format, block, x_block=x_block, half_scales=half_scales)
        for given in (arguments, map_tensors(layout, arguments) | {"bias": None}):
            result = scaled_mm.quantized_linear(product_for(given), *OP.positional(**given))
            assert_close([result], [exact(given)], torch.bfloat16)


@pytest.mark.parametrize(
    ("shape", "rows", "format", "block", "dtype", "gpu"),
    [((16, 64), 16, "fp8", ROW, torch.half, H100), ((17, 72), 16, "fp8", ROW, torch.half, H100),
     ((17, 64), 24, "fp8", ROW, torch.half, H100), ((17, 64), 16, "fp8", ROW, torch.float32, H100),
     ((17, 64), 16, "fp8", ROW, torch.bfloat16, A100), ((17, 640), 128, "fp8", SQUARE, torch.half, H100),
     ((17, 256), 16, "fp8", GROUP, torch.half, H100), ((17, 64), 16, "int8", ROW, torch.half, H100)],
)  # fmt: skip
def test_the_builtins_do_not_get_what_they_would_get_wrong(product_for, shape, rows, format, block, dtype, gpu):
    assert product_for(call(shape, rows, format, block, dtype=dtype, x_block=(1, block[1])), gpu) is None


@pytest.fixture
def linear_tiles():
    if not opreg.get_accelerator().status("triton").available:
        pytest.skip("needs triton")
    return import_module("opreg.backends.triton.linear_tiles")


@pytest.mark.parametrize(
    ("format", "block", "gpu", "kernel"),
    [("int8", ROW, H100, "linear_tiles"), ("int8", GROUP, A100, "linear_tiles"), ("fp8", GROUP, H100, "linear_tiles"),
     ("int8", (1, 48), H100, "linear_rows"), ("fp8", ROW, A100, "linear_rows")],
)  # fmt: skip
def test_many_quantized_tokens_get_the_8_bit_tensor_cores(linear_tiles, monkeypatch, format, block, gpu, kernel):
    monkeypatch.setattr(linear_tiles, "INTERPRETED", False)
    backend = import_module("opreg.backends.triton.linear")
    problem = OP.check(*OP.positional(**call((200, 256), 16, format, block, x_block=block)))
    assert backend.schedule(problem, gpu)[0].kernel.__name__ == kernel
    assert (backend._why_cublas(problem, gpu) is None) == (kernel == "linear_tiles")


@pytest.mark.thorough
def test_a_long_sum_of_int8_does_not_wrap_around(linear_tiles, device):
    codes, one = torch.full((17, 1 << 17), -128, dtype=torch.int8, device=device), torch.ones(1, 1, device=device)
    result = opreg.get_op("quantized_linear", "triton")(codes, codes, one, block=TENSOR, x_scale=one)
    assert result.unique().tolist() == [2**31]


@pytest.mark.parametrize("block", [ROW, TENSOR, (3, 5), (16, 32), (None, 8)])
def test_chunks_of_rows_keep_their_scales(block):
    arguments = call((2, 40), 37, "int4", block, dtype=torch.float32)
    assert_close([fallback.quantized_linear(*OP.positional(**arguments), rows=8)], [exact(arguments)], torch.float32)


@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize("k", [64, 72])
def test_int8_by_row_on_a_cpu(tokens, k):
    arguments = call((tokens, k), 13, "int8")
    for given in (arguments, map_tensors(shifted, arguments)):
        assert_close([ops.quantized_linear(**given)], [exact(given)], torch.bfloat16)


@pytest.mark.parametrize("block", [ROW, TENSOR])
@pytest.mark.parametrize(("k", "rows"), [(linear_cpu.GRADIENT_COLUMNS + 8, 13), (0, 13), (8, 0)])
def test_the_gradient_of_int8_by_row_on_a_cpu(block, k, rows):
    arguments = call((2, 3, k), rows, "int8", block)
    x = arguments["x"].requires_grad_()
    y = ops.quantized_linear(**arguments)
    expected = y.double() @ dequantized(arguments["weight"], arguments["scale"], block, torch.float64)
    assert_close(torch.autograd.grad(y, x, y), [expected], torch.bfloat16)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_every_fp8_code_has_its_value_and_nan_stays_in_its_column(device, backend):
    if not opreg.get_accelerator().status(backend).available:
        pytest.skip(f"needs {backend}")
    weight = torch.arange(256, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)[:, None]
    one = torch.ones(1, 1, device=device)
    result = opreg.get_op("quantized_linear", backend)(one, weight, one, block=TENSOR)
    torch.testing.assert_close(result.cpu(), weight.cpu().float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [ROW, (1, 32)])
def test_a_quantized_x_may_be_beyond_float16(device, block):
    arguments = call((3, 64), 8, "fp8", block, device=device, dtype=torch.half, x_block=block)
    arguments |= {"x_scale": arguments["x_scale"] * 1e6, "scale": arguments["scale"] / 1e6}
    assert_close([ops.quantized_linear(**arguments)], [exact(arguments)], torch.half)


def test_decoding_holds_no_dequantized_weight(device):
    weight, x = torch.zeros(8192, 2048, dtype=torch.int8, device=device), torch.ones(1, 2048, device=device)
    run = partial(opreg.get_op("quantized_linear", "torch"), x, weight, torch.ones(8192, 1, device=device))
    assert peak_bytes(run, device) < weight.numel() * x.element_size() / 3


def test_the_backward_keeps_only_the_quantized_weight(device):
    arguments, saved = call((3, 64), 8, "int4", (1, 32), device=device), []
    arguments["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        ops.quantized_linear(**arguments)
    assert saved == [arguments["weight"].data_ptr(), arguments["scale"].data_ptr()]


def test_autocast_leaves_a_quantized_x_alone(device):
    arguments = call((3, 64), 8, "fp8", device=device, dtype=torch.half, x_block=ROW)
    expected = ops.quantized_linear(**arguments)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(ops.quantized_linear(**arguments), expected)


@pytest.mark.parametrize("name", ["quantized_linear", "fused_linear"])
def test_a_compiled_call_keeps_the_operator(device, name):
    arguments, targets, op = call((3, 64), 8, "int4", (1, 32), device=device), [], opreg.get_op(name)

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    assert torch.equal(torch.compile(lambda: op(**arguments), fullgraph=True, backend=backend)(), op(**arguments))
    assert getattr(torch.ops.opreg, name).default in targets


@pytest.mark.parametrize(
    ("format", "block", "dim", "is_local"),
    [("int4", (1, 32), 0, True), ("int4", (1, 32), 1, True), ("fp8", (8, 64), 0, True), ("int8", ROW, 1, True),
     ("int4", GROUP, 1, False), ("fp8", (16, 64), 0, False), ("int8", TENSOR, 0, True)],
)  # fmt: skip
def test_a_weight_is_sharded_only_between_blocks(format, block, dim, is_local):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    arguments = call((3, 128), 16, format, block, dtype=torch.float32) | {"bias": None}
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        shard = arguments["weight"].chunk(2, dim)[0]
        weight = DTensor.from_local(shard, init_device_mesh("cpu", (2,)), [Shard(dim)])
        result = ops.quantized_linear(**arguments | {"weight": weight})
    finally:
        torch.distributed.destroy_process_group()
    assert result.placements == ((Shard(1), Partial())[dim] if is_local else Replicate(),)
    if is_local:  # the group is fake, so nothing else has right values
        values = dequantized(arguments["weight"], arguments["scale"], block, torch.float32).chunk(2, dim)[0]
        assert_close([result.to_local()], [arguments["x"][:, : values.shape[1]] @ values.T], torch.float32)
