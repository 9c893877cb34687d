"""Samples for routing tokens to experts."""

import math
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from opreg import ops
from opreg.testing.samples import (
    Arguments,
    Make,
    Record,
    Sweep,
    SweepCase,
    add_claim,
    add_record,
    draw_size,
    given,
    times,
)

LARGEST = torch.finfo(torch.float32).max
DEEPSEEK: dict[str, Any] = {"score": "sigmoid", "biased": True, "scale": 2.5}


def _bounded(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), LARGEST, x.clamp(-LARGEST, LARGEST))


def _places(keys: Tensor) -> Tensor:
    """For each key, how many of its row come before it: the larger ones, and equal ones of a lower index."""
    mine, other, index = keys[..., :, None], keys[..., None, :], torch.arange(keys.shape[-1], device=keys.device)
    return ((other > mine) | ((other == mine) & (index < index[:, None]))).sum(-1)


def _choose(x: Tensor, top_k: int, score: str, bias: Tensor | None, groups: int, top_groups: int) -> Tensor:
    keys, size = _bounded(x), x.shape[1] // groups
    if bias is not None:
        scores = keys.softmax(1) if score == "softmax" else 1 / (1 + (-keys).exp())
        keys = _bounded(torch.where(x.isnan(), x, scores + bias)).float()
    best = keys.reshape(len(x), groups, size).sort(descending=True).values[..., : 1 if bias is None else 2]
    is_eligible = (_places(_bounded(best.sum(2))) < top_groups).repeat_interleave(size, 1)
    return _places(torch.where(is_eligible, keys, -math.inf)).argsort(1)[:, :top_k]


