"""Deliberately broken backends, which the matrix must catch."""

import pytest
import torch

import opreg
from opreg import testing
from opreg.ops.rotary import rotary_backward

right = opreg.get_op("rotary_emb", backend="torch")


def pure(x, cos, sin, interleaved=False, inplace=False, **options):
    return right(x, cos, sin, interleaved, **options)


def all_nan(*args, **options):
    return pure(*args, **options) * torch.nan


def last_column_unwritten(*args, **options):
    y = pure(*args, **options)
    result = torch.empty_like(y)
    result[..., :-1] = y[..., :-1]
    return result


def slightly_off(*args, **options):
    y = pure(*args, **options)
    return y * (1 + 6 * max(torch.finfo(y.dtype).eps, 1e-5))


def writes_its_input(x, *args, **options):
    y = pure(x, *args, **options)
    x.data[0, 0, 0, 0] += 1
    return y


def wrong_dtype(*args, **options):
    return pure(*args, **options).double()


def ignores_strides(x, *args, **options):
    return pure(x.as_strided(x.shape, x.contiguous().stride()), *args, **options)


def cells(check):
    found = [cell for cell in testing.cells(["rotary_emb"], ["broken"]) if cell.check.__name__ == check]
    return [cell for cell in found if cell.sample == "typical"]


def test_a_right_backend_passes(register):
    register(opreg.ops.rotary_emb, "broken", pure)
    assert [cell.run() for cell in cells("values") + cells("writes") + cells("views")] == [None] * 7


@pytest.mark.parametrize(
    ("kernel", "check", "message"),
    [
        (all_nan, "values", "result 0 is nan"),
        (last_column_unwritten, "values", r"result 0 is .* 31\]"),
        (slightly_off, "values", "an error of"),
        (writes_its_input, "values", "an input was written"),
        (wrong_dtype, "values", "is torch.float64"),
        (ignores_strides, "views", "an error of"),
    ],
)
def test_a_broken_forward_fails(register, kernel, check, message):
    register(opreg.ops.rotary_emb, "broken", kernel)
    assert cells(check)
    for cell in cells(check):
        with pytest.raises(AssertionError, match=message):
            cell.run()


def test_a_wrong_gradient_fails(register):
    register(opreg.ops.rotary_emb, "broken", pure)
    register(rotary_backward, "broken", lambda dq, dk, cos, sin, *options: rotary_backward(dq, dk, cos, -sin, *options))
    for cell in cells("values"):
        with pytest.raises(AssertionError, match="gradient 0"):
            cell.run()


def test_a_backend_that_did_not_run_fails(register):
    register(opreg.ops.rotary_emb, "broken", pure)
    cell = cells("values")[0]
    with pytest.raises(AssertionError, match="ran on"), cell.served():
        right(**cell.arguments())
