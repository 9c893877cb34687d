"""Columns about tracers: torch.compile, torch.export, fake tensors and dispatch modes."""

import io
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opreg import torch_private
from opreg.core.numerics import is_continuous
from opreg.core.preference import AUTO, Request
from opreg.dispatch.recipes import pack
from opreg.registry import get_op
from opreg.testing.cell import Cell, Skip
from opreg.testing.compare import assert_close, assert_same_strides
from opreg.testing.samples import Arguments, Formula, map_tensors, tensors_in, with_tensors
from opreg.testing.step import results_in_place, returned
from opreg.testing.strides import transposed
from opreg.testing.writes import write_modes


def _compile(cell: Cell, function: Formula, graphs: list[object] | None = None, dynamic: bool | None = None) -> Formula:
    """Compile `function`, and list its graphs. Quick runs on a CPU leave out Inductor, which takes seconds there."""
    torch.compiler.reset()
    compiler = torch_private.compiler_named("inductor" if cell.thorough or cell.device.type == "cuda" else "aot_eager")

    def counting(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Formula:
        (graphs if graphs is not None else []).append(graph)
        return compiler(graph, inputs)

    return torch.compile(function, fullgraph=True, backend=counting, dynamic=dynamic)


def compiled(cell: Cell) -> None:
    """One graph serves all lengths, with `get_op` inside it, and really runs the backend."""
    name, backend, graphs = cell.name, None if cell.backend == AUTO else cell.backend, list[object]()
    function = _compile(cell, lambda **arguments: get_op(name, backend=backend)(**arguments), graphs, dynamic=True)
    cell.assert_right(function, cell.arguments(tokens=17))
    graphs.clear()
    for tokens in cell.record.later_tokens if cell.device.type == "cuda" or cell.backend in ("torch", AUTO) else (19,):
        cell.assert_right(function, cell.arguments(tokens))
    assert not graphs, "a new length made a new graph"


def traced(function: Formula, dynamic: bool = True) -> Formula:
    """`function` compiled, but run op by op. Inductor would hide a builtin's fault by decomposing it."""
    torch.compiler.reset()
    return torch.compile(
        lambda **arguments: function(**arguments), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )


def under_a_mode(function: Formula) -> Formula:
    """`function` under a dispatch mode."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton, which must see TRITON_INTERPRET first

    def counted(**arguments: object) -> object:
        with FlopCounterMode(display=False):
            return function(**arguments)

    return counted


def symbolic(cell: Cell) -> None:
    """The automatic choice, compiled with symbolic sizes. On a GPU also with fixed ones, where it keeps its kernel."""
    cell.assert_right(traced(cell.op), cell.arguments(tokens=7))
    if cell.device.type == "cuda" and cell.record.benchmarks:
        build = next(iter(cell.record.benchmarks.values()))
        cell.assert_right(traced(cell.op, dynamic=False), build(cell.make(), cell.record.training_tokens))


def dispatch_mode(cell: Cell) -> None:
    cell.assert_right(under_a_mode(cell.op), cell.arguments())


def compiled_writes(cell: Cell) -> None:
    """A compiled graph's writes reach both its inputs and its own intermediate tensors."""
    arguments, op, mutates = cell.arguments(), cell.op, cell.definition.mutates
    modes, expected = write_modes(cell, arguments), cell.expected(arguments)
    if not modes:
        raise Skip(f"{cell.name} writes no argument")
    for call in modes:
        with cell.served():
            results = results_in_place(_compile(cell, op), call, mutates)
        assert mutates or all(any(result is x for x in tensors_in(call)) for result in results), "not the targets"
        expected.assert_results(results)
    if mutates:
        function = _compile(cell, lambda **given: results_in_place(op, map_tensors(torch.clone, given), mutates))
        expected.assert_results(returned(function, arguments))
    elif "inplace" in cell.definition.parameters:
        function = _compile(cell, lambda **given: op(**map_tensors(torch.clone, given), inplace=True))
        expected.assert_met(cell.outcome(function, arguments))


def reduce_overhead(cell: Cell) -> None:
    """`torch.compile` with CUDA graphs gives the right values on each replay."""
    cell.need_gpu()
    torch.compiler.reset()
    function = torch.compile(cell.op, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # it warms up, records, then replays
        arguments = cell.arguments(seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        cell.expected(arguments).assert_met(cell.outcome(function, arguments))


class _Holder(torch.nn.Module):
    def __init__(self, op: Formula, arguments: Arguments) -> None:
        super().__init__()
        self.op, self.arguments = op, arguments

    def forward(self, tensors: list[Tensor]) -> object:
        return self.op(**with_tensors(self.arguments, tensors_in(self.arguments), tensors))


def exported(cell: Cell) -> None:
    """A program with a dynamic length survives saving and loading, and its writes survive functionalisation."""
    example, other = cell.arguments(tokens=17), cell.arguments(tokens=11)
    length = torch.export.Dim("length", max=257)
    sizes = {pair for xs in zip(tensors_in(example), tensors_in(other)) for pair in zip(xs[0].shape, xs[1].shape)}
    if any(mine != theirs and (mine, theirs) != (17, 11) for mine, theirs in sizes):
        raise Skip("a dimension of the typical sample is neither fixed nor the number of tokens")
    dynamic = [
        {dim: length for dim in range(mine.ndim) if mine.shape[dim] != theirs.shape[dim]}
        for mine, theirs in zip(tensors_in(example), tensors_in(other))
    ]
    program = torch.export.export(_Holder(cell.op, example), (tensors_in(example),), dynamic_shapes=(dynamic,))
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    for version in [loaded, *([loaded.run_decompositions({})] if cell.definition.mutates else [])]:
        cell.assert_right(partial(_call_program, version.module()), other)


def _call_program(module: torch.nn.Module, /, **arguments: object) -> object:
    return module(tensors_in(arguments))


def operator(cell: Cell) -> None:
    """The torch operator passes `opcheck`, with permuted inputs, so that fake and real strides must agree."""
    arguments, _ = cell.leaves(cell.accepted(map_tensors(transposed, cell.arguments())))
    request = str(Request((cell.backend,), "raise"))
    packed = pack(cell.definition, request, cell.definition.positional(**arguments))
    overloads, filled = getattr(torch.ops.opreg, cell.name), []
    if cell.definition.mutates:  # its default overload decomposes into allocations and `into`, which fills them
        results = cell.results(cell.fallback, arguments)[: -len(cell.written(arguments))]
        filled = [result.new_zeros(result.shape) for result in results]
        packed = filled, *packed
    checks = ["test_autograd_registration", "test_faketensor"]
    if all(is_continuous(x) or not x.is_floating_point() for x in [*tensors_in(arguments), *filled]):
        checks.append("test_schema")  # it compares the inputs with `allclose`, which has no fp8 kernel
    with cell.served():
        torch.library.opcheck(
            overloads.into if cell.definition.mutates else overloads.default,
            packed,
            test_utils=checks + ["test_aot_dispatch_dynamic"] * cell.thorough,
        )


class _Tagged(Tensor):
    pass


def other_tensors(cell: Cell) -> None:
    """Meta and fake tensors, a subclass, and a dispatch mode, each after a plain call has stored a plan."""
    arguments = cell.arguments()
    real = cell.results(cell.op, arguments)
    grads = cell.incoming(real)
    with torch_private.fake_mode() as mode:
        incoming = [None if grad is None else mode.from_tensor(grad) for grad in grads]
        fake = cell.outcome(cell.op, map_tensors(mode.from_tensor, arguments), incoming=incoming)
    meta = cell.results(cell.op, map_tensors(lambda tensor: tensor.to("meta"), arguments))
    for results in (fake.results, meta):
        assert [(t.shape, t.dtype) for t in results] == [(t.shape, t.dtype) for t in real]
        assert_same_strides(results, real)

    tagged = cell.results(cell.op, map_tensors(lambda tensor: tensor.as_subclass(_Tagged), arguments))
    assert all(type(result) is _Tagged for result in tagged), "the subclass was lost"
    assert_close(tagged, cell.results(cell.fallback, arguments), cell.dtype)
    cell.assert_right(under_a_mode(cell.op), arguments)
