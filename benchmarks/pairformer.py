"""Times the triangle update and the block of examples/pairformer.py, beside torch.compile and cuEquivariance.

    python benchmarks/pairformer.py [update] [block] [--tokens N ...] [--only CONTENDER ...]

All run in bfloat16 on the same parameters. "compile" is the plain formula, with SDPA for attention. "cuequivariance",
if it is installed, has that library's triangle update and triangle attention in the plain formula, and "cueq+compile"
compiles that. Times are of eager calls, so at a small N they include the host's.
"""

import argparse
import runpy
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import measurements
import torch
import torch.nn.functional as F

from opreg.bench.timing import eager_time
from opreg.testing.samples.triangle import reference

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "pairformer.py"))
CONTENDERS = ("opreg", "compile", "cuequivariance", "cueq+compile")


def sdpa(q, k, v, bias, key_mask):
    """SDPA's kernels take four dimensions, and one tensor for the bias and the mask."""
    q4, k4, v4, added = (x.flatten(0, -4) for x in (q, k, v, torch.where(key_mask, bias, -1e9)))
    return F.scaled_dot_product_attention(q4, k4, v4, added).unflatten(0, q.shape[:-3])


def plain_update(layer, z, pair_mask, update=reference):
    return update(z, layer.direction, pair_mask, **layer.arguments())


def plain_block(block, s, z, mask, update=reference, triangle_attention=sdpa):
    """The Pairformer's algorithm, line by line. It differs from the example only in the rows of padding tokens."""

    def norm(layer, x):
        return F.layer_norm(x, x.shape[-1:], layer.weight, layer.bias, layer.eps)

    def attend(layer, x, pairs, key_mask, attention):
        (*qkv, gate), bias = layer.project(x), layer.bias(pairs).movedim(-1, 1)
        bias = bias[:, None] if x.ndim == 4 else bias
        values = attention(*map(layer.split_heads, qkv), bias, key_mask[..., None, None, :])
        return layer.out(gate.sigmoid() * values.transpose(-2, -3).flatten(-2))

    def transition(layer, x):
        gate, up = layer.up(x).chunk(2, -1)
        return layer.down(F.silu(gate) * up)

    pair_mask = mask[:, :, None] & mask[:, None, :]
    z = z + plain_update(block.outgoing, z, pair_mask, update)
    z = z + plain_update(block.incoming, z, pair_mask, update)
    n = norm(block.starting_norm, z)
    z = z + attend(block.starting, n, n, pair_mask, triangle_attention)
    n = norm(block.ending_norm, z.transpose(1, 2))
    z = z + attend(block.ending, n, n, pair_mask, triangle_attention).transpose(1, 2)
    z = z + transition(block.pair_transition, norm(block.pair_norm, z))
    s = s + attend(block.attention, norm(block.attention_norm, s), norm(block.bias_norm, z), mask, sdpa)
    return s + transition(block.single_transition, norm(block.single_norm, s)), z


def contenders(subject):
    """Each takes the module and then its inputs."""
    plain = plain_update if subject == "update" else plain_block
    found = {"opreg": lambda module, *inputs: module(*inputs), "compile": torch.compile(plain, dynamic=False)}
    if find_spec("cuequivariance_torch"):
        import cuequivariance_torch as cue

        kernels = {"update": cue.triangle_multiplicative_update}
        if subject == "block":

            def attention(q, k, v, bias, mask):  # under torch.compile it needs contiguous heads and a float32 bias
                return cue.triangle_attention(*[x.contiguous() for x in (q, k, v, bias.float(), mask)])

            kernels["triangle_attention"] = attention
            found["cueq+compile"] = torch.compile(partial(plain, **kernels), dynamic=False)
        found["cuequivariance"] = partial(plain, **kernels)
    return found


def case(subject, tokens, device="cuda"):
    """A module and its inputs. No token is padding, so that every contender gives the same values."""
    s, z = (torch.randn(1, *shape, device=device).bfloat16() for shape in ((tokens, 384), (tokens, tokens, 128)))
    mask = torch.ones(1, tokens, dtype=torch.bool, device=device)
    if subject == "update":
        module, inputs = EXAMPLE["TriangleUpdate"](128, "outgoing"), (z.requires_grad_(), mask[:, None] & mask.T)
    else:
        module, inputs = EXAMPLE["Block"](), (s.requires_grad_(), z.requires_grad_(), mask)
    return module.to(device, torch.bfloat16), *inputs


def results(run, *arguments):
    found = run(*arguments)
    return found if isinstance(found, tuple) else (found,)


def step(run, module, *inputs):
    torch.autograd.grad(results(run, module, *inputs), (*inputs[:-1], *module.parameters()), inputs[:-1])


def measure(work):
    try:
        return dict(zip(("us", "MiB"), eager_time(work)))
    except torch.OutOfMemoryError:
        return {"us": "OOM", "MiB": "OOM"}


def report(subject, tokens, names):
    torch.compiler.reset()
    arguments, runs = case(subject, tokens), contenders(subject)
    record = partial(measurements.record, "pairformer", subject, tokens)
    for name in filter(runs.__contains__, names):
        with measurements.attempt(name):
            with torch.no_grad():
                for ours, theirs in zip(results(runs["opreg"], *arguments), results(runs[name], *arguments)):
                    assert (ours - theirs).norm() < 0.03 * theirs.norm(), "it differs from opreg"
                record("forward", name, **measure(partial(runs[name], *arguments)))
            record("training", name, **measure(partial(step, runs[name], *arguments)))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subjects", nargs="*", default=["update", "block"], metavar="update|block")
    parser.add_argument("--tokens", nargs="+", type=int, default=[256, 384, 512, 768, 777, 1024])
    parser.add_argument("--only", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    options = measurements.parse_args(parser)
    if not set(options.subjects) <= {"update", "block"}:
        parser.error("the subjects are update and block")
    torch.manual_seed(0)
    for subject in options.subjects:
        for tokens in options.tokens:
            report(subject, tokens, options.only)
