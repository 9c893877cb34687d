"""Choosing backends under torch.compile and torch.export. The matrix checks each op's values there."""

import pytest
import torch

import opreg
from opreg.core import catalog
from opreg.core.call import Call
from opreg.dispatch.hooks import watch
from opreg.testing.samples import Make, differentiable, record_of


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def rotary_inputs(device="cpu"):
    return torch.randn(2, 5, 3, 16, device=device), *torch.randn(2, 5, 8, device=device)


def test_by_default_the_fallback_is_traced_and_a_named_backend_is_not(define):
    op = define(lambda x: x + 1)
    op.register("mine", priority=1)(lambda x: x + 2)
    function = torch.compile(lambda x: op(x), fullgraph=True, backend="aot_eager")
    x, results = torch.zeros(()), []
    for preference in ("auto", "mine", "torch", "mine", "auto"):
        with opreg.use_backend(preference):
            results.append(function(x).item())
    assert results == [1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("name", "tokens", "training", "kept"),
    [
        ("rms_norm", 2048, True, True),
        ("rms_norm", 2048, False, False),
        ("rms_norm", 8, True, False),
        ("bias_act", 2048, True, True),
        ("softmax", 2048, False, True),
        ("attention", 32, False, True),
        ("attention", 32, True, True),
        ("sample", 32, False, True),
        ("moe_route", 32, True, True),
    ],
)
def test_a_kernel_that_beats_inductor_is_kept_but_not_exported(name, tokens, training, kept, gpu):
    arguments = next(iter(record_of(name).benchmarks.values()))(Make(gpu, torch.bfloat16), tokens)
    for tensor in differentiable(name, arguments):
        tensor.requires_grad_(training)
    op, graphs = opreg.get_op(name), []
    torch.compile(op, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)(**arguments)
    assert ("ops.opreg" in graphs[0]) == kept

    class Module(torch.nn.Module):
        def forward(self, arguments):
            return op(**arguments)

    for strict in (False, True):
        assert "ops.opreg" not in torch.export.export(Module(), (arguments,), strict=strict).graph_module.code


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rms_norm", [False, False, False, True]),
        ("silu_and_mul", [False, False, False, True]),
        ("softmax", [False, False, True, True]),
        ("bias_act", [False] * 4),
    ],
)
def test_dynamo_traces_the_rule_for_keeping_a_kernel(name, expected):
    op = catalog.find(name)

    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def keeps(x, training):
        return op.beats_inductor(Call(op, (x, *defaults)).problem, training)

    defaults = op.positional(None)[1:]
    shapes = [(rows, 4096) for rows in (2047, 2048)]
    assert [keeps(torch.empty(s, device="meta"), training) for s in shapes for training in (False, True)] == expected


def test_a_compiled_op_follows_the_environment(define, set_variable):
    op = define(lambda x: x + 1)
    op.register("mine")(lambda x: x + 2)
    function = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert function(torch.zeros(())) == 1
    set_variable("OPREG_BACKEND", "mine")
    assert op(torch.zeros(())) == 2
    assert function(torch.zeros(())) == 2


def test_use_backend_inside_a_compiled_function(define):
    op = define(lambda x: x + 1)
    op.register("mine")(lambda x: x + 2)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        with opreg.use_backend("mine"):
            y = op(x)
        return y, op(x)

    assert function(torch.zeros(())) == (2, 1)
    assert op(torch.zeros(())) == 1


def test_strictness_and_bad_arguments_hold_when_compiled():
    x, cos, sin = rotary_inputs()
    with pytest.raises(opreg.UnsupportedError, match="x is on cpu"):
        torch.compile(opreg.get_op("rotary_emb", backend="cuda"), fullgraph=True, backend="aot_eager")(x, cos, sin)
    with pytest.raises(ValueError, match="cos must have 5 rows"):
        torch.compile(opreg.ops.rotary_emb, backend="aot_eager")(x, cos[:4], sin[:4])


def test_each_op_has_its_own_recompile_limit(define):
    for i in range(torch._dynamo.config.recompile_limit + 2):
        op = define(lambda x, i=i: x + i)
        assert torch.compile(op, fullgraph=True, backend="eager")(torch.zeros(())) == i


