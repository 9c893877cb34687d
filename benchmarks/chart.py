"""Draws the README's chart: how many times as fast as the best peer. It needs matplotlib.

python benchmarks/peers.py --case all --json > results.json
python benchmarks/chart.py results.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# Each bar's label, and its op, the start of its case, its measure and its tokens.
BARS = {
    "Rotary of q and k, one eager call": ("rotary_emb_qk", "", "call", 1),
    "SwiGLU, one eager call": ("silu_and_mul", "", "call", 1),
    "RMS norm, one eager call": ("rms_norm", "width 4096", "call", 1),
    "Rotary of q and k, training": ("rotary_emb_qk", "", "training", 2048),
    "SwiGLU, training": ("silu_and_mul", "", "training", 2048),
    "RMS norm, training": ("rms_norm", "width 4096", "training", 2048),
    "Layer norm, training": ("layer_norm", "width 4096", "training", 2048),
    "Softmax with mask and bias, training": ("softmax", "mask and pair bias, width 256", "training", 2048),
    "Attention with pair bias, training": ("attention", "4 heads of 32", "training", 512),
}
OWN = ("opreg", "opreg+compile", "cuda", "triton", "torch")


def main(source, target):
    found = json.loads(Path(source).read_text(encoding="utf-8"))
    ratios, notes = [], []
    for op, case, measure, tokens in BARS.values():
        rows = [row for row in found["results"] if (row["op"], row["measure"], row["tokens"]) == (op, measure, tokens)]
        times = next(row["times"] for row in rows if row["case"].startswith(case))
        time, peer = min((time, name) for name, time in times.items() if name not in OWN)
        ratios.append(time / times["opreg"])
        notes.append(f"{ratios[-1]:.2f}x {peer}")

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "opreg"}
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    axes.bar_label(axes.barh(list(BARS), ratios, color="#3b6ea8"), notes, padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlim=(0, 1.25 * max(ratios)), title=f"Speed over the best peer: {found['machine']['name']}, {found['dtype']}"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
