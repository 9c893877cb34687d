"""Times `token_logprobs` beside its four bare GEMMs, and beside TRL's and verl's kernels if those are installed.

    python benchmarks/logprobs.py [TOKENSxHIDDENxCLASSES ...]

The backward has incoming gradients for the log-probabilities and the entropies. Memory is the peak beyond the inputs.
"""

import argparse
from functools import partial
from importlib.util import find_spec

import measurements
import torch

import opreg
from opreg.bench.timing import wall_times
from opreg.testing.memory import peak_bytes

SHAPES = (
    (8192, 2048, 128_256),
    (8192, 4096, 128_256),
    (2048, 3584, 152_064),
    (16_384, 896, 151_936),
    (512, 2048, 128_256),
)
DEVICE = torch.device("cuda")


def with_trl(x, weight, labels):
    from trl.kernels import ChunkedLogProbFunction

    chunk = 32_768  # classes, as in its trainers
    return ChunkedLogProbFunction.apply(x, weight, None, labels, 1.0, chunk, None, 1.0, ("entropy", "is_top1"))


def with_verl(x, weight, labels):
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x, weight, labels)


CONTENDERS = {"opreg": opreg.ops.token_logprobs, "trl": with_trl, "verl": with_verl}


def inputs(tokens, hidden, classes):
    x, weight = (torch.randn(rows, hidden, device=DEVICE, dtype=torch.bfloat16) for rows in (tokens, classes))
    labels = torch.randint(classes, (tokens,), device=DEVICE)
    return x.requires_grad_(), (weight * 3 / hidden**0.5).requires_grad_(), labels


def step(function, x, weight, labels):
    logprob, entropy = function(x, weight, labels)[:2]
    return logprob, *torch.autograd.grad((logprob + 0.1 * entropy).sum(), (x, weight))


@torch.no_grad()
def gemms(x, weight, labels):
    x @ weight.T
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def report(shape, contenders):
    arguments, steps = inputs(*shape), {}
    for name, function in contenders.items():
        with measurements.attempt(name):
            work = partial(step, function, *arguments)
            pairs = zip(work(), step(CONTENDERS["opreg"], *arguments))
            assert all((a - b).float().norm() < 0.05 * b.float().norm() for a, b in pairs), "it differs from opreg"
            steps[name] = work
    for name, work in {"GEMMs": partial(gemms, *arguments), **steps}.items():
        # Each runs alone, at the clock that its own power draw allows. In turns, each would get the last one's.
        us = wall_times({name: [work]}, DEVICE)[name]
        memory = {"MiB": peak_bytes(work, DEVICE) >> 20} if name in steps else {}
        measurements.record("logprobs", "{} x {} x {}".format(*shape), name, ms=us / 1e3, **memory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=SHAPES, type=lambda text: tuple(map(int, text.split("x"))))
    options = measurements.parse_args(parser)
    torch.manual_seed(0)
    for shape in options.shapes:
        report(shape, {name: function for name, function in CONTENDERS.items() if find_spec(name)})
