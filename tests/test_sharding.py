"""DTensor cases beyond the matrix's column. Each function below the tests' names runs on four ranks."""

from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import opreg
from opreg import sharding
from opreg.dispatch import dtensor
from opreg.dispatch.hooks import watch
from opreg.kernels import like
from opreg.testing.ranks import run_on_ranks
from opreg.testing.sharded import gather, mesh_of, spread

pytestmark = [pytest.mark.inference_ops, pytest.mark.xdist_group("ranks")]


def sharktank(backend):
    device = opreg.get_accelerator().device
    torch.manual_seed(123456)
    q, k = torch.rand(2, 4, 128, 8, 16).to(device)
    cos, sin = opreg.nn.RotaryEmbedding(16, base=10000.0).cos_sin(torch.arange(128, device=device))
    expected = opreg.get_op("rotary_emb_qk", backend="torch")(q, k, cos, sin, True)
    mesh = mesh_of(device.type, 4)
    inputs = [spread(x, mesh, [Shard(2)]) for x in (q, k)] + [spread(t, mesh, [Replicate()]) for t in (cos, sin)]
    with watch() as seen:
        results = opreg.get_op("rotary_emb_qk", backend=backend)(*inputs, True)
    assert seen == [("rotary_emb_qk", backend)]
    assert [result.to_local().shape for result in results] == [(4, 128, 2, 16)] * 2
    torch.testing.assert_close(tuple(map(gather, results)), expected, rtol=1.3e-6, atol=1e-5)


def test_sharktank_check(backend):
    run_on_ranks(sharktank, backend)


def rotary_inputs():
    torch.manual_seed(0)
    return torch.randn(2, 7, 4, 16), torch.randn(2, 7, 1, 16), torch.randn(9, 8), torch.randn(9, 8)


def learned_tables():
    q, _, cos, sin = rotary_inputs()
    mesh = mesh_of("cpu", 2, 2)
    cos.requires_grad_(), sin.requires_grad_()
    expected = torch.autograd.grad(opreg.ops.rotary_emb(q, cos, sin, offset=2).square().sum(), (cos, sin))
    replicated = spread(cos, mesh, [Replicate()] * 2).requires_grad_()
    y = opreg.ops.rotary_emb(spread(q, mesh, [Shard(1), Shard(2)]), replicated, sin, offset=2)
    cos_grad, sin_grad = torch.autograd.grad(y.full_tensor().square().sum(), (replicated, sin))
    torch.testing.assert_close((cos_grad.full_tensor(), sin_grad), expected)


def different_placements_in_place():
    q, k, cos, sin = rotary_inputs()
    expected, mesh = opreg.ops.rotary_emb_qk(q, k, cos, sin), mesh_of("cpu", 4)
    inputs = spread(q, mesh, [Shard(2)]), spread(k, mesh, [Replicate()])
    with CommDebugMode() as counter:
        results = opreg.ops.rotary_emb_qk(*inputs, cos, sin, inplace=True)
    assert counter.get_total_counts() == 0
    assert all(result is given for result, given in zip(results, inputs))
    torch.testing.assert_close(tuple(map(gather, inputs)), expected)


def sharded_positions_and_the_module():
    q, k, *_ = rotary_inputs()
    rope, positions, mesh = opreg.nn.RotaryEmbedding(16), torch.randint(500, (2, 7)), mesh_of("cpu", 4)
    inputs = [spread(x, mesh, [Shard(1)]) for x in (q, k, positions)]
    with CommDebugMode() as counter:
        results = [*rope.forward(*inputs[:2], positions=inputs[2]), *rope.forward(*inputs[:2], offset=3)]
    assert counter.get_total_counts() == 0
    torch.testing.assert_close(list(map(gather, results)), [*rope(q, k, positions=positions), *rope(q, k, offset=3)])


def compiled():
    q, k, cos, sin = rotary_inputs()
    q, k, mesh = q[:, :4].clone().requires_grad_(), k[:, :4], mesh_of("cpu", 4)
    expected = opreg.ops.rotary_emb_qk(q, k, cos, sin)
    (gradient,) = torch.autograd.grad(expected[0].sum(), q)
    for backend in ("auto", "triton") if opreg.get_accelerator("cpu").is_triton_supported() else ("auto",):
        inputs = spread(q, mesh, [Shard(1)]).requires_grad_(), spread(k, mesh, [Shard(1)])
        op = torch.compile(opreg.get_op("rotary_emb_qk", backend=backend), fullgraph=True, backend="aot_eager")
        with watch() as seen:
            results = op(*inputs, cos, sin)
            (results[0].sum() + results[1].sum()).backward()
        assert {name for _, name in seen} == {backend} - {"auto"}
        torch.testing.assert_close([*map(gather, results), gather(inputs[0].grad)], [*expected, gradient])


def pending_collective():
    q, _, cos, sin = rotary_inputs()
    x = spread(q, mesh_of("cpu", 4), [Shard(2)]).requires_grad_()
    with watch() as seen:
        y = opreg.ops.rotary_emb(x.redistribute(placements=[Replicate()], async_op=True), cos, sin)
        y.sum().backward()
    assert seen == [("rotary_emb", "torch"), ("_rotary_backward", "torch")]
    torch.testing.assert_close(gather(y), opreg.ops.rotary_emb(q, cos, sin))


