"""The paths that the torch backend takes for large tensors on a CPU, with their thresholds lowered to the samples."""

import pytest
import torch

from opreg import ops
from opreg.backends.torch.argmax import RUN, first_largest
from opreg.core import catalog
from opreg.testing import gradients, layouts, values, writes
from opreg.testing.generated import generated
from opreg.testing.matrix import cells
from opreg.testing.samples import Make, family_of
from opreg.testing.suite import as_parameter, run_cell

FAMILIES = {"activation", "logprobs", "loss", "norm", "paged", "quantization", "routing", "sampling", "softmax"}
COLUMNS = {values.values, values.nans, generated, writes.writes}
COLUMNS |= {layouts.views, layouts.strided_gradients, layouts.rows_alone}
COLUMNS |= {gradients.autocast, gradients.gradient_subsets, gradients.second_derivative, gradients.changed_results}
LOWERED = {"cpu.BLOCK": 100, "cpu.MANY_BLOCKS": 0, "paged.BLOCK": 400, "argmax.FEWEST_ELEMENTS": 0}


def pytest_generate_tests(metafunc):
    if "cell" in metafunc.fixturenames:
        names = [name for name in catalog.public_names() if family_of(name) in FAMILIES]
        found = cells(names, ["torch"], *map(metafunc.config.getoption, ("--thorough", "--seeds")))
        metafunc.parametrize("cell", [as_parameter(cell) for cell in found if cell.check in COLUMNS])


@pytest.fixture(autouse=True)
def lowered_thresholds(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("the matrix runs on the GPU")
    for name, value in LOWERED.items():
        monkeypatch.setattr(f"opreg.backends.torch.{name}", value)
    catalog.forget_plans()
    yield
    catalog.forget_plans()


def test_cell(cell):
    run_cell(cell)


@pytest.mark.parametrize("width", [8 * RUN, 9 * RUN + 5])
def test_the_first_of_equal_maxima_is_found(width):
    x = torch.randint(300, (6, width), generator=torch.Generator().manual_seed(0)).float()
    x[0], x[1, -1], x[2, [RUN, -1]], x[3, [RUN + 1, -2]] = -torch.inf, 300, torch.inf, torch.nan
    torch.testing.assert_close(first_largest(x), tuple(x.max(-1, keepdim=True)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bias_shape", [(3, 7, 1), (3, 1, 40), (7, 1), (1,)])
def test_a_bias_gets_the_sum_of_its_gradient(bias_shape):
    make = Make(torch.device("cpu"), torch.float32)
    x, bias, grad = make.normal(3, 7, 40), make.normal(*bias_shape).requires_grad_(), make.normal(3, 7, 40)
    found, wanted = (torch.autograd.grad(y, bias, grad) for y in (ops.softmax(x, bias=bias), (x + bias).softmax(-1)))
    torch.testing.assert_close(found, wanted)