def reference(
    logits: Tensor, top_k: int, score: str = "softmax", normalize: bool = True, bias: Tensor | None = None,
    groups: int | None = None, top_groups: int | None = None, scale: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    experts = _choose(logits.detach().double(), top_k, score, bias, groups or 1, top_groups or 1)
    counted = logits.gather(1, experts) if normalize else logits
    if score == "sigmoid" and not normalize:
        return scale * logits.gather(1, experts).sigmoid(), experts
    log_scores = counted if score == "softmax" else -torch.nn.functional.softplus(-counted, threshold=40)
    is_empty = (log_scores == -math.inf).all(1, keepdim=True)
    shares = log_scores.masked_fill(is_empty, 0).softmax(1) * ~is_empty
    return scale * (shares if normalize else shares.gather(1, experts)), experts


def usual(
    logits: Tensor, top_k: int, score: str = "softmax", bias: Tensor | None = None, groups: int | None = None,
    top_groups: int = 1, scale: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The steps of transformers' routers, which leave ties to `topk`."""
    scores = logits.softmax(1, torch.float32) if score == "softmax" else logits.float().sigmoid()
    keys = scores if bias is None else scores + bias
    if groups:
        grouped = keys.unflatten(1, (groups, -1))
        worth = grouped.topk(2).values.sum(2)
        dropped = torch.ones_like(worth, dtype=torch.bool).scatter_(1, worth.topk(top_groups).indices, False)
        keys = grouped.masked_fill(dropped[:, :, None], -math.inf).flatten(1)
    weights, experts = keys.topk(top_k)
    weights = weights if keys is scores else scores.gather(1, experts)
    weights = weights / weights.sum(1, keepdim=True)
    return weights if scale == 1 else weights * scale, experts


def _call(
    make: Make, tokens: int = 7, experts: int = 24, top_k: int = 3, spread: float = 2.0, biased: bool = False,
    **options: object,
) -> Arguments:  # fmt: skip
    bias = {"bias": 0.1 * make.normal(experts, dtype=torch.float32)} if biased else {}
    return given(logits=times(spread, tokens, experts), top_k=top_k, **bias, **options)(make)


def _timed(make: Make, tokens: int, experts: int, **options: Any) -> Arguments:
    """A token's logits are distinct, since a benchmark checks its peers and `topk` breaks ties in any way."""
    places = make.uniform(tokens, experts, dtype=torch.float32).argsort(1)
    return _call(make, tokens, experts, **options) | {"logits": ((places - experts // 2) / 32).to(make.dtype)}


def _ties(make: Make, **options: Any) -> Arguments:
    """Few distinct logits, with zeros of both signs, and few distinct biases."""
    arguments = _call(make, spread=0.7, **options)
    arguments["logits"].round_()
    return arguments | ({"bias": (8 * arguments["bias"]).round() / 4} if "bias" in arguments else {})


def _near_ties(make: Make, score: str) -> Arguments:
    """The bias all but cancels the first token's scores, so the last bits of a float32 score would decide its order."""
    arguments = _call(make, top_k=8, score=score)
    first = arguments["logits"][0].float()
    return arguments | {"bias": -(first.softmax(0) if score == "softmax" else first.sigmoid())}


def _not_finite(make: Make, **options: Any) -> Arguments:
    arguments = _call(make, **options)
    logits = arguments["logits"]
    logits[:, ::3], logits[0], logits[1, :-1] = -math.inf, -math.inf, -math.inf
    logits[2], logits[3, 20], logits[4, [5, 17]] = math.nan, math.nan, math.inf
    return arguments


def _drawn(make: Make, rng: Random) -> Arguments:
    groups, size = rng.choice((1, 1, 2, 3, 8)), 1 + draw_size(make, rng, 64)
    top_groups = rng.randint(1, groups)
    choices: dict[str, tuple[Any, ...]] = {
        "score": ("softmax", "sigmoid"), "normalize": (True, False), "biased": (True, False), "spread": (0.1, 2, 30),
        "scale": (1.0, 2.5),
    }  # fmt: skip
    options = {name: rng.choice(values) for name, values in choices.items()}
    tokens, top_k = draw_size(make, rng, 100), rng.randint(1, min(10, top_groups * size))
    return _call(make, tokens, groups * size, top_k, groups=groups, top_groups=top_groups, **options)


def _swept(case: SweepCase) -> Arguments:
    arguments = _timed(case.make, case.tokens, case.width, top_k=4)
    return arguments | {"logits": case.rows().copy_(arguments["logits"])}


_GROUPED: dict[str, Any] = {"groups": 3, "top_groups": 2}
_FORMS: dict[str, dict[str, Any]] = {
    "softmax": {},
    "softmax-unnormalized": {"normalize": False, **_GROUPED},
    "softmax-biased": {"biased": True},
    "sigmoid-unnormalized": {"score": "sigmoid", "normalize": False},
    "sigmoid-biased": DEEPSEEK | _GROUPED,
}
_DEEPSEEK_V3: dict[str, Any] = DEEPSEEK | {"experts": 256, "top_k": 8, "groups": 8, "top_groups": 4}

add_record(
    ops.moe_route,
    Record(
        partial(_call, **DEEPSEEK, **_GROUPED),
        reference,
        quick={
            "ties": _ties,
            "ties-of-groups": partial(_ties, experts=30, groups=6, top_groups=2, normalize=False),
            "near-ties": partial(_near_ties, score="softmax"),
            "not-finite": partial(_not_finite, score="sigmoid", normalize=False),
        },
        thorough={
            **{f"not-finite-{name}": partial(_not_finite, **form) for name, form in _FORMS.items()},
            **{f"far-apart-{name}": partial(_call, spread=300.0, **form) for name, form in _FORMS.items()},
            "biased-ties": partial(_ties, experts=30, groups=6, top_groups=2, **DEEPSEEK),
            "near-ties-sigmoid": partial(_near_ties, score="sigmoid"),
            "tiny-sigmoids": given(logits=lambda make: make.normal(7, 24) - 120, top_k=3, score="sigmoid"),
            "bias-like-logits": given(logits=(7, 24), top_k=3, bias=(24,), scale=2),
            "one-expert": partial(_call, experts=1, top_k=1),
            "every-expert": partial(_call, tokens=70, experts=5, top_k=5),
            "groups-of-one": partial(_call, experts=6, top_k=2, groups=6, top_groups=3),
            "deepseek-v3": partial(_call, **_DEEPSEEK_V3),
            "full-warp": partial(_call, tokens=5, experts=512, top_k=32, biased=True, groups=32, top_groups=3),
            "idle-lanes": partial(_call, tokens=5, experts=510, normalize=False, groups=17, top_groups=4),
            "several-warps": partial(_call, tokens=3, experts=1100, groups=5, top_groups=2, **DEEPSEEK),
        },
        large={
            "many-tokens": partial(_call, tokens=70_001),
            "deepseek-v3-batch": partial(_call, tokens=1000, **_DEEPSEEK_V3),
            "mixtral-batch": partial(_call, tokens=1001, experts=8, top_k=2, normalize=False),
        },
        invalid={
            "sequences": (given(logits=(2, 3, 8), top_k=2), ValueError, "pass logits.flatten(0, -2)"),
            "top-k": (partial(_call, top_k=25), ValueError, "top_k must be from 1 to 24"),
            "top-k-of-groups": (partial(_call, top_k=17, **_GROUPED), ValueError, "to 16, the number of eligible"),
            "score": (partial(_call, score="tanh"), ValueError, "one of 'softmax', 'sigmoid'"),
            "bias": (partial(_call, bias=(8,)), ValueError, "bias must have shape [24]"),
            "groups-alone": (partial(_call, groups=3), ValueError, "be given together"),
            "uneven-groups": (partial(_call, groups=5, top_groups=2), ValueError, "divide the 24 experts evenly"),
            "top-groups": (partial(_call, groups=3, top_groups=4), ValueError, "top_groups must be from 1 to 3"),
            "best-two-of-one": (partial(_call, groups=24, top_groups=4, biased=True), ValueError, "two experts each"),
        },
        benchmarks={
            "8 of 128 experts": partial(_timed, experts=128, top_k=8),
            "2 of 8 experts": partial(_timed, experts=8, top_k=2),
            "8 of 256 experts, with a bias and groups": partial(_timed, **_DEEPSEEK_V3),
        },
        eager=lambda **arguments: partial(usual, **arguments),
        drawn=_drawn,
        sweep=Sweep(_swept, (8, 32, 64, 128), compute_bound=True),
    ),
)
add_claim(
    ops.moe_route,
    "cuda",
    lambda logits, top_k, groups=None, **options: logits.shape[1] <= 512 and max(top_k, groups or 1) <= 32,
)
