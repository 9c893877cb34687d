"""Which cells there are."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator

import torch

from opreg import catalog
from opreg.accelerator import gpu_count
from opreg.samples import record_of
from opreg.testing import gradients, layouts, runtime, tracing, values
from opreg.testing.cell import Cell
from opreg.testing.sharded import sharded

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Run on the typical sample in bfloat16: these depend on the size of an element.
NARROW: tuple[Callable[[Cell], None], ...] = (
    layouts.views,
    layouts.strided_gradients,
    layouts.empty,
    layouts.huge_offsets,
    layouts.rows_alone,
    gradients.autocast,
    runtime.cuda_graph,
    runtime.side_stream,
    runtime.threads,
)
# Run on the typical sample in float32, whose tolerance hides the least.
PRECISE: tuple[Callable[[Cell], None], ...] = (
    values.invalid,
    gradients.gradient_subsets,
    gradients.kept_graph,
    gradients.checkpointing,
    gradients.recorded_writes,
    gradients.second_derivative,
    gradients.transforms,
    gradients.autocast,
    tracing.compiled,
    tracing.compiled_writes,
    tracing.reduce_overhead,
    tracing.exported,
    tracing.operator,
    tracing.other_tensors,
    runtime.copies,
    sharded,
)


def interpret_without_a_gpu() -> None:
    """Then Triton's cells can run. It must come before Triton is imported."""
    if not gpu_count() and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")


def cells(
    ops: Iterable[str] | None = None, backends: Iterable[str] | None = None, thorough: bool = False
) -> Iterator[Cell]:
    """The cells of these ops and backends: by default every op that has a record, on all its backends.

    A quick run gives each quick sample one dtype, in turn. A thorough one has all samples in all dtypes.
    """
    catalog.load_plugins()
    wanted = None if backends is None else [catalog.find_backend(backend) for backend in backends]
    for name in catalog.public_names() if ops is None else ops:
        op, record = catalog.find(name), record_of(name)
        if record is None:
            continue
        writes = not {"inplace", "out"}.isdisjoint(op.parameters)
        samples = ["typical", *record.quick, *([*record.thorough, *record.large] if thorough else ())]
        for backend in op.priorities():
            if wanted is not None and backend not in wanted:
                continue
            dtypes = (*DTYPES, torch.float64) if backend == "torch" else DTYPES
            for i, sample in enumerate(samples):
                for dtype in dtypes if thorough or i == 0 else [DTYPES[(i - 1) % 3]]:
                    yield Cell(values.values, op.name, backend, dtype, sample, thorough)
                    if writes:
                        yield Cell(values.writes, op.name, backend, dtype, sample, thorough)
            for checks, dtype in ((NARROW, torch.bfloat16), (PRECISE, torch.float32)):
                for check in checks:
                    yield Cell(check, op.name, backend, dtype, thorough=thorough)
