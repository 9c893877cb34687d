"""Samples for triangle_multiplicative_update. Their number of tokens is N."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import ops
from opreg.accelerator import get_accelerator
from opreg.problems.triangle import DIRECTIONS
from opreg.testing.samples import Arguments, Make, Record, Sample, Sized, add_claim, add_record, draw_size, given, times


def reference(
    x: Tensor, direction: str = "outgoing", mask: Tensor | None = None, eps: float = 1e-5, **parameters: Tensor
) -> Tensor:
    """The usual formula. In float16 it takes the sum over k in float32, as OpenFold does."""

    def norm(name: str, rows: Tensor) -> Tensor:
        weight, bias = parameters[f"{name}_weight"], parameters[f"{name}_bias"]
        dtype = torch.promote_types(rows.dtype, torch.promote_types(weight.dtype, bias.dtype))
        return F.layer_norm(rows.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps).to(x.dtype)

    def linear(name: str, rows: Tensor) -> Tensor:
        bias = parameters.get(f"{name}_bias")
        return F.linear(rows, parameters[f"{name}_weight"], None if bias is None else bias.to(x.dtype))

    n = norm("norm_in", x)
    edges = linear("g_in", n).sigmoid() * linear("p_in", n)
    if mask is not None:
        edges = edges * mask[..., None].to(x.dtype)
    a, b = (edges.float() if x.dtype == torch.float16 else edges).chunk(2, -1)
    sums = torch.einsum("...ikd,...jkd->...ijd" if direction == "outgoing" else "...kid,...kjd->...ijd", a, b)
    return linear("g_out", n).sigmoid() * linear("p_out", norm("norm_out", sums))


def _update(
    *shape: int, width: int, hidden: int, biased: bool = False, vectors: torch.dtype | None = None, **changes: Any
) -> Sample:
    """A call on x of `[*shape, shape[-1], width]`, with matrices that keep the results' size near 1."""

    def sample(make: Make) -> Arguments:
        def vector(length: int, mean: float = 0.0) -> Tensor:
            return (mean + 0.3 * make.normal(length, dtype=torch.float32)).to(vectors or make.dtype)

        arguments = {"x": make.normal(*shape, shape[-1], width)}
        for name, length in (("norm_in", width), ("norm_out", hidden)):
            arguments |= {f"{name}_weight": vector(length, 1.0), f"{name}_bias": vector(length)}
        both = 2 * hidden, width
        for name, (rows, cols) in dict(p_in=both, g_in=both, p_out=(width, hidden), g_out=(width, width)).items():
            arguments[f"{name}_weight"] = times(cols**-0.5, rows, cols)(make)
            if biased:
                arguments[f"{name}_bias"] = vector(rows)
        return arguments | given(**changes)(make)

    return sample


def _mask(*shape: int, dtype: torch.dtype | None = torch.bool) -> Callable[[Make], Tensor]:
    """A fifth of the pairs are masked, and so is all of the last token. A dtype of None is the sample's."""

    def mask(make: Make) -> Tensor:
        real = torch.arange(shape[-1], device=make.device) != max(shape[-1] - 1, 1)
        kept = make.uniform(*shape, shape[-1], dtype=torch.float32) < 0.8
        return (kept & real & real[:, None]).to(dtype or make.dtype)

    return mask


def _timed(width: int, direction: str) -> Sized:
    return lambda make, n: _update(1, n, width=width, hidden=width, direction=direction, mask=_mask(1, n))(make)


def _drawn(make: Make, rng: Random) -> Arguments:
    shape = *[draw_size(make, rng, 3) for _ in range(rng.randrange(3))], draw_size(make, rng, 100)
    options: Arguments = {"direction": rng.choice(DIRECTIONS), "biased": rng.random() < 0.5}
    if rng.random() < 0.6:
        options["mask"] = _mask(*shape[rng.randrange(len(shape)) :], dtype=rng.choice((torch.bool, torch.int64, None)))
    width, hidden = (draw_size(make, rng, 150) + rng.choice((3, 8)) for _ in range(2))
    if rng.random() < 0.5:
        width, hidden = width // 8 * 8 or 8, hidden // 8 * 8 or 8
    return _update(*shape, width=width, hidden=hidden, vectors=rng.choice((None, torch.float32)), **options)(make)


def _constant(value: float, *shape: int) -> Callable[[Make], Tensor]:
    return lambda make: torch.full(shape, value, dtype=make.dtype, device=make.device)


