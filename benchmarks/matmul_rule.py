"""Checks matmul's choice of backend against cuBLAS, in device time, on random shapes and layouts.

python benchmarks/matmul_rule.py [--seed N] [--count N]
"""

import argparse
import math
import random
from functools import partial
from statistics import geometric_mean

import measurements
import torch

import opreg
from opreg.bench.timing import device_time

# The share of shapes, and the range of log2 of their sides and of their batch.
KINDS = {"tiny": (0.25, (1, 5.5), 11), "medium": (0.6, (2.5, 9.2), 8.5), "large": (0.15, (6, 11.6), 3)}
MOST_ELEMENTS = 6e7


def shapes(seed, count):
    """Yields kind, dtype, (batch, M, K, N), and whether each operand is transposed."""
    rng = random.Random(seed)
    while count:
        (kind,) = rng.choices(list(KINDS), [share for share, *_ in KINDS.values()])
        _, sides, batches = KINDS[kind]
        rounded = 1 if rng.random() < 0.2 else 0.4  # the chance that a side is a multiple of 8
        sizes = [int(2 ** rng.uniform(*sides)) for _ in range(3)]
        m, k, n = (math.ceil(size / 8) * 8 if rng.random() < rounded else size for size in sizes)
        batch = int(2 ** rng.uniform(0, batches))
        (dtype,) = rng.choices([torch.float16, torch.bfloat16, torch.float32], [4, 4, 1])
        if batch * (m * k + k * n + m * n) < MOST_ELEMENTS:
            count -= 1
            yield kind, dtype, (batch, m, k, n), (rng.random() < 0.2, rng.random() < 0.4)


def operands(dtype, shape, transposed, device="cuda"):
    batch, m, k, n = shape
    new = partial(torch.randn, batch, dtype=dtype, device=device)
    return [new(*sides[::-1]).mT if flip else new(*sides) for sides, flip in zip(((m, k), (k, n)), transposed)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=300)
    options = measurements.parse_args(parser)
    speedups, groups = [], {}
    device_time(
        [partial(torch.matmul, *operands(torch.float16, (1, 4096, 4096, 4096), (False, False)))] * 50
    )  # wakes the GPU
    for kind, dtype, shape, transposed in shapes(options.seed, options.count):
        first = operands(dtype, shape, transposed)
        exact = first[0].double() @ first[1].double()
        assert (opreg.ops.matmul(*first) - exact).abs().max() <= 2**-7 * exact.abs().max(), shape
        copies = max(2, min(30, int(1e8 / (sum(x.numel() for x in first) + exact.numel()))))
        sets = [operands(dtype, shape, transposed) for _ in range(copies)]
        cublas, ours = (device_time([partial(f, *pair) for pair in sets]) for f in (torch.matmul, opreg.ops.matmul))
        backend = opreg.ops.matmul.explain(*first).backend
        speedups.append((cublas / ours, backend, dtype, shape, transposed))
        if dtype != torch.float32 and any(side % 8 for side in shape[1:]):
            for group in (kind, "all"):
                groups.setdefault(group, []).append(cublas / ours)

    record = partial(measurements.record, "matmul rule", f"seed {options.seed}")
    for group, ratios in sorted(groups.items()):
        record(group, x_opreg=geometric_mean(ratios), shapes=len(ratios))
    taken = sorted((row for row in speedups if row[1] != "torch"), key=lambda row: row[0])
    if taken:
        record("worst", x_opreg=taken[0][0], shapes=len(taken))
    print(f"a kernel took {len(taken)} of {len(speedups)} shapes. Its worst:")
    for ratio, _, *case in taken[:5]:
        print(f"  {ratio:.2f}x", *case)


if __name__ == "__main__":
    main()
