"""Times whole calls of `generate`, on prompts of lengths that the process has not seen. The weights are random.

    python benchmarks/generate.py [llama-1b] [llama-8b] [qwen3-0.6b] [qwen3-4b] [gemma3-1b] [gemma2-2b] [qwen3-moe]
                                  [--compiled] [--brief] [--quantize FORMAT [--head]]

Times are in ms a token, and include the prompt and the capture. The limit is the time to read one token's weights once,
at the rate of this GPU's copies. A Llama is also timed in the engine of examples/serve.py, which keeps its graph.
qwen3-moe has eight layers of Qwen3-30B-A3B. With --quantize the limit counts the codes and their scales, and the
stock model is not timed.
"""

import argparse
import itertools
import runpy
import time
from functools import partial
from pathlib import Path
from statistics import median_low

import measurements
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import opreg

SIZES = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size",
)  # fmt: skip
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "llama-1b": ("llama", (16, 2048, 8192, 32, 8, 64, 128256), {}),
    "llama-8b": ("llama", (32, 4096, 14336, 32, 8, 128, 128256), {"tie_word_embeddings": False}),
    "qwen3-0.6b": ("qwen3", (28, 1024, 3072, 16, 8, 128, 151936), {}),
    "qwen3-4b": ("qwen3", (36, 2560, 9728, 32, 8, 128, 151936), {}),
    "gemma3-1b": ("gemma3_text", (26, 1152, 6912, 4, 1, 256, 262144), {"sliding_window": 512}),
    "gemma2-2b": ("gemma2", (26, 2304, 9216, 8, 4, 256, 256000), {"attn_implementation": "eager"}),
    "qwen3-moe": ("qwen3_moe", (8, 2048, 6144, 32, 4, 128, 151936), EXPERTS | {"tie_word_embeddings": False}),
}
SHARED = {"tie_word_embeddings": True, "eos_token_id": None, "pad_token_id": 0, "max_position_embeddings": 1 << 17}
PROMPT, LONG_PROMPTS, NEW_TOKENS, ROUNDS = 32, (2048, 8192, 32768), 256, 3
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}

_distances = itertools.count(1)


def build(name):
    family, sizes, options = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **dict(zip(SIZES, sizes)), **SHARED | options)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def bytes_per_ms():
    source, target = torch.zeros(2, 1 << 27, device="cuda")
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        torch.neg(source, out=target)
        event.record()
    torch.cuda.synchronize()
    return 2 * source.nbytes / min(a.elapsed_time(b) for a, b in itertools.pairwise(events))


def limit(model):
    """A step reads one row of an embedding, unless the head shares it, and only the experts that it chooses."""
    config = model.config
    unread = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    if experts := sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name):
        unread += experts * (1 - config.num_experts_per_tok / config.num_experts)
    return (sum(weight.nbytes for weight in model.parameters()) - unread) / bytes_per_ms()


def call_ms(model, batch, length, tokens, **options):
    prompt = torch.randint(1, model.config.vocab_size, (batch, length), device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(prompt, **{"max_new_tokens": tokens, "do_sample": False} | options)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def token_ms(model, rounds, batch=1, length=PROMPT, tokens=NEW_TOKENS, unseen=True, **options):
    lengths = [length + next(_distances) * unseen for _ in range(rounds)]
    return median_low(call_ms(model, batch, length, tokens, **options) for length in lengths) / tokens


class Clock:
    """A streamer that notes when it gets the prompt, and then each token."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        self.put(None)


def after_prompt_ms(model, rounds, length, **options):
    """From the first token to the end, which includes the capture. A long prompt would hide the tokens' time."""
    clocks = [Clock() for _ in range(rounds)]
    for clock in clocks:
        token_ms(model, 1, length=length, streamer=clock, **options)
    return median_low(1e3 * (clock.times[-1] - clock.times[1]) / (len(clock.times) - 3) for clock in clocks)


def engine_ms(model, rounds):
    serve = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "serve.py"))
    engine, seconds = serve["Engine"](model), []
    for _ in range(1 + rounds):
        request = serve["Request"]([1] * (PROMPT + next(_distances)), NEW_TOKENS)
        start = time.perf_counter()
        engine.run([request])
        seconds.append(time.perf_counter() - start)
    return 1e3 * median_low(seconds[1:]) / NEW_TOKENS


# SDPA spends 55 ms on each new number of keys, and the compiler far more, so the stock model repeats its lengths.
STOCK = {"stock": partial(token_ms, tokens=32, unseen=False)}
COMPILED = {"stock compiled": partial(token_ms, unseen=False, cache_implementation="static")}
PATCHED = {
    "greedy": token_ms,
    "sampled": partial(token_ms, **SAMPLED),
    "batch 16": partial(token_ms, batch=16),
    **{f"after {length}": partial(after_prompt_ms, length=length) for length in LONG_PROMPTS},
}
BRIEF = {label: PATCHED[label] for label in ("greedy", "batch 16")}


def report(name, compiled, brief, format, head):
    model = build(name)
    if format:
        opreg.nn.quantize(model, format, head=head)
    times = {"limit": limit(model)}
    if not format:
        times |= {label: measure(model, ROUNDS) for label, measure in (STOCK | COMPILED if compiled else STOCK).items()}
    opreg.patch(model)
    times |= {label: measure(model, ROUNDS) for label, measure in (BRIEF if brief else PATCHED).items()}
    if model.config.model_type == "llama" and not brief:
        times["example engine"] = engine_ms(model, ROUNDS)
    weights = format + " with the head" * head if format else "bfloat16"
    for label, ms in times.items():
        measurements.record("generate", name, weights, label, ms=ms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--compiled", action="store_true", help="also time the stock model with a static cache")
    parser.add_argument("--brief", action="store_true", help="time the patched model only greedily, on short prompts")
    parser.add_argument("--quantize", choices=["fp8", "int8", "int4"], help="of the linear layers' weights")
    parser.add_argument("--head", action="store_true", help="quantize the head too")
    arguments = measurements.parse_args(parser)
    for name in arguments.models:
        report(name, arguments.compiled, arguments.brief, arguments.quantize, arguments.head)
