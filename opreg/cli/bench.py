"""The command line and the tables of `opreg bench`, shared with the comparison against other libraries."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from opreg.bench.contenders import Contender, contenders
from opreg.bench.runner import MEASURES, Job, Row, default_sizes, jobs
from opreg.cli.report import machine, progress_bar
from opreg.core import catalog
from opreg.errors import unknown
from opreg.testing.samples import record_of

DTYPES = ("bfloat16", "float16", "float32")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops to time (default: all)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help="default: bfloat16, or float32 on a CPU")
    parser.add_argument("--case", metavar="TEXT", help="the cases whose names hold TEXT, or 'all' (default: the first)")
    parser.add_argument("--measure", type=str.lower, choices=MEASURES, action="append", help="only this measure")
    parser.add_argument("--tokens", type=_positive, action="append", help="this size instead of the usual ones")
    parser.add_argument("--only", type=str.lower, action="append", metavar="NAME", help="only this contender")


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, but got {text!r}")
    return int(text)


def run(
    options: argparse.Namespace,
    peers: Callable[[str], Mapping[str, Contender]] = lambda op: {},
    on_row: Callable[[Row, str], None] = lambda row, dtype: None,
) -> int:
    """Returns the exit code: 1 if one of opreg's own backends failed. Declining a call is no failure."""
    names = [catalog.find(name).name for name in options.ops] or [n for n in catalog.public_names() if record_of(n)]
    facts = machine()
    dtype = options.dtype or ("float32" if facts["device"] == "cpu" else "bfloat16")
    planned, own, known = list[Job](), set[str](), set[str]()
    for name in names:
        if (record := record_of(name)) is None:
            raise ValueError(f"{name} has no samples to time: add them with opreg.testing.add_record")
        usual = default_sizes(record)
        sizes = {measure: options.tokens or usual.get(measure, (1,)) for measure in options.measure or usual}
        lineup = contenders(name)
        own |= lineup.keys() - {"eager"}
        lineup |= peers(name)
        known |= lineup.keys()
        lineup = {key: contender for key, contender in lineup.items() if not options.only or key in options.only}
        planned += jobs(name, record, lineup, sizes, getattr(torch, dtype), options.case)
    if not planned and not options.case:
        raise ValueError(f"{', '.join(names)} cannot be timed with autograd, because it is not differentiable")
    if not planned:
        raise ValueError(f"no case of {', '.join(names)} has {options.case!r} in its name")
    for name in set(options.only or ()) - known:
        raise unknown("contender", name, known)

    rows = []
    with progress_bar() as progress:
        task = progress.add_task("", total=len(planned))
        for job in planned:
            progress.update(task, description=f"{job.op}, {job.case}: {job.measure}, {job.tokens} tokens")
            rows.append(job.run())
            on_row(rows[-1], dtype)
            progress.advance(task)

    if options.json:
        results = [row._asdict() for row in rows]
        print(json.dumps({"machine": facts, "dtype": dtype, "unit": "microseconds", "results": results}, indent=1))
    else:
        show(rows, f"{facts['name']}, torch {facts['torch']}, {dtype}")
    return int(any(own & row.failures.keys() for row in rows))


def show(rows: Sequence[Row], heading: str) -> None:
    console = Console(markup=False, highlight=False)
    console.print(f"{heading}. Times are in µs, and beside each is its ratio to the baseline.")
    for (op, case), grouped in groupby(rows, lambda row: (row.op, row.case)):
        group = list(grouped)
        names = list(dict.fromkeys(name for row in group for name in (*row.times, *row.failures, *row.declined)))
        table = Table("", title=f"{op}: {case}", title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
        for name in ("tokens", "baseline", *names):
            table.add_column(name, justify="right")
        for row in group:
            baseline = f"{'copy' if MEASURES[row.measure].on_device else 'mul'} {_figure(row.baseline)}"
            table.add_row(row.measure, str(row.tokens), baseline, *[_entry(row, name) for name in names])
        console.width = max(console.width, 30 + 14 * len(names))
        console.print(table)
        notes = {f"{name} declined": reason for row in group for name, reason in row.declined.items()}
        notes |= {f"{name} failed": failure for row in group for name, failure in row.failures.items()}
        for verdict, reason in notes.items():
            console.print(f"{verdict}: {reason}")
    for name in dict.fromkeys(row.measure for row in rows):
        console.print(f"{name}: {MEASURES[name].title}")


def _entry(row: Row, name: str) -> str:
    if name not in row.times:
        return "failed" if name in row.failures else "declined" if name in row.declined else ""
    return f"{_figure(row.times[name])} {row.times[name] / row.baseline:.2f}x"


def _figure(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"
