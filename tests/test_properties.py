"""Seeded random shapes, strides, offsets and dtypes. A GPU draws more of them, and `--thorough` more still."""

from random import Random

import pytest
import torch

import opreg
from opreg.samples import map_tensors
from opreg.samples.drawn import call_of, scattered
from opreg.testing import Cell, Skip
from opreg.testing.compare import assert_same_bits, assert_same_strides
from opreg.testing.matrix import DTYPES
from opreg.testing.values import clone_strided, storage_of

pytestmark = pytest.mark.inference_ops


def pytest_generate_tests(metafunc):
    on_gpu = opreg.get_accelerator().device.type == "cuda"
    metafunc.parametrize("seed", range(12 if metafunc.config.getoption("--thorough") else 3 if on_gpu else 1))


def draw(name, backend, rng):
    cell = Cell(None, name, backend, rng.choice(DTYPES))
    width, count = int(2 ** rng.uniform(2, 11)), rng.randint(1, 5)
    if name == "attention":
        width = 16 * rng.choice((1, 2, 2, 4, 5))
    elif "rotary" in name or name == "matmul":
        width = 2 * rng.randint(1, 70)
    tokens = rng.randint(4, 150 if cell.device.type == "cuda" else 12)
    arguments = call_of(name, cell.make(rng.randrange(1000)), tokens, width, count, lambda x: x)
    # The Hopper attention kernel declines scattered heads.
    return cell, arguments if (name, backend) == ("attention", "cuda") else map_tensors(scattered(rng), arguments)


@pytest.mark.parametrize("name", opreg.ops.__all__)
def test_any_layout_gives_the_fallbacks_result(name, seed, backend):
    if not opreg.catalog.find(name).has_kernel(backend):
        pytest.skip(f"{name} has no {backend} kernel")
    rng = Random(f"{name} {seed}")
    cell, arguments = draw(name, backend, rng)
    try:
        cell.accepted(arguments)
    except Skip as reason:
        pytest.skip(str(reason))
    dense = map_tensors(torch.Tensor.contiguous, arguments)
    incoming = cell.incoming(cell.outcome(cell.fallback, dense).results)
    if (
        name == "linear_cross_entropy"
    ):  # the fallback scales the logits' gradient and then rounds it; kernels round first
        incoming = [torch.full_like(incoming[0], -0.5)]
    expected, incoming = cell.outcome(cell.fallback, dense, incoming=incoming), list(map(scattered(rng), incoming))
    tensors = [*opreg.samples.tensors_in(arguments), *incoming]
    before = list(map(clone_strided, tensors))
    with cell.served():
        actual = cell.outcome(cell.op, arguments, incoming=incoming)
    cell.assert_agree(actual, expected)
    assert_same_bits(list(map(storage_of, tensors)), list(map(storage_of, before)), "an input's memory")
    assert_same_strides(actual.results, cell.outcome(opreg.get_op(name, "torch"), arguments).results)
