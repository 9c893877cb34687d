"""Samples for attention."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import ops
from opreg.samples import Arguments, Make, Record, Sample, add_record, given, softmax
from opreg.samples.softmax import mask_of


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any = None,
    bias: Any = None,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    head = torch.arange(q.shape[-3], device=q.device) // max(q.shape[-3] // max(k.shape[-3], 1), 1)
    scores = torch.einsum("...qd,...kd->...qk", q, k[..., head, :, :])
    weights = softmax.reference(scores, mask, bias, q.shape[-1] ** -0.5 if scale is None else scale, causal)
    return torch.einsum("...qk,...kd->...qd", weights, v[..., head, :, :])


def usual(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, bias: Any = None, causal: bool = False) -> Tensor:
    """SDPA, which takes four dimensions and one additive mask."""
    additive = None if bias is None else bias.masked_fill(~mask, -torch.inf).flatten(0, -4)
    query, key, value = (x.flatten(0, -4) for x in (q, k, v))
    return F.scaled_dot_product_attention(query, key, value, additive, is_causal=causal).view(q.shape)


def _call(
    lead: tuple[int, ...], queries: int, keys: int, size: int, kv_heads: int | None = None, **options: Any
) -> Sample:
    """`lead` ends with the heads. Scores have a small spread, as in softmax's samples and for the same reason."""
    kv = (*lead[:-1], kv_heads or lead[-1], keys, size)
    scores = softmax.given(
        **{"q": (*lead, queries, size), **{name: options.pop(name) for name in ("bias",) if name in options}}
    )
    rest = given(**{"k": kv, "v": kv, **options})
    return lambda make: scores(make) | rest(make)


def _triangle(lead: tuple[int, ...], queries: int, keys: int, size: int) -> Sample:
    """`lead` ends with the rows that share the bias, and the heads."""
    *batch, rows, heads = lead
    return _call(
        lead, queries, keys, size, mask=mask_of(*batch, rows, 1, 1, keys), bias=(*batch, 1, heads, queries, keys)
    )


def _permuted(sample: Sample) -> Sample:
    """As a model has them: heads beside the channels, and the bias's heads innermost."""

    def build(make: Make) -> Arguments:
        arguments = sample(make)
        for name in ("q", "k", "v"):
            arguments[name] = arguments[name].transpose(-2, -3).contiguous().transpose(-2, -3)
        return arguments | {"bias": arguments["bias"].movedim(-3, -1).contiguous().movedim(-1, -3)}

    return build


def _nothing_left(make: Make) -> Arguments:
    """One matrix is masked whole. Of the others' queries, one has a bias of -inf and one a leading tile of it."""
    arguments = _triangle((3, 1), 4, 150, 16)(make)
    mask, bias = arguments["mask"], arguments["bias"]
    mask[0], mask[..., 7], bias[..., 7] = False, False, torch.nan
    bias[..., 1, :], bias[..., 2, :130] = -torch.inf, -torch.inf
    return arguments


def _openfold(make: Make) -> Arguments:
    arguments = _permuted(_triangle((3, 2), 9, 20, 16))(make)
    return arguments | {"mask": None, "bias": [(-1e4 * ~arguments["mask"]).to(make.dtype), arguments["bias"]]}


def _many_matrices(make: Make) -> Arguments:
    """Long sums of terms of one size. Of millions of other sums, a few would cancel down to their terms' rounding."""
    arguments = _triangle((65537, 1), 1, 64, 16)(make)
    return arguments | {name: arguments[name].sign() / (4 if name == "q" else 1) for name in "qkv"}


def _pairs(make: Make, tokens: int, size: int = 32) -> Arguments:
    """A token is a residue: N of them make N rows of N x N scores."""
    return _triangle((1, tokens, 4), tokens, tokens, size)(make)


_HEADS = (2, 4, 6, 16)
add_record(
    ops.attention,
    Record(
        lambda make, tokens: _triangle((3, 2), tokens, 24, 32)(make),
        reference,
        quick={
            "permuted": _permuted(_triangle((2, 3, 2), 70, 70, 32)),
            "nothing-left": _nothing_left,
            "grouped-causal": _call((1, 8), 9, 70, 48, kv_heads=4, causal=True),
            "two-biases": _openfold,
        },
        thorough={
            **{f"head-{size}": _triangle((3, 1), 33, 67, size) for size in (8, 64, 80, 128)},
            "no-mask": _call((5, 1), 130, 129, 32, bias=(130, 129), scale=0.1),
            "square-causal": _call((2,), 70, 70, 16, causal=True),
            "more-queries-than-keys": _call((2,), 70, 5, 16, causal=True, bias=(2, 70, 5)),
            "one-query": _call(
                (2, 4), 1, 70, 16, kv_heads=1, causal=True, mask=mask_of(2, 1, 1, 70, dtype=torch.int64)
            ),
            "mask-of-pairs": _call((2, 2), 9, 20, 16, mask=mask_of(9, 20), v=(2, 2, 20, 24), scale=-0.2),
            "no-keys": _triangle((2, 2), 3, 0, 16),
            "no-batch": _triangle((0, 2), 3, 5, 16),
        },
        large={
            "batch-65537": _many_matrices,
            "many-turns": _permuted(_triangle((2, 37, 4), 300, 300, 32)),
            "long-causal": _call((1, 8), 1000, 1500, 128, kv_heads=2, causal=True),
        },
        invalid={
            "heads": (
                given(q=_HEADS, k=(2, 3, 6, 16), v=(2, 3, 6, 16)),
                ValueError,
                "a number of heads that divides q's 4",
            ),
            "head-size": (given(q=_HEADS, k=(2, 4, 6, 8), v=_HEADS), ValueError, "k must have shape [2, 4, 6, 16]"),
            "lengths": (given(q=_HEADS, k=_HEADS, v=(2, 4, 7, 16)), ValueError, "v must have shape [2, 4, 6, 16]"),
            "no-heads": (given(q=(6, 16), k=(6, 16), v=(6, 16)), ValueError, "[..., H, S, D]"),
            "mask-rank": (given(q=_HEADS, k=_HEADS, v=_HEADS, mask=mask_of(2, 6, 6)), ValueError, "Insert dimensions"),
            "float-mask": (given(q=_HEADS, k=_HEADS, v=_HEADS, mask=(6, 6)), TypeError, "`bias=mask`"),
        },
        rows_are_independent=False,
        repeats_by_default=False,
        specialised=("cuda",),
        sizes={"forward": (128, 256, 512), "training": (128, 256, 512)},
        benchmarks={
            "4 heads of 32, pair bias and key mask": _pairs,
            "permuted": lambda make, tokens: _permuted(lambda make: _pairs(make, tokens))(make),
            "heads of 16": partial(_pairs, size=16),
            "heads of 64": partial(_pairs, size=64),
            "causal, no bias": lambda make, n: _call((2, 16), 4 * n, 4 * n, 128, causal=True)(make),
        },
        eager=lambda **arguments: partial(usual, **arguments),
    ),
)
