"""Samples for drawing tokens."""

from functools import partial
from random import Random

import torch
from torch import Tensor

from opreg import ops
from opreg.testing.samples import Arguments, Make, Record, Sweep, SweepCase, add_record, draw_size, given, times


def _one_row(x: Tensor, uniform: float, temperature: float, top_k: int, top_p: float, min_p: float) -> int:
    x = x.double().nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    if temperature == 0 or x.max() == -torch.inf:
        return int((x == x.max()).nonzero()[0])
    ascending = x.sort().values
    larger = len(x) - torch.searchsorted(ascending, x.contiguous(), right=True)  # how many logits exceed each
    weights = ((x - x.max()) / temperature).exp() * (larger < (top_k or len(x)))
    above = torch.cat((weights.new_zeros(1), weights.sort(descending=True).values.cumsum(0)))[larger]
    weights = weights * ((above < top_p * weights.sum()) | (larger == 0)) * (weights >= min_p)
    exceeds = (weights.cumsum(0) > uniform * weights.sum()).nonzero()
    return int(exceeds[0] if len(exceeds) else weights.nonzero()[-1])


def reference(
    logits: Tensor, uniform: Tensor, temperature: float | Tensor = 1.0, top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0, min_p: float | Tensor = 0.0,
) -> Tensor:  # fmt: skip
    options = [x.tolist() if isinstance(x, Tensor) else [x] * len(logits) for x in (temperature, top_k, top_p, min_p)]
    tokens = list(map(_one_row, logits, uniform.tolist(), *options))
    return torch.tensor(tokens, dtype=torch.int64, device=logits.device)


def _call(make: Make, tokens: int, classes: int = 96, spread: float = 3.0, **options: object) -> Arguments:
    uniform = make.uniform(tokens, dtype=torch.float32)
    return given(logits=times(spread, tokens, classes), uniform=uniform, **options)(make)


def peaked(make: Make, tokens: int, classes: int) -> Tensor:
    """Logits like a language model's: a few likely tokens, mostly of low id, above noise that falls with the id."""
    log_rank = torch.arange(1, classes + 1, device=make.device).log()
    noise = 2 * make.normal(tokens, classes, dtype=torch.float32) - 0.8 * log_rank
    is_likely = make.uniform(tokens, classes, dtype=torch.float32) < 30 / log_rank.exp()
    lift = -2.5 * make.uniform(tokens, classes, dtype=torch.float32).clamp(min=1e-4).log()
    return (noise + (8 + lift) * is_likely).to(make.dtype)


def _peaked_call(make: Make, tokens: int, classes: int = 128_256, **options: object) -> Arguments:
    return _call(make, tokens, 1, 1.0, **options) | {"logits": peaked(make, tokens, classes)}


def _for_each_row(make: Make, tokens: int, classes: int = 96) -> Arguments:
    """Every option is a tensor, and is off in about a quarter of the rows."""

    def share() -> Tensor:
        return (make.uniform(tokens, dtype=torch.float32) * 4 / 3 - 1 / 3).clamp(min=0)

    options = {"temperature": 2 * share(), "top_k": (60 * share()).int(), "top_p": 1 - share(), "min_p": share() / 8}
    return _call(make, tokens, classes, 3.0, **options)


def _not_finite(make: Make) -> Arguments:
    arguments = _call(make, 12, top_p=0.9)
    logits = arguments["logits"]
    logits[:, ::3], logits[:, 1::7] = -torch.inf, torch.nan
    logits[0], logits[1], logits[2, [5, 50]] = -torch.inf, torch.nan, torch.inf
    return arguments


def _ties(make: Make, **options: object) -> Arguments:
    return _call(make, 40, 30, 1.0, **options) | {"logits": make.integers(4, 40, 30).to(make.dtype)}


def _drawn(make: Make, rng: Random) -> Arguments:
    tokens, classes = draw_size(make, rng, 20), draw_size(make, rng, 3000)
    choices = {"temperature": (1.0, 0, 0.7), "top_k": (0, 1, 50), "top_p": (1.0, 0.9, 0), "min_p": (0.0, 0.05, 1)}
    tensors = _for_each_row(make, tokens, classes)
    return tensors | {name: rng.choice((*numbers, tensors[name])) for name, numbers in choices.items()}


def _swept(case: SweepCase) -> Arguments:
    return _call(case.make, case.tokens, 1, top_k=50, top_p=0.9) | {"logits": case.rows()}


def usual(logits: Tensor, uniform: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """transformers' filters, which sort the whole row for top-p, and then a draw in order of id."""
    if temperature == 0:
        return logits.argmax(1)
    x = logits.float() if temperature == 1 else logits.float() / temperature
    x = x.masked_fill(x < x.topk(top_k).values[:, -1:], -torch.inf) if top_k else x
    if top_p < 1:
        ordered, order = x.sort()
        is_dropped = ordered.softmax(1).cumsum(1) <= 1 - top_p
        x = x.masked_fill(x < x.gather(1, order.gather(1, is_dropped.sum(1, keepdim=True))), -torch.inf)
    return (x.softmax(1).cumsum(1) <= uniform[:, None]).sum(1)


_five = partial(_call, tokens=5)
add_record(
    ops.sample,
    Record(
        _for_each_row,
        reference,
        quick={
            "plain": partial(_call, tokens=30),
            "filters": partial(_call, tokens=30, temperature=0.7, top_k=20, top_p=0.9, min_p=0.02),
            "greedy-ties": partial(_ties, temperature=0),
            "top-k-ties": partial(_ties, top_k=3, top_p=0.7),
            "not-finite": _not_finite,
            "ends-of-uniform": lambda make: (
                _call(make, 4, top_k=9) | {"uniform": torch.tensor([0, 0, 1 - 2**-24, 1], device=make.device)}
            ),
        },
        thorough={
            "one-class": partial(_five, classes=1, top_k=4),
            "vocabulary": partial(_for_each_row, tokens=8, classes=128_256),
            "peaked-odd-vocabulary": partial(_peaked_call, tokens=5, classes=50_257, temperature=0.8, top_p=0.9),
            "large-k": partial(_five, classes=20_000, top_k=3000, top_p=0.95),
            "many-ties": lambda make: _ties(make, top_k=3) | {"logits": make.integers(4, 40, 2000).to(make.dtype)},
            "cold": partial(_five, spread=1000.0, temperature=1e-30),
        },
        invalid={
            "positions": (given(logits=(2, 3, 8), uniform=(2,)), ValueError, "pass logits[:, -1]"),
            "uniform": (given(logits=(2, 8), uniform=(3,)), ValueError, "uniform must have shape [2]"),
            "temperature": (partial(_five, temperature=-1.0), ValueError, "finite and at least 0"),
            "top-k": (partial(_five, top_k=-1), ValueError, "Pass 0 to keep all tokens"),
            "top-p": (partial(_five, top_p=90), ValueError, "top_p must be from 0 to 1"),
        },
        sizes={"forward": (1, 16, 256), "training": (256,)},
        benchmarks={
            "128256 classes, top-k and top-p": partial(_call, classes=128_256, top_k=50, top_p=0.9),
            "top-p, peaked": partial(_peaked_call, top_p=0.9),
            "top-p, a wide nucleus": partial(_call, classes=128_256, top_p=0.9),
            "greedy": partial(_call, classes=128_256, temperature=0),
        },
        eager=lambda **arguments: partial(usual, **arguments),
        drawn=_drawn,
        sweep=Sweep(_swept, (1000, 32_000, 128_256), most_tokens=256, compute_bound=True),
    ),
)
