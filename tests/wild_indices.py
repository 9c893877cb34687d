"""Calls the attention kernels with boundaries, lengths, pages and slots that are far out of range.

    python tests/wild_indices.py cuda|triton

tests/sanitize.sh runs this under compute-sanitizer. The kernels are built without their asserts here: one would end a
kernel early, and so hide the stray accesses that its other threads were about to make.
"""

import sys
from random import Random

import torch

import opreg
from opreg.kernels import nvrtc, triton
from opreg.testing.samples import Make, differentiable, packed, paged, record_of
from opreg.testing.step import backward, returned, with_leaves

WILD = (-(2**63), -(2**31), -900, -1, 0, 1, 77, 900, 2**20, 2**30, 2**31 - 1, 2**32 + 1, 2**63 - 1)
ROUNDS = 12
# Samples for the kernels and regimes that the quick ones do not reach.
MORE = {
    "packed_attention": [packed._call([300, 1, 140], 8, 2, 128, keys=[400, 9, 140])],
    "paged_attention": [paged._call([9000, 70], 4, 1, 64), paged._call([400, 70], 8, 2, 128, 16, [300, 70])],
    "write_kv_cache": [],
}


def spoiled(x, rng):
    """`x` with one of its values changed, or with about half of them."""
    x, limits = x.to("cpu", copy=True), torch.iinfo(x.dtype)
    values = [value for value in WILD if limits.min <= value <= limits.max]
    for _ in range(rng.choice((1, x.numel()))):
        x.view(-1)[rng.randrange(x.numel())] = rng.choice(values)
    return x.cuda()


def main(backend):
    nvrtc.OPTIONS += ("-DNDEBUG",)
    emit = triton.Launch.emit
    triton.Launch.emit = lambda launch, *args: emit(launch._replace(asserts=False), *args)
    rng, calls = Random(0), 0
    for name, more in MORE.items():
        op = opreg.get_op(name, backend)
        for i, sample in enumerate([*record_of(name).quick.values(), *more]):
            good, index_dtype = sample(Make(torch.device("cuda"), torch.bfloat16)), (torch.int32, torch.int64)[i % 2]
            keys = [key for key, x in good.items() if torch.is_tensor(x) and not x.is_floating_point()]
            good |= {key: good[key].to(index_dtype) for key in keys}
            for key in keys * ROUNDS if op.explain(**good).backend else ():
                arguments, leaves = with_leaves(good | {key: spoiled(good[key], rng)}, differentiable(name, good))
                results = returned(op, arguments)
                backward(results, leaves, [torch.ones_like(result) for result in results])
                torch.cuda.synchronize()
                calls += 1
    print(f"{backend}: {calls} calls")


if __name__ == "__main__":
    main(sys.argv[1])
