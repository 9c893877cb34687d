"""Times prompts and training steps of a patched transformers model with random weights, beside stock and Liger.

    python benchmarks/models.py [llama] [qwen3] [qwen3-moe] [qwen3-vl] [modernbert] [bert] [--without liger]
    python benchmarks/models.py --two-layers [FAMILY ...]

Liger changes every model of a family, and SDPA remembers lengths, so each contender has a process of its own. The
mixture of experts has four layers of Qwen3-30B-A3B, and takes only the large step: in one process, with Liger last.
Qwen3-VL has the sizes of its 2B model, and the encoders of their base ones. They too take one step, and Liger has
nothing for the encoders. `--two-layers` times a step of each family in architectures.py, all at the same widths.
"""

import argparse
import copy
import gc
import itertools
import multiprocessing
import time
from functools import partial
from importlib.util import find_spec
from statistics import median

import architectures
import measurements
import torch
from transformers import AutoConfig

import opreg

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "vocab_size")
FAMILIES = {
    "llama": (16, 2048, 8192, 32, 64, 128256),
    "qwen3": (28, 1024, 3072, 16, 128, 151936),
    "qwen3-moe": (4, 2048, 6144, 32, 128, 151936),
}
MIXTURES = {
    "qwen3-moe": {
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
        "num_key_value_heads": 4, "tie_word_embeddings": False, "experts_implementation": "grouped_mm",
    },
}  # fmt: skip
OTHERS = {
    "qwen3-vl": {
        "text_config": dict(zip(SIZES, (28, 2048, 6144, 16, 128, 151936)), num_key_value_heads=8, use_cache=False),
        "vision_config": {
            "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        "image_token_id": architectures.IMAGE_TOKEN, "tie_word_embeddings": True,
    },
    "modernbert": {},
    "bert": {},
}  # fmt: skip
# Rows, tokens in each, and patches along a side of each row's image.
SHAPES = {"qwen3-vl": (2, 2048, 64), "modernbert": (32, 512, 0), "bert": (32, 512, 0)}
USUAL_SHAPE = (4, 2048, architectures.REALISTIC.side)
BATCHES = ((1, 512), (4, 2048))
LONG_PROMPT = 500
DOCUMENTS = 16  # in the packed batch, whose rows may cut one in two
ROUNDS, PROMPT_ROUNDS = 7, 31


def liger(model):
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model)


def patched(model):
    opreg.patch(model, fused_loss=model.can_generate())


CONTENDERS = {"stock": lambda model: None, "opreg": patched, "liger": liger}


def whole_model(family):
    """A model of a real checkpoint's sizes, on the default device."""
    if family in OTHERS:
        settings = OTHERS[family]
    else:
        shared = {"num_key_value_heads": 8, "tie_word_embeddings": True, "eos_token_id": None, "pad_token_id": 0}
        settings = dict(zip(SIZES, FAMILIES[family])) | shared | MIXTURES.get(family, {})
    config = AutoConfig.for_model(family.replace("-", "_"), **copy.deepcopy(settings))
    return architectures.from_config(config, dtype=torch.bfloat16).train()


def two_layers(family):
    return architectures.build(family, architectures.REALISTIC, dtype=torch.bfloat16)


def train(model, inputs):
    loss = architectures.loss_of(model, inputs)
    loss.backward()
    model.zero_grad()
    return loss.detach()


def prepare_step(build, family, contender):
    """A training step, warmed up, as the only measure."""
    torch.manual_seed(0)
    shape = SHAPES.get(family, USUAL_SHAPE)
    with torch.device("cuda"):
        model = build(family)
        work = partial(train, model, architectures.batch(model, *shape))
    CONTENDERS[contender](model)
    work()
    return {"step {} x {}".format(*shape): work}


def packed(ids):
    """A step's arguments for documents of random lengths, whose positions restart."""
    begins = (torch.randperm(ids.numel()) < DOCUMENTS).view(ids.shape)
    place = torch.arange(ids.shape[1])
    return {"position_ids": (place - (place * begins).cummax(1).values).to(ids.device)}


