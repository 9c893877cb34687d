"""What is particular to rotary embedding. The matrix covers the rest."""

import pytest
import torch

import opreg
from opreg.dispatch import plans
from opreg.dispatch.hooks import watch
from opreg.testing import assert_close
from opreg.testing.compare import assert_same_bits
from opreg.testing.samples import Make
from opreg.testing.samples.rotary import reference

pytestmark = pytest.mark.inference_ops


@pytest.fixture
def rope(backend):
    return opreg.get_op("rotary_emb", backend=backend)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_deeplink_check(rope, backend, device, dtype, interleaved, inplace):
    interpreted = backend == "triton" and device.type == "cpu"
    make = Make(device, dtype)
    x, cos, sin = make.normal(1, 64, 4 if interpreted else 32, 64), make.normal(64, 32), make.normal(64, 32)
    outcomes = []
    for op in (rope, opreg.get_op("rotary_emb", backend="torch")):
        leaf = x.clone().requires_grad_()
        y = op(leaf.clone(), cos, sin, interleaved, inplace)
        y.backward(torch.ones_like(y))
        outcomes.append((y, leaf.grad))
    (y, grad), (expected, expected_grad) = outcomes
    torch.testing.assert_close(y, expected, rtol=1e-2, atol=5e-2)
    torch.testing.assert_close(grad, expected_grad, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("interleaved", [False, True])
def test_every_width_and_the_channels_past_it(rope, device, interleaved):
    make = Make(device, torch.float16)
    for channels in range(2, 41) if device.type == "cuda" else (2, 3, 7, 12, 22, 40):
        pairs = channels // 2 if channels % 3 else max(1, channels // 4)
        x, cos, sin = make.normal(1, 3, 5, channels), make.normal(3, pairs), make.normal(3, pairs)
        x[..., 2 * pairs :].view(torch.int16)[:, 0] = 0x7D01  # a NaN that any arithmetic would change
        y = rope(x, cos, sin, interleaved)
        assert_close([y], [reference(x.double(), cos.double(), sin.double(), interleaved)], x.dtype)
        assert_same_bits([y[..., 2 * pairs :]], [x[..., 2 * pairs :]], "the unrotated channels")


def test_a_new_offset_needs_no_new_plan_and_is_still_checked(rope, device):
    make = Make(device, torch.float32)
    x, cos, sin = make.normal(1, 2, 7, 16), make.normal(9, 8), make.normal(9, 8)
    rope.plans.clear()
    for offset in range(8):
        assert_close([rope(x, cos, sin, offset=offset)], [reference(x, cos, sin, offset=offset)], x.dtype)
    assert len(rope.plans.by_size[x.numel()]) <= plans.EXACT_FIRST + 2
    with pytest.raises(ValueError, match="must have 10 rows"):
        rope(x, cos, sin, offset=8)
    rope(x, cos[:7], sin[:7], offset=1)
    with pytest.raises(ValueError, match="layout"):
        rope(x, cos[:7], sin[:7], offset=0)


def test_tables_of_xs_own_rank_need_no_layout(backend, device):
    make = Make(device, torch.float32)
    q, k, cos, sin = make.normal(2, 4, 5, 8), make.normal(2, 2, 5, 8), make.normal(2, 1, 5, 8), make.normal(2, 1, 5, 8)
    results = opreg.get_op("rotary_emb_qk", backend=backend)(q, k, cos, sin)
    assert_close(results, [reference(x, cos, sin) for x in (q, k)], q.dtype)


def test_slices_of_one_projection_rotate_in_place_but_shared_elements_are_refused(backend, device):
    rope, make = opreg.get_op("rotary_emb_qk", backend=backend), Make(device, torch.float32)
    fused, cos, sin = make.normal(4, 6, 16), make.normal(4, 8), make.normal(4, 8)
    expected = torch.cat((reference(fused[:, :4], cos, sin), fused[:, 4:]), 1)
    rope(fused[:, :2], fused[:, 2:4], cos, sin, inplace=True)
    assert_close([fused], [expected], fused.dtype)

    before, q = fused.clone(), fused[:, :2]
    for arguments, message in [
        ((q, fused[:, 1:3], cos, sin), "q is written, so it must not share memory with k"),
        ((q, q, cos, sin), "passed twice"),
        ((q, fused[:, 2:4], fused[:, 3, :8], sin), "k is written, so it must not share memory with cos"),
        ((q, fused[:, 2:3].expand(4, 2, 16), cos, sin), "k is written, so its elements must be distinct"),
    ]:
        with pytest.raises(ValueError, match=message):
            rope(*arguments, inplace=True)
    assert torch.equal(fused, before)


def test_inference_tensors_are_written_only_in_inference_mode(rope, device):
    with torch.inference_mode():
        x, table = torch.ones(2, 1, 4, device=device), torch.ones(2, 2, device=device)
        assert rope(x, table, table, inplace=True) is x
    with pytest.raises(RuntimeError, match="inference mode"):
        rope(x, table, table, inplace=True)


def test_a_negated_view_takes_the_fallback(rope, device):
    make = Make(device, torch.float32)
    x, table = make.normal(3, 2, 8), torch.view_as_complex(make.normal(3, 4, 2))
    rope(x, table.real, table.imag)
    assert_close([rope(x, table.real, table.conj().imag)], [reference(x, table.real, -table.imag)], x.dtype)


@pytest.mark.parametrize("bad", [9, -1, 2**32])
@pytest.mark.parametrize("name", ["positions", "offset"])
def test_a_row_outside_the_table_is_an_error_on_a_cpu(name, bad):
    x, table, index = torch.ones(2, 1, 1, 4), torch.ones(9, 2), torch.tensor([0, bad])
    index = index[:, None] if name == "positions" else index
    with pytest.raises(ValueError, match=f"{name} must lie in 0 .. 8, for a table of 9 rows, but holds {bad}"):
        opreg.ops.rotary_emb(x, table, table, inplace=True, **{name: index})
    assert x.eq(1).all()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        torch.vmap(lambda x: opreg.ops.rotary_emb(x, table, table, **{name: index}))(x[None])


@pytest.mark.parametrize("bad", [9, -1, 2**32])
def test_a_row_outside_the_table_asserts_on_a_gpu(gpu, backend, python, bad):
    code = f"""
        import torch, opreg
        x, table = torch.ones(2, 1, 4, device="cuda"), torch.ones(9, 2, device="cuda")
        opreg.get_op("rotary_emb", backend="{backend}")(x, table, table, positions=torch.tensor([0, {bad}]).cuda())
        torch.cuda.synchronize()
    """
    assert "device-side assert" in python(code, check=False)


def test_large_inputs_on_a_cpu_go_block_by_block(monkeypatch):
    monkeypatch.setattr("opreg.backends.torch.cpu.BLOCK", 100)
    make = Make(torch.device("cpu"), torch.bfloat16)
    for table in [(7, 8), (3, 7, 8), (1, 5, 1, 8)]:
        x, cos, sin = make.normal(3, 5, 7, 16), make.normal(*table), make.normal(*table)
        with watch() as seen:
            y = opreg.ops.rotary_emb(x, cos, sin, layout="bhsd")
        assert seen == [("rotary_emb", "torch")]
        assert_close([y], [reference(x.double(), cos.double(), sin.double(), layout="bhsd")], x.dtype)