def test_a_changing_offset_does_not_keep_recompiling(backend, device):
    rope, graphs = opreg.get_op("rotary_emb", backend=backend), []
    x, cos, sin = rotary_inputs(device)
    function = torch.compile(rope, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for offset in range(5):
        torch.testing.assert_close(function(x[:, :1], cos, sin, offset=offset), rope(x[:, :1], cos, sin, offset=offset))
    assert len(graphs) <= 3


@pytest.mark.thorough(on_gpu=False)
def test_inductor_fuses_the_default_and_asserts_on_bad_positions():
    x, cos, sin = rotary_inputs()
    function = torch.compile(lambda *args, **options: opreg.ops.rotary_emb(*args, **options) * 2, fullgraph=True)
    positions = torch.tensor([4, 0, 1, 3, 2])
    with watch() as seen:
        y = function(x, cos, sin, positions=positions)
    assert seen == []
    torch.testing.assert_close(y, 2 * opreg.ops.rotary_emb(x, cos, sin, positions=positions))
    with pytest.raises(RuntimeError, match="index out of bounds"):
        function(x, cos, sin, positions=positions - 1)


def test_what_cannot_travel_to_a_named_backend_is_an_error(define):
    op = define(lambda x, function: function(x))
    op.register("mine")(lambda x, function: function(x))
    assert torch.compile(op, fullgraph=True, backend="eager")(torch.zeros(()), torch.exp) == 1
    with pytest.raises(Exception, match="only tensors, numbers"):
        torch.compile(opreg.get_op(op.name, backend="mine"), fullgraph=True, backend="eager")(
            torch.zeros(()), torch.exp
        )


def test_a_saved_export_and_a_pickled_op_load_in_a_new_process(python, tmp_path, device):
    if not opreg.get_accelerator().is_triton_supported():
        pytest.skip("needs Triton")

    class Model(torch.nn.Module):
        def forward(self, x, cos, sin):
            return opreg.ops.rotary_emb(x, cos, sin, True)

    inputs = rotary_inputs(device)
    assert "opreg" not in torch.export.export(Model(), inputs).graph_module.code
    with opreg.use_backend("triton"):
        program = torch.export.export(Model(), inputs, strict=True)
    assert "torch.ops.opreg.rotary_emb" in program.graph_module.code
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((opreg.get_op("rotary_emb", backend="triton"), inputs), tmp_path / "op.pt")
    code = """
        import sys, torch, opreg
        module = torch.export.load(sys.argv[1] + "/model.pt2").module()
        op, inputs = torch.load(sys.argv[1] + "/op.pt", weights_only=False)
        print(op.explain(*inputs).backend, torch.equal(module(*inputs), op(*inputs, True)))
    """
    assert python(code, str(tmp_path)) == "triton True\n"


@pytest.mark.thorough(on_gpu=False)
def test_a_changed_gradient_is_not_served_from_the_disk_cache(python, tmp_path):
    script = tmp_path / "script.py"
    for factor in (2, 3):
        script.write_text(
            "import torch, opreg\n"
            f"gradient = opreg.Gradient(('x',), lambda grads: [grads[0] * {factor}])\n"
            "op = opreg.define('scaled', gradient=gradient)(lambda x: x + 1)\n"
            "op.register('mine')(lambda x: x + 1)\n"
            "x = torch.zeros((), requires_grad=True)\n"
            "torch.compile(opreg.get_op('scaled', backend='mine'), fullgraph=True)(x).backward()\n"
            "print(int(x.grad))\n"
        )
        assert int(python(script)) == factor


@pytest.mark.thorough(on_gpu=False)
def test_inductor_compiles_a_norm_in_place():
    x, residual = torch.randn(2, 2, 5, 64)
    x, residual, expected = x.clone(), residual.clone(), opreg.ops.add_rms_norm(x, residual, torch.ones(64))
    torch.compile(opreg.ops.add_rms_norm, fullgraph=True)(x, residual, torch.ones(64), inplace=True)
    torch.testing.assert_close((x, residual), expected)