def _hopper_claims(x: Tensor, p_out_weight: Tensor, **options: Any) -> bool:
    fits = all(size % 8 == 0 and size <= 128 for size in p_out_weight.shape)
    return fits and x.dtype == torch.bfloat16 and get_accelerator(x.device).gpu.arch == 90


def _triton_claims(x: Tensor, p_out_weight: Tensor, **options: Any) -> bool:
    return max(p_out_weight.shape) <= 256 and not 0 < get_accelerator(x.device).gpu.arch < 80


_small = partial(_update, 5, width=16, hidden=8)
_usual = partial(_update, width=128, hidden=128)
add_record(
    ops.triangle_multiplicative_update,
    Record(
        lambda make, n: _update(2, n, width=24, hidden=16, mask=_mask(2, n))(make),
        reference,
        quick={
            "incoming": _update(6, width=13, hidden=5, biased=True, direction="incoming", mask=_mask(6, dtype=None)),
            # The sums are near 10^6, and their gradients near 10^-6.
            "large-sums": _small(biased=True, p_in_bias=times(800, 16), vectors=torch.float32),
        },
        thorough={
            "one-token": _update(1, width=16, hidden=8),
            "unpadded": _update(16, width=32, hidden=32, direction="incoming"),
            "odd": _update(35, width=16, hidden=40, mask=_mask(35, dtype=torch.int64)),
            "shared-mask": _update(3, 2, 4, width=8, hidden=8, mask=_mask(3, 1, 4)),
            "narrow-sums": _update(7, width=72, hidden=8, biased=True),
            "all-masked": _small(mask=_constant(0, 5, 5)),
            "closed-gates": _small(biased=True, g_in_bias=_constant(-6, 16), eps=1e-12),
            "large-mean": _small(x=lambda make: 30 + make.normal(5, 5, 16)),
            "no-eps": _small(eps=0),
            "no-batch": _update(0, 5, width=16, hidden=8, biased=True),
            "usual-widths": _usual(5, mask=_mask(5)),
            "widest": _update(3, width=256, hidden=256, biased=True),
        },
        large={
            "outgoing": _usual(256, mask=_mask(256)),
            "incoming-odd": _usual(2, 203, biased=True, direction="incoming", mask=_mask(2, 203, dtype=None)),
            "templates": _update(4, 150, width=64, hidden=64, vectors=torch.float32),
            "partial-panels": _update(3, 70, width=104, hidden=88, biased=True, mask=_mask(70, dtype=torch.int64)),
            "wide": _update(131, width=256, hidden=200),
            "too-wide": _update(20, width=384, hidden=128),
        },
        invalid={
            "not-square": (_small(x=(5, 4, 16)), ValueError, "x must be [..., N, N, C]"),
            "direction": (_small(direction="out"), ValueError, "direction must be one of"),
            "token-mask": (_small(mask=(5,)), ValueError, "For a mask of tokens"),
            "mask-batch": (_small(mask=(2, 5, 5)), ValueError, "mask must broadcast"),
            "mask-kind": (_small(mask=True), TypeError, "mask must be a tensor"),
            "odd-rows": (_small(p_in_weight=(15, 16)), ValueError, "p_in_weight must be [2D, 16]"),
            "transposed": (_small(p_out_weight=(8, 16)), ValueError, "p_out_weight must have shape [16, 8]"),
            "norm": (_small(norm_out_weight=(16,)), ValueError, "norm_out_weight must have shape [8]"),
            "no-norm-bias": (_small(norm_in_bias=None), TypeError, "norm_in_bias must be a floating-point tensor"),
            "bias": (_small(g_in_bias=(8,)), ValueError, "g_in_bias must have shape [16]"),
            "dtype": (_small(g_out_weight=lambda make: make.integers(2, 16, 16)), TypeError, "tensor like x"),
            "eps": (_small(eps="small"), TypeError, "eps must be a number"),
        },
        benchmarks={"outgoing, 128 channels": _timed(128, "outgoing"), "incoming, 64 channels": _timed(64, "incoming")},
        sizes={"call": (16,), "recording": (16,), "forward": (384, 768), "training": (384, 768)},
        eager=lambda **arguments: partial(reference, **arguments),
        plain=reference,
        drawn=_drawn,
        later_tokens=(32, 45),  # on a CPU, Inductor compiles again for a sum over more than 4,096 pairs
    ),
)
add_claim(ops.triangle_multiplicative_update, "cuda", _hopper_claims)
add_claim(ops.triangle_multiplicative_update, "triton", _triton_claims)