def padded(ids):
    """A step's arguments for rows that are padded on the right, from half full to full."""
    batch, length = ids.shape
    mask = (torch.arange(length) < torch.linspace(length // 2, length, batch)[:, None]).to(ids.device)
    return {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def prepare(family, contender):
    """For each measure, work that is warmed up."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = whole_model(family)
        batches = [torch.randint(1, model.config.vocab_size, shape) for shape in BATCHES]
    CONTENDERS[contender](model)

    @torch.no_grad()
    def read_prompt(lengths):
        if model.training:
            model.eval()
        model(input_ids=batches[-1][:1, : next(lengths)], logits_to_keep=1)

    def step(ids, options):
        if not model.training:
            model.train()
        train(model, {"input_ids": ids, "labels": ids, "use_cache": False} | options)

    # The unseen lengths lie on both sides of the repeated one.
    unseen = (LONG_PROMPT + distance * (-1) ** distance for distance in itertools.count(1))
    works = {
        "repeated prompt": partial(read_prompt, itertools.repeat(LONG_PROMPT)),
        "unseen prompt": partial(read_prompt, unseen),
    }
    works |= {"step {} x {}".format(*ids.shape): partial(step, ids, {}) for ids in batches}
    works |= {f"{kind.__name__} step": partial(step, batches[-1], kind(batches[-1])) for kind in (packed, padded)}
    for work in works.values():
        work()
        torch.cuda.empty_cache()
    return works


def measure(works):
    """For each measure: the median of the milliseconds, and the peak of the GiB allocated."""
    seconds, peaks = {name: [] for name in works}, {}
    # The host's speed drifts, so the two prompts take turns, and many of them.
    prompts = [name for name in works if "prompt" in name]
    for name in prompts * PROMPT_ROUNDS + [name for name in works if name not in prompts for _ in range(ROUNDS)]:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        works[name]()
        torch.cuda.synchronize()
        seconds[name].append(time.perf_counter() - start)
        peaks[name] = torch.cuda.max_memory_allocated() / 2**30
    return {name: (1e3 * median(seconds[name]), peaks[name]) for name in works}


def run(family, contender, is_shallow):
    gc.collect()  # an earlier contender's model would count towards the peak
    if is_shallow or family in MIXTURES | OTHERS:
        return measure(prepare_step(two_layers if is_shallow else whole_model, family, contender))
    return measure(prepare(family, contender))


def run_apart(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, arguments)


def report(family, contenders, is_shallow):
    """Records each contender's figures. Returns Liger's time for the last measure as a multiple of opreg's, or None."""
    results, ratio = {}, None
    for contender in [name for name in contenders if name != "liger" or family not in architectures.ENCODERS]:
        with measurements.attempt(contender):
            results[contender] = (run if family in MIXTURES else run_apart)(family, contender, is_shallow)
        for name, (ms, gib) in results.get(contender, {}).items():
            figures = {"ms": ms, "GiB": gib}
            if contender == "liger" and "opreg" in results:
                figures["x_opreg"] = ratio = ms / results["opreg"][name][0]
            measurements.record("two layers" if is_shallow else "models", family, name, contender, **figures)
    return ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--two-layers", action="store_true", help="time any family that Liger supports too")
    parser.add_argument("--without", nargs="+", default=[], choices=CONTENDERS, help="contenders to leave out")
    options = measurements.parse_args(parser)
    absent = options.without + ([] if find_spec("liger_kernel") else ["liger"])
    every = architectures.TEXT + architectures.VISION if options.two_layers else FAMILIES | OTHERS
    contenders = [name for name in CONTENDERS if name not in absent]
    ratios = [report(family, contenders, options.two_layers) for family in options.families or every]
    if options.two_layers and not options.families and (ratios := list(filter(None, ratios))):
        ahead = sum(ratio > 1 for ratio in ratios)
        measurements.record("two layers", "all", families=len(ratios), ahead=ahead, median=median(ratios))
