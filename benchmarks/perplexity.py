"""Measures what each quantised format costs in perplexity, on any device.

    python benchmarks/perplexity.py TEXT_FILE [--model NAME] [--windows N]

The text is cut into windows of 512 tokens that do not overlap. Activations are float32, so the differences come from
the weights alone. KL is the mean divergence of a token's distribution from the dense model's, in nats.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import measurements
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import opreg

WINDOW = 512
CHOICES = [
    ("int8", (1, None)), ("fp8", (1, None)), ("fp8", (128, 128)), ("int4", (1, 32)), ("int4", (1, 64)),
    ("int4", (1, 128)),
]  # fmt: skip


def bits_per_weight(model):
    layers = [layer for layer in model.modules() if isinstance(layer, opreg.nn.QuantizedLinear)]
    return 8 * sum(x.qweight.nbytes + x.scale.nbytes for x in layers) / sum(x.weight.numel() for x in layers)


@torch.no_grad()
def measure(models, windows):
    """Each model's mean loss, and its mean divergence from the first one."""
    sums = torch.zeros(len(models), 2, dtype=torch.float64)
    for ids in windows:
        for i, model in enumerate(models):
            predicted = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            if i == 0:
                dense = predicted
            divergence = F.kl_div(predicted, dense, reduction="batchmean", log_target=True)
            sums[i] += torch.stack([F.nll_loss(predicted, ids[1:]), divergence]).cpu()
    return sums / len(windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub's name, or a folder")
    parser.add_argument("--windows", type=int, default=16, help="how many to take from the start of the text")
    options, device = measurements.parse_args(parser), opreg.get_accelerator().device
    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8"), verbose=False).input_ids
    if not 0 < options.windows <= len(ids) // WINDOW:
        parser.error(f"the text has {len(ids) // WINDOW} windows")
    windows = torch.tensor(ids[: options.windows * WINDOW], device=device).view(-1, WINDOW)
    models = [AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)]
    for format, block in CHOICES:
        models.append(copy.deepcopy(models[0]))
        opreg.nn.quantize(models[-1], format, block=block)
    (dense, _), *results = measure(models, windows)
    text = f"{options.windows} windows of {options.text.name}"
    record = partial(measurements.record, "perplexity", options.model, text)
    record("dense", "none", perplexity=f"{dense.exp():.2f}")
    for (format, block), model, (loss, divergence) in zip(CHOICES, models[1:], results):
        loss_figures = {"perplexity": f"{loss.exp():.2f}", "change": f"{(loss - dense).expm1():+.1%}"}
        record(format, block, bits=bits_per_weight(model), **loss_figures, KL=f"{divergence:.4f}")


if __name__ == "__main__":
    main()
