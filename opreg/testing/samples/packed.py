"""Samples for packed attention."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import ops
from opreg.testing.samples import (
    Arguments,
    Make,
    Record,
    Sample,
    Sweep,
    SweepCase,
    add_claim,
    add_record,
    attention,
    given,
    times,
    varlen,
)
from opreg.testing.samples.varlen import boundaries, indices, one_sequence, ragged


def reference(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None = None, **options: Any
) -> Tensor:
    query_ends, key_ends = cu_seqlens.tolist(), (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist()
    spans = [
        ((0, query_ends[0]), (0, 0)),
        *[(a, b) for a, b in zip(pairwise(query_ends), pairwise(key_ends)) if a[0] < a[1]],
        ((query_ends[-1], None), (0, 0)),
    ]
    return torch.cat([one_sequence(q[slice(*a)], k[slice(*b)], v[slice(*b)], **options)[0] for a, b in spans])


def plain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    q, k, v = map(attention.as_multiplied, (q, k, v))
    return reference(q, k, v, **options)


def _by_sequence(q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
    parts = []
    for sequence in zip(q.split(lengths), k.split(lengths), v.split(lengths)):
        query, key, value = (x.transpose(0, 1)[None] for x in sequence)
        parts.append(F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True))
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def usual(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Callable[[], Tensor]:
    """SDPA on each sequence in turn."""
    return partial(_by_sequence, q, k, v, cu_seqlens.diff().tolist())


def _call(
    lengths: Sequence[int], heads: int, kv_heads: int, size: int, keys: Sequence[int] | None = None, **options: object
) -> Sample:
    kv = sum(keys or lengths), kv_heads, size
    ends = {"cu_seqlens": partial(boundaries, lengths=lengths)}
    ends |= {"cu_seqlens_k": partial(boundaries, lengths=keys)} if keys else {}
    return given(**{"q": (sum(lengths), heads, size), "k": kv, "v": kv, **ends, **options})


def _padded(make: Make) -> Arguments:
    """NaN fills the tokens before the first sequence and after the last."""
    arguments = _call([40], 4, 4, 16, sinks=(4,))(make) | {"cu_seqlens": boundaries(make, [5, 0, 20], 3, torch.int64)}
    for name in "qkv":
        arguments[name][:3] = arguments[name][28:] = torch.nan
    return arguments


def _fused_projection(make: Make) -> Arguments:
    q, k, v = make.normal(700, 12, 128).split([8, 2, 2], 1)
    return {"q": q, "k": k, "v": v, "cu_seqlens": boundaries(make, [300, 1, 399])}


def _drawn(make: Make, rng: Random) -> Arguments:
    heads, kv_heads, size, v_size = varlen.draw_heads(rng)
    lengths = varlen.draw_lengths(make, rng, rng.randint(1, 5), 400)
    keys = rng.choice((lengths, lengths, varlen.draw_lengths(make, rng, len(lengths), 400)))
    (before, after), dtype = rng.choices((0, 0, 3), k=2), rng.choice((torch.int32, torch.int64))
    return {
        "q": make.normal(before + sum(lengths) + after, heads, size) * rng.choice((1, 1, 4, 16)),
        "k": make.normal(before + sum(keys) + after, kv_heads, size),
        "v": make.normal(before + sum(keys) + after, kv_heads, v_size),
        "cu_seqlens": boundaries(make, lengths, before, dtype),
        "cu_seqlens_k": None if keys is lengths else boundaries(make, keys, before, dtype),
        "causal": rng.random() < 0.7,
        **varlen.draw_scoring(make, rng, heads),
    }


def _batch(make: Make, tokens: int, length: int | None = None, size: int = 128) -> Arguments:
    """Sequences of `length` tokens, or by default of ragged lengths. A token has 4,096 channels in q and 1,024 in k."""
    lengths = [length] * (tokens // length) if length and tokens >= length else ragged(tokens, 4096)
    return _call(lengths, 4096 // size, 1024 // size, size)(make)


def _swept(case: SweepCase) -> Arguments:
    q, k, v = (case.rows(case.tokens, heads, case.width) for heads in (4 * case.heads, case.heads, case.heads))
    return {"q": q, "k": k, "v": v, "cu_seqlens": boundaries(case.make, ragged(case.tokens, 2048))}


_small = partial(_call, [2, 4], 4, 2, 16)
add_record(
    ops.packed_attention,
    Record(
        lambda make, tokens: _call([tokens // 3, 0, tokens - tokens // 3], 8, 4, 32)(make),
        reference,
        quick={
            "window-and-cap": _call([70, 1, 9], 3, 1, 24, window=20, softcap=2.0, v=(80, 1, 16)),
            "padded-with-sinks": _padded,
            "other-keys": _call([5, 40, 3, 0], 2, 1, 16, keys=[70, 9, 0, 4]),
            "peaked": _call([75], 1, 1, 32, q=times(8, 75, 1, 32), k=times(4, 75, 1, 32), causal=False, sinks=(1,)),
        },
        thorough={
            **{f"head-{size}": _call([33, 67], 2, 1, size) for size in (8, 64, 80, 128, 256, 320)},
            "two-sided-window": _call([150, 7], 2, 2, 16, keys=[140, 30], causal=False, window=33, scale=-0.2),
            "window-of-one": _call([9, 70], 2, 1, 16, window=1, scale=0.0),
            "many-sequences": _call([1, 0, 2] * 50, 1, 1, 16),
            "absent-sink": _call([3, 9], 2, 2, 16, keys=[0, 9], sinks=lambda m: indices(m, [-torch.inf, 30], m.dtype)),
            "no-query-heads": _call([3, 9], 0, 1, 16, sinks=(0,)),
            "no-sequences": _small(cu_seqlens=lambda make: indices(make, [0])),
        },
        large={
            "fused-projection": _fused_projection,
            "long": _call([3000, 1, 129, 1500], 8, 2, 128),
            "long-window": _call([3000, 700], 14, 2, 64, window=513, softcap=30.0, sinks=(14,)),
            "long-narrow-heads": _call([2000, 300], 8, 2, 64),
            "long-peaked": _call([900], 4, 1, 128, q=times(4, 900, 4, 128)),
            "wide-heads": _call([600, 300], 4, 2, 256),
            "sequences-20000": _call([0] * 19_900 + [3] * 100, 2, 1, 64),
        },
        invalid={
            "heads": (_call([6], 4, 3, 16), ValueError, "a number of heads that divides q's 4"),
            "head-size": (_small(k=(6, 2, 8)), ValueError, "k must have shape [6, 2, 16]"),
            "batched": (_small(q=(1, 6, 4, 16)), ValueError, "q must be [tokens, heads, D]"),
            "other-tokens": (_small(k=(7, 2, 16), v=(7, 2, 16)), ValueError, "Pass cu_seqlens_k"),
            "list": (_small(cu_seqlens=[0, 6]), TypeError, "cu_seqlens must be an int32 or int64 tensor"),
            "window": (_small(window=-1), ValueError, "Pass None for no window"),
            "softcap": (_small(softcap=0.0), ValueError, "Pass None for no cap"),
            "sinks": (_small(sinks=(2,)), ValueError, "sinks must have shape [4]"),
        },
        confines_nans=False,
        sizes={"forward": (4096, 16384), "training": (4096, 16384)},
        benchmarks={
            "32 + 8 heads of 128, sequences of 1,024": partial(_batch, length=1024),
            "sequences of 256": partial(_batch, length=256),
            "sequences of 8,192": partial(_batch, length=8192),
            "ragged": _batch,
            "ragged, heads of 64": partial(_batch, size=64),
            "ragged, heads of 256": partial(_batch, size=256),
        },
        eager=usual,
        plain=plain,
        drawn=_drawn,
        sweep=Sweep(
            _swept, (64, 96, 128, 256), width_offsets=(), most_tokens=8000, width_is_per_head=True, compute_bound=True
        ),
    ),
)
add_claim(ops.packed_attention, "cuda", varlen.hopper_claims)
add_claim(ops.packed_attention, "triton", lambda q, v, **options: varlen.triton_claims(q, v))
