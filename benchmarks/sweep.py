"""Times every op on random shapes that nothing was tuned to, and ranks the cases that fall furthest short.

    python benchmarks/sweep.py [OP ...] [--seed N] [--count N] [--json FILE]
    python benchmarks/sweep.py --interfaces

A case has a real model's width or an odd one, 1 to 100,000 tokens, any dtype, and perhaps a strided view. The `sweep`
of each op's record builds the call. On a GPU the times are of graph replays. `--interfaces` gives the host's time for
one small call through each way of calling instead.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections import Counter
from functools import partial
from random import Random
from statistics import median

import measurements
import torch
import torch.distributed as dist
from peers import peers, under_compile
from torch._dynamo.exc import BackendCompilerFailed

import opreg
from opreg.bench import runner
from opreg.bench.contenders import contenders
from opreg.bench.runner import Job
from opreg.bench.timing import wall_times
from opreg.core import catalog
from opreg.core.numerics import is_continuous
from opreg.testing.samples import Make, SweepCase, differentiable, map_tensors, record_of, tensors_in
from opreg.testing.step import with_leaves

VIEWS = {
    "dense": lambda x: x,
    "a slice": lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]],
    "misaligned": lambda x: torch.cat((x[..., :1], x), -1)[..., 1:],
    "transposed": lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3) if x.ndim > 2 else x,
}
ON_GPU = opreg.get_accelerator().device.type == "cuda"
runner.MOST_ROTATED = 20  # for speed. Small cases fit the L2 either way


def draw(name, rng):
    """The words that describe a case, its tokens, its dtype, and the function that builds its arguments."""
    sweep = record_of(name).sweep
    width, heads = rng.choice(sweep.widths), rng.choice((1, 8, 12, 28, 40, 63))
    if sweep.width_offsets and rng.random() < 0.2:
        width += rng.choice(sweep.width_offsets)
    per_token = width * (heads if sweep.width_is_per_head else 1)
    most = min(sweep.most_tokens, (1 << 26 if ON_GPU else 1 << 21) // per_token)
    tokens = max(1, int(most ** (rng.random() ** 0.6)))  # most of them large, where the time goes
    view = rng.choices(list(VIEWS), (6, 2, 1, 1))[0]
    dtype = rng.choices((torch.bfloat16, torch.float16, torch.float32), (3, 1, 1))[0]
    words = f"width {width}, heads {heads}, {str(dtype)[6:]}, {view}"
    return words, tokens, dtype, lambda make, tokens: sweep.build(SweepCase(make, tokens, width, heads, VIEWS[view]))


def jobs(names, seed, count):
    for name in names:
        rng = Random(f"{name} {seed}")
        lineup = contenders(name) | {key: peer for key, peer in peers(name).items() if key in ("liger", "flashinfer")}
        measures = ("forward", "training") if catalog.find(name).differentiable else ("forward",)
        for _ in range(count):
            words, tokens, dtype, build = draw(name, rng)
            yield [Job(name, words, build, tokens, measure, dtype, lineup) for measure in measures]


def warm(names, seed, count, worker, workers):
    """Fills the kernel caches on disk."""
    for pair in list(jobs(names, seed, count))[worker::workers]:
        for job in pair:
            job.warm()


def summarise(rows, seed):
    def best(row, names):
        return min((time for name, time in row["times"].items() if name in names), default=None)

    def ranked(title, limit, ratio):
        found = sorted(((value, row) for row in rows if (value := ratio(row))), key=lambda pair: -pair[0])
        if found:
            within = sum(value <= limit for value, _ in found)
            counts = {"within": within, "cases": len(found), "median": median(value for value, _ in found)}
            measurements.record("sweep", f"seed {seed}", f"within {limit} times {title}", **counts)
        for value, row in found[:12]:
            times = ", ".join(f"{name} {time:.1f}" for name, time in row["times"].items())
            print(f"  {value:5.2f} {row['op']} {row['measure']}, {row['tokens']} tokens, {row['case']}: {times}")

    def against(*names):
        return lambda row: "opreg" in row["times"] and best(row, names) and row["times"]["opreg"] / best(row, names)

    def ceiling(row):
        large = not record_of(row["op"]).sweep.compute_bound and row["bytes"] > 3e7 and "opreg" in row["times"]
        return large and row["times"]["opreg"] / row["baseline"]

    ranked("the best backend", 1.05, against(*catalog.BUILT_IN))
    ranked("the best peer", 1.02, against("eager", "liger", "flashinfer"))
    ranked("the ceiling, from 30 MB", 1.25, ceiling)
    for (op, name), count in Counter((row["op"], name) for row in rows for name in row["failures"]).items():
        print(f"{name} failed {count} times on {op}")


def interfaces(name):
    """For one op, ways to make the same call of 32 tokens. Each is warmed up."""
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    device, own = opreg.get_accelerator().device, contenders(name)
    sweep = record_of(name).sweep
    arguments = sweep.build(SweepCase(Make(device, torch.bfloat16), 32, sweep.widths[-2], 8, VIEWS["dense"]))
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.FileStore(tempfile.mkstemp()[1], 1), rank=0, world_size=1)
    mesh, first = init_device_mesh(device.type, (1,)), next(iter(arguments.values()))
    distributed = map_tensors(lambda x: DTensor.from_local(x, mesh, [Replicate()]), arguments)
    works = {
        "get_op": own["opreg"](**arguments),
        "ops": partial(getattr(opreg.ops, name), **arguments),
        "eager": own["eager"](**arguments),
        "compiled": under_compile(own["opreg"])(**arguments),
        "eager compiled": under_compile(own["eager"])(**arguments),
        "DTensor": own["opreg"](**distributed),
    }
    for prefix, given in (("", arguments), ("DTensor ", distributed)):
        leaf = next(filter(is_continuous, tensors_in(given))).detach().requires_grad_()
        if trained := differentiable(name, given):
            works[f"{prefix}recording"] = own["opreg"](**with_leaves(given, trained)[0])
        works[f"{prefix}mul"] = partial(torch.mul, leaf.detach(), leaf.detach())
        works[f"{prefix}mul recording"] = partial(torch.mul, leaf, leaf)
    modules = {
        "rms_norm": opreg.nn.RMSNorm,
        "layer_norm": opreg.nn.LayerNorm,
        "rotary_emb_qk": opreg.nn.RotaryEmbedding,
    }
    if name in modules:
        module = modules[name](first.shape[-1]).to(device, first.dtype).requires_grad_(False)
        works["nn"] = partial(module, *[arguments[key] for key in ("x", "q", "k") if key in arguments])
    try:
        works["eager compiled"]()
    except BackendCompilerFailed:  # as torch 2.11's Inductor does on the usual formula for `sample`
        del works["eager compiled"]
    for work in works.values():
        work()
    return {key: [work] for key, work in works.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    every = [name for name in opreg.ops.__all__ if record_of(name).sweep]
    parser.add_argument("ops", nargs="*", default=every, metavar="OP")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=16, help="cases for each op")
    parser.add_argument("--json", metavar="FILE", help="write every measurement there, one on each line")
    parser.add_argument("--interfaces", action="store_true")
    options = measurements.parse_args(parser)
    names = [catalog.find(name).name for name in options.ops]
    if missing := [name for name in names if not getattr(record_of(name), "sweep", None)]:
        parser.error(f"the record of {missing[0]} has no `sweep`")
    if options.interfaces:
        for name in names:
            for way, time in wall_times(interfaces(name), opreg.get_accelerator().device).items():
                measurements.record("interfaces", name, way, us=time)
        return
    if options.save and names != every:
        parser.error("the saved summary is of all ops: name none, or drop --save")
    cases, workers, rows = (names, options.seed, options.count), min(os.cpu_count(), 16), []
    if ON_GPU:
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            pool.starmap(warm, [(*cases, worker, workers) for worker in range(workers)])
    with open(options.json or os.devnull, "w", encoding="utf-8", buffering=1) as file:
        for pair in jobs(*cases):
            for job in pair:
                rows.append(job.run()._asdict())
                print(json.dumps(rows[-1]), file=file)
    summarise(rows, options.seed)


if __name__ == "__main__":
    main()
