"""Plans that serve many sizes: they must launch what an exact plan would, and be few."""

import math
import operator
import traceback
from functools import cache, partial
from random import Random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import opreg
from opreg.accelerator import Gpu
from opreg.core import catalog
from opreg.core.call import Call, as_tuple
from opreg.core.catalog import Planner
from opreg.core.problem import Problem
from opreg.core.spec import TensorSpec
from opreg.core.symbols import Trace, gcd, tracing
from opreg.dispatch import plans
from opreg.dispatch.codegen import Code
from opreg.dispatch.symbolic import add_conditions
from opreg.kernels.replay import Replay
from opreg.testing.compare import assert_same_bits
from opreg.testing.samples import Make, SweepCase, record_of
from opreg.testing.step import results_on_copies

H100 = Gpu(90, 132, 232448)
VIEWS = {"dense": lambda x: x, "sliced": lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]]}


def plans_made():
    return mock.patch.object(plans.Plans, "add", autospec=True, side_effect=plans.Plans.add)


def random_formula(rng, depth=3):
    """A function of two sizes, made of what schedules do with them."""
    if not depth:
        number = rng.randrange(1, 70)
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    f, g, n = random_formula(rng, depth - 1), random_formula(rng, depth - 1), rng.choice([1, 2, 3, 8, 64])
    combine = rng.choice(
        [
            *(operator.add, operator.sub, operator.mul, min, max),
            lambda x, y: x // n,
            lambda x, y: -(-x // n),
            lambda x, y: x % n,
            lambda x, y: x // max(y, 1),
            lambda x, y: 1 << max(x - 1, 0).bit_length(),
            lambda x, y: gcd(x, y, n),
            lambda x, y: x if x % n else y,
            lambda x, y: x if x == y else y + 1,
            lambda x, y: x if x / n >= y else y,
            lambda x, y: (x, y)[x % 2],
        ]
    )
    return lambda a, b: combine(f(a, b), g(a, b))


@pytest.mark.parametrize("seed", range(4))
def test_a_traced_formula_is_right_wherever_its_conditions_hold(seed):
    rng, hits = Random(seed), 0
    for _ in range(150):
        formula, first, code = random_formula(rng), (rng.randrange(2, 200), rng.randrange(2, 200)), Code(2)
        token = tracing.set(trace := Trace())
        try:
            result = formula(trace.input("a0", first[0], 2), trace.input("a1", first[1], 2))
            add_conditions(code, trace)
            code.add("return $result,", result=result)
            plan = code.build()
        finally:
            tracing.reset(token)
        assert plan(*first) == (formula(*first),)
        for _ in range(60):
            sizes = [rng.choice([n, max(0, n + rng.randrange(-9, 9)), rng.randrange(300)]) for n in first]
            if result := plan(*sizes):
                assert result == (formula(*sizes),)
                hits += tuple(sizes) != first
    assert hits > 2000


class Logged(NamedTuple):
    """A launch that adds itself to a list, with each tensor's layout in place of its pointer."""

    variant: object
    blocks: int
    arguments: dict
    log: list

    def emit(self, code, device, runtime):
        leaves = torch.utils._pytree.tree_leaves(self.arguments, is_leaf=lambda x: hasattr(x, "dtype"))
        for leaf in leaves:
            if hasattr(leaf, "dtype"):
                code.add(f"$log(({runtime(leaf)}.shape, {runtime(leaf)}.stride()))", log=self.log.append)
            else:
                code.add("$log($leaf)", log=self.log.append, leaf=leaf)
        code.add("$log(($variant, $blocks))", log=self.log.append, variant=self.variant, blocks=self.blocks)


@pytest.fixture
def logged(request):
    """Gives each op a backend "logged", which follows the parametrised backend's schedule on the CPU.

    After each of its calls, it checks that an exact plan launches the same.
    """
    if request.param == "triton":
        pytest.importorskip("triton")
    log, compared = [], []

    def add_backend(op, schedule):
        def logging(problem, gpu):
            return [
                Logged({**x._asdict(), "blocks": 0, "arguments": 0}, x.blocks, x.arguments, log)
                for x in schedule(problem, gpu)
            ]

        replay = Replay(logging, by_pointer=False, gpu_of=lambda device: H100)

        def compare(needs, *args):
            launched, log[:] = log[:], []
            replay(Call(op, args).for_training(needs))(*args)
            assert launched == log
            compared.append(op.name)
            log.clear()

        def prepare(call):
            code, run = Code(len(call.args)), replay(call).build()
            code.add("y = $run($args); $compare($args); return y", run=run, compare=partial(compare, call.needs))
            return code

        op.entry(None).register("logged")(Planner(prepare, any_size=True))

    added = []
    for op in catalog.OPS.values():
        kernel = op.kernel(request.param) if op.has_kernel(request.param) else None
        if kernel and isinstance(getattr(kernel.body, "prepare", None), Replay):
            add_backend(op, kernel.body.prepare.schedule)
            added.append(op)
    yield compared
    for op in added:
        op.entry(None).unregister("logged")


SWEPT = [name for name in opreg.list_ops() if record_of(name).sweep]


def sweep_arguments(name, make, tokens, view="dense"):
    sweep = record_of(name).sweep
    return sweep.build(SweepCase(make, tokens, min(sweep.widths), 8, VIEWS[view]))


def forward_and_backward(op, arguments):
    """The results without autograd and with it, and the first argument's gradient."""
    name, first = next(iter(arguments.items()))
    if not (definition := catalog.find(op.name)).differentiable:
        return [y for _ in range(2) for y in results_on_copies(op, arguments, definition.mutates)]
    tracked = first.detach().requires_grad_()
    results = as_tuple(op(**{**arguments, name: tracked}))
    floating = [y for y in results if y.is_floating_point()]
    gradients = torch.autograd.grad(floating, tracked, [torch.ones_like(y) for y in floating])
    return [*as_tuple(op(**arguments)), *results, *gradients]


@pytest.mark.parametrize("logged", ["cuda", "triton"], indirect=True)
@pytest.mark.parametrize("view", [pytest.param("dense", marks=pytest.mark.thorough), "sliced"])
@pytest.mark.parametrize("name", SWEPT)
def test_a_plan_for_any_size_launches_what_an_exact_one_does(name, view, logged):
    if not catalog.OPS[name].has_kernel("logged"):
        pytest.skip("the backend has no schedule for the op")
    op, make = opreg.get_op(name, "logged"), Make(torch.device("cpu"), torch.bfloat16)
    with plans_made() as add:
        for tokens in Random(0).sample(range(33, 64), 24):
            forward_and_backward(op, sweep_arguments(name, make, tokens, view))
    assert logged.count(name) >= 48
    assert add.call_count < len(logged) // 2  # so most calls ran on a plan that was made for another size


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("name", SWEPT)
def test_a_plan_for_any_size_gives_an_exact_plans_bits(name, backend, gpu):
    op, make = opreg.get_op(name), Make(gpu, torch.bfloat16)
    cases = [sweep_arguments(name, make, tokens) for tokens in Random(0).sample(range(66, 128), 16)]
    with opreg.use_backend(backend + ",auto"):
        catalog.forget_plans()
        found = [forward_and_backward(op, arguments) for arguments in cases]
        assert op.plans.any_size
        for arguments, results in zip(cases, found):
            catalog.forget_plans()
            assert_same_bits(results, forward_and_backward(op, arguments), "the results of the two plans")


def test_a_changing_number_needs_no_new_plan_and_is_still_checked():
    op, x = opreg.get_op("softmax"), torch.randn(3, 8)
    catalog.forget_plans()
    with plans_made() as add:
        for step in range(1, 40):
            torch.testing.assert_close(op(x, scale=step / 8), torch.softmax(x * (step / 8), -1))
    assert add.call_count == plans.EXACT_FIRST + 1
    with pytest.raises(TypeError, match="scale"):
        op(x, scale="2")


@pytest.mark.parametrize("logged", ["cuda", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("attention", "scale"),
        ("bias_dropout_add", "p"),
        ("cross_entropy", "label_smoothing"),
        ("layer_norm", "eps"),
        ("rms_norm", "weight_offset"),
        ("softmax", "scale"),
    ],
)
def test_a_changing_number_reaches_the_kernel(name, number, logged):
    op, arguments = opreg.get_op(name, "logged"), sweep_arguments(name, Make(torch.device("cpu"), torch.bfloat16), 8)
    for step in range(1, 2 * plans.EXACT_FIRST + 3):
        forward_and_backward(op, arguments | {number: step / 64})
    with plans_made() as add:
        for step in range(20, 30):
            forward_and_backward(op, arguments | {number: step / 64})
    assert not add.called


def test_a_plan_that_pins_nan_serves_no_other_number(define):
    op, x = define(lambda x, factor: x * factor), torch.ones(2)

    def prepare(call):
        fixed = float(call.args[1])
        return lambda x, factor: x * fixed

    op.register("baked", priority=1)(Planner(prepare, any_size=True))
    for factor in (1.0, 2.0, 4.0, math.nan, 3.0):
        y = op(x, factor)
    assert y.tolist() == [3, 3]


def test_sizes_that_a_plan_leaves_free_are_still_checked():
    op = opreg.get_op("silu_and_mul")
    for rows in range(2, 12):
        op(torch.ones(rows, 8), torch.ones(rows, 8))
    assert op.plans.any_size
    with pytest.raises(ValueError, match="must"):
        op(torch.ones(13, 8), torch.ones(14, 8))


def test_a_size_that_keeps_coming_gets_an_exact_plan():
    op = opreg.get_op("softmax")
    catalog.forget_plans()
    for rows in range(2, 12):
        op(x := torch.ones(rows, 8))
    assert x.numel() not in op.plans.by_size
    for _ in range(plans.HOT + 1):
        op(x)
    assert x.numel() in op.plans.by_size


def test_a_check_may_keep_sizes_in_a_cache(define):
    halved = cache(lambda n: (n // 2, n))

    def check(x):
        return Problem((TensorSpec(halved(x.shape[0])[:1], x.dtype),))

    op = define(lambda x: x[: len(x) // 2].clone(), check=check)
    for size in [*range(2, 12), *range(2, 12)]:
        assert op(torch.ones(size)).shape == (halved(size)[1] // 2,)


def test_a_traceback_shows_the_source_of_generated_code(define):
    op = define(lambda x: x / (1 // len(x.nonzero())))
    op(torch.ones(1))
    with pytest.raises(ZeroDivisionError) as raised:
        op(torch.zeros(1))
    lines = [frame.line for frame in traceback.extract_tb(raised.tb) if frame.filename.startswith("<opreg")]
    assert len(lines) == 2 and "_plan(a0)" in lines[0] and lines[1].startswith("return")
