import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from quick_run import is_left_out

import opreg
from opreg.core import catalog, preference
from opreg.testing import Cell
from opreg.testing.suite import add_markers

ROOT = Path(__file__).parent.parent
_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add all samples in all dtypes, and the slow tests")
    parser.addoption("--seeds", type=int, help="cells of generated cases for each op and backend")


def pytest_configure(config):
    add_markers(config)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    """Deselect the slow tests, unless `--thorough` or `-m thorough` asks for them. A GPU runs most of them anyway."""
    for item in items:
        cell = getattr(item, "callspec", None) and item.callspec.params.get("cell")
        if isinstance(cell, Cell) and is_left_out(cell):
            item.add_marker("thorough")
    if not config.getoption("thorough") and "thorough" not in config.getoption("markexpr"):
        on_gpu = opreg.get_accelerator().device.type == "cuda"
        marks = {item: item.get_closest_marker("thorough") for item in items}
        slow = {item for item, mark in marks.items() if mark and not (on_gpu and mark.kwargs.get("on_gpu", True))}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def pytest_report_header():
    accelerator = opreg.get_accelerator()
    lines = [f"opreg on {accelerator.device}:"]
    for name, status in accelerator.backends().items():
        lines.append(
            f"  {name}: {'available' if status.available else 'skipped'}{status.reason and f', {status.reason}'}"
        )
    return lines


@pytest.fixture(autouse=True)
def share_the_gpu():
    """Parallel workers would otherwise each keep the memory of their largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 29:
        torch.cuda.empty_cache()


@pytest.fixture
def recent_transformers():
    """For tests of routed attention, experts and `generate`, and of families that older releases lack."""
    pytest.importorskip("transformers", minversion="5.17")


@pytest.fixture
def device():
    return opreg.get_accelerator().device


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(params=list(catalog.BUILT_IN))
def backend(request):
    status = opreg.get_accelerator().status(request.param)
    if not status.available:
        pytest.skip(f"{request.param}: {status.reason}")
    return request.param


@pytest.fixture
def define():
    """`opreg.define` under a new name, which is hidden again after the test."""
    names = []

    def define(function, **options):
        names.append(f"test_op_{next(_numbers)}")
        return opreg.define(names[-1], **options)(function)

    yield define
    for name in names:
        catalog.OPS.pop(name, None)


@pytest.fixture
def register():
    """`op.register`, undone after the test."""
    added = []

    def register(op, name, kernel, **options):
        op.register(name, **options)(kernel)
        added.append((op, name))

    yield register
    for op, name in added:
        op.unregister(name)


@pytest.fixture
def set_variable(monkeypatch):
    """Set an `OPREG_` variable for this test, as if it had been set before the first call."""

    def set_variable(name, value):
        monkeypatch.setenv(name, str(value))
        preference.forget_environment()

    yield set_variable
    preference.forget_environment()


@pytest.fixture
def said(device, monkeypatch, caplog, recent_transformers):
    """Gives what `generate` has logged since the last call. Caches grow every five steps, and a CPU has graphs too."""
    import frozen_graph

    if device.type == "cpu":
        frozen_graph.install(monkeypatch)
    monkeypatch.setattr("opreg.patching.generation.steps.LEAST_ROOM", 5)
    caplog.set_level("INFO", "opreg")

    def said():
        messages = [message for message in caplog.messages if ".generate " in message]
        caplog.clear()
        return "\n".join(messages)

    return said


@pytest.fixture
def decode_kernels(monkeypatch):
    """Let a decode step fuse its linear layers on any device, as if each had a kernel."""
    monkeypatch.setattr("opreg.patching.decode_ops.has_kernel", lambda weight, batch: True)


@pytest.fixture
def python():
    """Run code in a new interpreter and return its output. A variable set to None is removed."""

    def python(code, *args, check=True, **variables):
        path = os.pathsep.join(filter(None, [variables.pop("PYTHONPATH", ""), str(ROOT), os.getenv("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        done = subprocess.run(
            [sys.executable, *([] if isinstance(code, Path) else ["-c"]), textwrap.dedent(str(code)), *args],
            env={name: str(value) for name, value in environment.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert (done.returncode == 0) == check, done.stdout + done.stderr
        return done.stdout if check else done.stdout + done.stderr

    return python
