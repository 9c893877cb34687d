"""Samples for softmax."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from opreg import ops
from opreg.testing.samples import (
    TOKENS,
    Arguments,
    Make,
    Record,
    Sample,
    Sweep,
    add_record,
    draw_rows,
    draw_shared,
    given,
    misaligned,
    times,
)

WIDTHS = (49, 77, 128, 384, 577, 1024, 1500, 8192, 21843, 30522, 32064, 49152, 100352, 201088, 262144)

Bias = Tensor | list[Tensor | None] | tuple[Tensor | None, ...] | None


def _biases(bias: Bias) -> list[Tensor]:
    return [term for term in (bias if isinstance(bias, (list, tuple)) else [bias]) if term is not None]


def reference(
    x: Tensor,
    mask: Tensor | None = None,
    bias: Bias = None,
    scale: float = 1.0,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """With `dtype`, torch's softmax runs in that, on scores whose maximum has been taken off."""
    scores = x * scale + sum(term.to(x.dtype) for term in _biases(bias))
    keep = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.bool().expand(x.shape)
    if causal and x.ndim > 1:
        keep = keep.tril(x.shape[-1] - x.shape[-2])
    keep = keep & (scores != -torch.inf)
    anything = keep.any(-1, keepdim=True)
    scores = torch.where(anything, scores.masked_fill(~keep, -torch.inf), 0)
    if dtype and scores.numel():
        scores = (scores - scores.detach().amax(-1, keepdim=True)).to(dtype)
    return scores.softmax(-1).to(dtype or x.dtype) * anything


def plain(x: Tensor, **options: Any) -> Tensor:
    """The backward works from the rounded result, as torch's does."""
    return reference(x.to(torch.promote_types(x.dtype, torch.float32)), **options, dtype=x.dtype)


