"""Times `moe_experts` on the shapes of five families, beside transformers' `grouped_mm`, and Liger if it is installed.

    python benchmarks/experts.py [FAMILY ...] [--only CONTENDER ...]

Each case runs with even routing, and with routing whose logits have a random normal offset for each expert. Liger tunes
itself for minutes at first, and waits for the GPU in every call, so it is timed only on the largest size.
The limit is the time to read the chosen experts' matrices once, at the rate of this GPU's copies.
"""

import argparse
from functools import partial
from importlib.util import find_spec

import measurements
import torch
from generate import bytes_per_ms
from transformers import AutoConfig, AutoModel

import opreg
from opreg.bench.timing import device_time, eager_time

# The experts, H, I, and the experts for each token.
FAMILIES = {
    "qwen3_moe": (128, 2048, 768, 8),
    "olmoe": (64, 2048, 1024, 8),
    "mixtral": (8, 4096, 14_336, 2),
    "gpt_oss": (32, 2880, 2880, 4),
    "deepseek_v3": (256, 7168, 2048, 8),
}
DECODE_TOKENS, MANY_TOKENS = (1, 16, 256), 8192
ROUTINGS = 8  # in one graph, so that a few tokens do not find their experts in the L2


def stock_experts(family):
    """transformers' module of experts, with random weights."""
    count, hidden, inner, _ = FAMILIES[family]
    config = AutoConfig.for_model(family, hidden_size=hidden, intermediate_size=inner, num_hidden_layers=1)
    config.update(dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), count))
    config.update({"moe_intermediate_size": inner, "first_k_dense_replace": 0})
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    module = model.layers[0].mlp.experts.to_empty(device="cuda")
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return module


def with_opreg(module, x, experts, weights):
    if not module.is_transposed:
        return opreg.ops.moe_experts(x, experts, weights, module.gate_up_proj, module.down_proj)
    return opreg.ops.moe_experts(
        x, experts, weights, module.gate_up_proj.mT, module.down_proj.mT, act="clamped_swiglu", interleaved=True,
        gate_up_bias=module.gate_up_proj_bias, down_bias=module.down_proj_bias,
    )  # fmt: skip


def with_liger(module, x, experts, weights):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, module.gate_up_proj, module.down_proj, experts.int(), weights)


CONTENDERS = {"opreg": with_opreg, "transformers": lambda module, *args: module(*args), "liger": with_liger}


def inputs(family, tokens, skew):
    count, hidden, _, top_k = FAMILIES[family]
    logits = torch.randn(tokens, count, device="cuda") + skew * torch.randn(count, device="cuda")
    weights, experts = opreg.ops.moe_route(logits, top_k)
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    return x.requires_grad_(), experts, weights.bfloat16().requires_grad_()


def step(contender, module, x, experts, weights):
    y = contender(module, x, experts, weights)
    torch.autograd.grad(y, (x, weights, *module.parameters()), x)


def report(family, module, names):
    _, hidden, inner, _ = FAMILIES[family]
    expert_us = 1e3 * 3 * hidden * inner * torch.bfloat16.itemsize / bytes_per_ms()  # to read its three matrices
    for skew, routing in enumerate(("even", "skewed")):
        record = partial(measurements.record, "experts", family, routing)
        few = {tokens: [inputs(family, tokens, skew) for _ in range(ROUTINGS)] for tokens in DECODE_TOKENS}
        many = inputs(family, MANY_TOKENS, skew)
        for tokens, calls in few.items():
            used = sum(len(experts.unique()) for _, experts, _ in calls) / ROUTINGS
            record("limit", "forward", tokens, us=used * expert_us)
        for name in names:
            run = partial(CONTENDERS[name], module)
            with torch.no_grad():
                ours, theirs = with_opreg(module, *many), run(*many)
                assert (ours - theirs).norm() < 0.02 * theirs.norm()
                for tokens, calls in few.items() if name != "liger" else ():
                    record(name, "forward", tokens, us=device_time([partial(run, *args) for args in calls]))
                record(name, "forward", MANY_TOKENS, us=eager_time(partial(run, *many))[0])
            us, peak = eager_time(partial(step, CONTENDERS[name], module, *many))
            record(name, "training", MANY_TOKENS, us=us, MiB=peak)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY")
    parser.add_argument("--only", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    options = measurements.parse_args(parser)
    torch.manual_seed(0)
    for family in options.families:
        has_liger = find_spec("liger_kernel") and family != "gpt_oss"  # whose gate Liger lacks
        report(family, stock_experts(family), [name for name in options.only if name != "liger" or has_liger])