def outside_ops():
    x, weight, mesh = torch.arange(42.0).view(7, 6), torch.arange(6.0), mesh_of("cpu", 4)
    function = lambda x, weight: (x * weight).cumsum(-1)  # noqa: E731
    for name, rule, collectives in (("_gathered", None, 1), ("_by_rows", sharding.rowwise, 0)):
        op = opreg.define(name, sharding=rule)(function)
        with CommDebugMode() as counter:
            y = op(spread(x, mesh, [Shard(0)]), weight)
        assert counter.get_total_counts() == collectives
        assert torch.equal(gather(y), function(x, weight))
        assert torch.equal(gather(op(spread(x, mesh, [Shard(1)]), weight)), function(x, weight))


def mixed_meshes():
    q, _, cos, sin = rotary_inputs()
    with pytest.raises(ValueError, match="cos must be on x's mesh"):
        opreg.ops.rotary_emb(
            spread(q, mesh_of("cpu", 4), [Shard(0)]), spread(cos, mesh_of("cpu", 2, 2), [Replicate()] * 2), sin
        )


def repeated_calls():
    """The second call with each placement runs on a plan, which must not serve the others."""
    (q, _, cos, sin), op = rotary_inputs(), opreg.ops.rotary_emb
    layouts = [(mesh_of("cpu", 4), [Shard(dim)]) for dim in (1, 2)] + [(mesh_of("cpu", 2, 2), [Shard(0), Shard(1)])]
    for planned in (False, True):
        for mesh, placements in layouts:
            q = torch.randn_like(q)
            with mock.patch.object(dtensor, "run", wraps=dtensor.run) as general:
                y = op(spread(q, mesh, placements), cos, sin, offset=2)
            assert general.called != planned and list(y.placements) == placements
            torch.testing.assert_close(y.full_tensor(), op(q, cos, sin, offset=2))


def frozen_weight():
    mesh = mesh_of("cpu", 4)
    weight = distribute_tensor(torch.ones(8, requires_grad=True), mesh).requires_grad_(False)
    for tracked in (False, False, True, True):
        y = opreg.ops.rms_norm(spread(torch.ones(4, 8), mesh, [Shard(0)]).requires_grad_(tracked), weight)
        assert y.requires_grad == tracked
        if tracked:
            y.sum().backward()
    with torch.no_grad():
        assert weight.to_local().grad is None


def repeated_training_calls():
    """On a plan, gradients of both orders are right. That of `total` arrives replicated, not sharded."""
    torch.manual_seed(0)
    mesh, x, weight, labels = mesh_of("cpu", 4), torch.randn(6, 7, 8).transpose(0, 1), torch.randn(8), torch.ones(7, 6)

    def gradients(x, weight, labels):
        y, total = opreg.ops.add_rms_norm(x, x, weight)
        loss = opreg.ops.cross_entropy(y.mul_(2), labels, reduction="sum") + total.sum()
        first = torch.autograd.grad(loss, (x, weight), create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), (x, weight))

    expected = gradients(x.requires_grad_(), weight.requires_grad_(), labels.long())
    for planned in (False, True):
        inputs = [spread(t.detach(), mesh, [p]).requires_grad_() for t, p in ((x, Shard(0)), (weight, Replicate()))]
        with mock.patch.object(dtensor, "run", wraps=dtensor.run) as general:
            found = gradients(*inputs, spread(labels.long(), mesh, [Shard(0)]))
        assert general.called != planned
        torch.testing.assert_close(tuple(grad.full_tensor() for grad in found), expected, atol=1e-4, rtol=1e-4)


def results_without_a_gradient():
    """A training call gets a plan although one of its results, such as expert ids, has no gradient."""
    torch.manual_seed(0)
    define = opreg.define("_two", sharding=sharding.rowwise, check=lambda x: opreg.Problem((like(x), like(x))))
    for op in (lambda x: opreg.ops.moe_route(x, 2), define(lambda x: (x * 2, x.detach() + 1))):
        x = torch.randn(6, 8, requires_grad=True)
        expected = op(x)
        expected[0].square().sum().backward()
        for planned in (False, True):
            leaf = spread(x.detach(), mesh_of("cpu", 4), [Shard(0)]).requires_grad_()
            with mock.patch.object(dtensor, "run", wraps=dtensor.run) as general:
                found = op(leaf)
            assert general.called != planned
            assert [y.requires_grad for y in found] == [True, False]
            found[0].square().sum().backward()
            torch.testing.assert_close([y.full_tensor() for y in (*found, leaf.grad)], [*expected, x.grad])


@pytest.mark.parametrize(
    "case",
    [
        learned_tables,
        different_placements_in_place,
        sharded_positions_and_the_module,
        compiled,
        pending_collective,
        outside_ops,
        mixed_meshes,
        repeated_calls,
        frozen_weight,
        repeated_training_calls,
        results_without_a_gradient,
    ],
)
def test_on_four_ranks(case):
    run_on_ranks(case)


def _overwritten_input():
    for op, saved in [(opreg.ops.rms_norm, 0), (opreg.ops.softmax, 1)] * 2:  # the second time on a plan
        x = spread(torch.ones(8, 4), mesh_of("cpu", 4), [Shard(0)]).requires_grad_() * 2
        y = op(x)
        (x, y)[saved].add_(1)
        with pytest.raises(RuntimeError, match=r"modified.* inplace"):
            y.sum().backward()


def test_overwriting_a_saved_dtensor_is_an_error():
    run_on_ranks(_overwritten_input)