def usual(x: Tensor, mask: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    x = x if bias is None else x + bias
    return torch.softmax(x if mask is None else x.masked_fill(~mask, -torch.inf), -1)


def mask_of(*shape: int, dtype: torch.dtype = torch.bool) -> Callable[[Make], Tensor]:
    """Drops a tenth of the entries. An integer mask keeps with its highest bit alone."""

    def build(make: Make) -> Tensor:
        keep = make.uniform(*shape, dtype=torch.float32) >= 0.1
        return keep if dtype == torch.bool else (keep.long() << (8 * dtype.itemsize - 1)).to(dtype)

    return build


def _nothing_left(make: Make) -> Arguments:
    """Row 0 is masked, row 1 is -inf, row 2 begins with a long run of -inf, and row 3 has a masked NaN."""
    x, mask = make.normal(5, 300), mask_of(5, 300)(make)
    mask[0], x[1], x[2, :280], x[3, 7], mask[3, 7] = False, -torch.inf, -torch.inf, torch.nan, False
    return {"x": x, "mask": mask, "bias": make.normal(300)}


def _wide_and_plain(make: Make, width: int = 33001, scale: float = -0.5) -> Arguments:
    """Rows for shared memory. Row 0 has nothing left, row 1 only its two ends, and row 2 only its second half."""
    x = 4 * make.normal(4, width)
    x[0] = x[1, 1:-1] = x[2, : width // 2] = -torch.inf * scale
    return {"x": x, "scale": scale}


def _openfold(make: Make) -> Arguments:
    key_bias = -1e4 * ~mask_of(2, 5, 1, 1, 24)(make)
    return {
        "x": make.normal(2, 5, 3, 7, 24),
        "bias": [key_bias.to(make.dtype), make.normal(2, 1, 7, 24, 3).movedim(-1, 2)],
    }


def _of_rank(rank: int) -> Sample:
    """The bias differs in every batch, and is shared along one dimension in the middle."""
    shape = (2, 3, 2, 3, 2, 5, 24)[-rank:]
    shared = tuple(1 if dim == rank // 2 - 1 else size for dim, size in enumerate(shape))
    return given(x=shape, bias=shared, mask=mask_of(*shape[-2:]), causal=rank % 2 == 1)


def _pairs(make: Make, tokens: int, width: int = 256, heads: int = 8) -> Arguments:
    """A token is 32,768 scores of an alignment's rows, with a mask for each row and one pair bias."""
    rows = max(1, tokens // 16)
    shape = (1, rows, heads, width if tokens >= 16 else 16 * tokens, width)
    return given(x=shape, mask=mask_of(1, rows, 1, 1, width), bias=(1, 1, *shape[2:]))(make)


def _far_apart(make: Make) -> Arguments:
    """Scores that overflow or vanish in an exponential, unless their maximum is taken off first."""
    rows = [[100, 0, 0], [-100, -200, -101], [60000, 59000, -60000], [1000, 1000, 996]]
    return {"x": torch.tensor(rows, dtype=make.dtype, device=make.device)}


def draw_mask_and_bias(make: Make, rng: Random, scores: tuple[int, ...]) -> Arguments:
    """For `given`: any mask, and any of the forms that `bias` takes."""

    def term() -> Tensor:
        shape = draw_shared(rng, scores)[rng.randrange(len(scores)) if rng.random() < 0.3 else 0 :]
        return (rng.choice((1, 1, 10)) * make.normal(*shape)).to(rng.choice((make.dtype,) * 3 + (torch.float32,)))

    dtype = rng.choice((torch.bool,) * 6 + (torch.uint8, torch.uint16, torch.int32, torch.int64))
    mask = mask_of(*draw_shared(rng, scores)[-rng.choice((1, 2, len(scores))) :], dtype=dtype)
    bias = rng.choice((lambda: None, term, term, lambda: [term(), term()], lambda: [None, term()]))
    return {"mask": rng.choice((None, mask)), "bias": bias(), "causal": rng.random() < 0.3}


def _drawn(make: Make, rng: Random) -> Arguments:
    shape = draw_rows(make, rng)
    x, scale = times(rng.choice((1, 4, 30)), *shape), rng.choice((1.0, 1.0, 0.125, -2.0))
    return given(x=x, scale=scale, **draw_mask_and_bias(make, rng, shape))(make)


add_record(
    ops.softmax,
    Record(
        given(x=(2, 3, TOKENS, 40), mask=mask_of(2, 1, 1, 40), bias=(3, TOKENS, 40), scale=0.5),
        reference,
        quick={
            "nothing-left": _nothing_left,
            "two-biases": _openfold,
            "causal": given(x=(2, 21, 197), causal=True, mask=mask_of(197, dtype=torch.int64)),
            "more-queries-than-keys": given(x=(9, 5), bias=(9, 5), causal=True, scale=-2.0),
            "wide": given(x=(2, 33001), bias=(33001,)),
            "wide-and-plain": _wide_and_plain,
            "far-apart": _far_apart,
            "peaked": given(x=times(30, 4, 6, 200), bias=times(10, 6, 200)),
            "absent-bias": given(x=(3, 8), bias=lambda m: [None, m.normal(8)], mask=mask_of(8, dtype=torch.uint16)),
        },
        thorough={
            **{f"rank-{rank}": _of_rank(rank) for rank in range(1, 8)},
            **{
                f"mask-{t.itemsize}-bytes": given(x=(3, 64), mask=mask_of(3, 64, dtype=t))
                for t in (torch.int8, torch.int16, torch.uint32, torch.uint64)
            },
            "plain": given(x=(5, 4096)),
            "wide-and-even": partial(_wide_and_plain, width=40000, scale=1.0),
            "whole-bias": given(x=(3, 72), bias=(3, 72)),
            "float32-bias": given(x=(4, 3, 72), bias=lambda make: make.normal(3, 72, dtype=torch.float32)),
            "permuted": given(x=lambda make: make.normal(2, 5, 3, 16).transpose(1, 2), bias=(5, 16), causal=True),
            "mask-of-rows": given(x=(2, 30, 8), mask=mask_of(30, 1)),
            "no-rows-for-a-bias": given(x=(0, 3, 8), bias=(3, 8)),
            "no-width": given(x=(3, 0), bias=(0,)),
        },
        large={
            "many-rows": given(x=(65537, 24), bias=(24,)),
            "many-groups": given(x=(9, 1100, 256), bias=(1100, 256)),
            "vocabulary": given(x=(70, 50257)),
            "cluster": given(x=(40, 2, 131072), bias=(2, 131072), causal=True),
            "widest": given(x=(3, 2**20 + 1), bias=(2**20 + 1,), mask=mask_of(2**20 + 1)),
        },
        invalid={
            "float-mask": (
                given(x=(3, 8), mask=(3, 8)),
                TypeError,
                "`mask != 0` for a mask of ones and zeros, or `bias=mask`",
            ),
            "mask-rank": (given(x=(2, 2, 2, 8), mask=mask_of(2, 2, 8)), ValueError, "Insert dimensions of size 1"),
            "mask-length": (given(x=(3, 8), mask=mask_of(7)), ValueError, "mask must broadcast to the scores"),
            "large-bias": (given(x=(3, 8), bias=(2, 3, 8)), ValueError, "bias must broadcast to the scores"),
            "mask-as-bias": (given(x=(3, 8), bias=mask_of(8)), TypeError, "bias must be a floating-point tensor"),
            "three-biases": (given(x=(3, 8), bias=lambda make: [make.normal(8)] * 3), ValueError, "at most 2"),
            "dim-as-mask": (given(x=(3, 8), mask=-1), TypeError, "mask must be a boolean or integer tensor"),
        },
        benchmarks={
            "width 4096": given(x=(TOKENS, 4096)),
            "mask and pair bias, width 256": _pairs,
            "mask and pair bias, width 197": partial(_pairs, width=197),
            "128 rows of 32": given(x=(TOKENS, 128, 32)),
            "24 rows of 197": given(x=(TOKENS, 24, 197)),
            **{f"width {width}": given(x=(TOKENS, width)) for width in (32000, 50257, 131072, 151936)},
            "misaligned": lambda make, tokens: {"x": misaligned(make, tokens, 4096)},
        },
        eager=lambda **arguments: partial(usual, **arguments),
        plain=plain,
        result_is_saved=True,
        confines_nans=False,  # the backward has no mask, so a row's NaN reaches its masked scores too
        drawn=_drawn,
        sweep=Sweep(lambda case: {"x": case.rows()}, WIDTHS),
    ),
)
