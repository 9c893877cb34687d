"""The matrix under pytest. Load this with `-p opreg.testing.plugin`, and import `test_matrix` into a test file."""

import os
from typing import Any

import pytest

from opreg.accelerator import get_accelerator, gpu_count
from opreg.testing.cell import Cell, Skip
from opreg.testing.layouts import huge_offsets
from opreg.testing.matrix import cells
from opreg.testing.sharded import sharded


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--thorough", action="store_true", help="run all of opreg's samples in all dtypes")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "inference_ops: compares opreg's backends with the fallback")
    config.addinivalue_line("markers", "xdist_group(name): tests that one pytest-xdist worker should share")
    if not gpu_count():
        os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_report_header() -> list[str]:
    accelerator = get_accelerator()
    lines = [f"opreg on {accelerator.device}:"]
    for name, status in accelerator.backends().items():
        lines.append(f"  {name}: {'live' if status.available else 'skipped'}{status.reason and f', {status.reason}'}")
    return lines


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opreg_cell" in metafunc.fixturenames:
        found = cells(thorough=metafunc.config.getoption("--thorough"))
        metafunc.parametrize("opreg_cell", [pytest.param(cell, id=str(cell), marks=_marks(cell)) for cell in found])


def _marks(cell: Cell) -> list[Any]:
    # One set of ranks, and one huge buffer at a time.
    group = "ranks" if cell.check is sharded else "large" if cell.check is huge_offsets else None
    return [pytest.mark.xdist_group(group)] if group else []


@pytest.mark.inference_ops
def test_matrix(opreg_cell: Cell) -> None:
    try:
        opreg_cell.run()
    except Skip as reason:
        pytest.skip(str(reason))
