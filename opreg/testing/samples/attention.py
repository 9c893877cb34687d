"""Samples for attention."""

from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import ops
from opreg.accelerator import get_accelerator
from opreg.problems.softmax import as_list
from opreg.testing.samples import (
    Arguments,
    Make,
    Record,
    Sample,
    Sweep,
    SweepCase,
    add_claim,
    add_record,
    draw_size,
    given,
    softmax,
    times,
    varlen,
)
from opreg.testing.samples.softmax import draw_mask_and_bias, mask_of


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: softmax.Bias = None,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention by its definition. In half precision, the scores are float32 and the probabilities are rounded."""
    head = torch.arange(q.shape[-3], device=q.device) // max(q.shape[-3] // max(k.shape[-3], 1), 1)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = torch.einsum("...qd,...kd->...qk", q.to(wide), k.to(wide)[..., head, :, :])
    weights = softmax.reference(scores, mask, bias, q.shape[-1] ** -0.5 if scale is None else scale, causal, q.dtype)
    return torch.einsum("...qk,...kd->...qd", weights, v[..., head, :, :])


def as_multiplied(x: Tensor) -> Tensor:
    """`x` with the 21 bits that a GPU's products keep of a float32."""
    return x + (((x.detach().view(torch.int32) + 4) & -8).view(x.dtype) - x).detach() if x.dtype == torch.float32 else x


def plain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return reference(as_multiplied(q), as_multiplied(k), as_multiplied(v), **options)


def usual(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, bias: Tensor | None = None, causal: bool = False
) -> Tensor:
    """SDPA, which takes four dimensions and one mask."""
    if bias is not None:
        mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
    query, key, value = (x.flatten(0, -4) if x.ndim > 4 else x for x in (q, k, v))
    mask = mask.flatten(0, -4) if mask is not None and mask.ndim > 4 else mask
    grouped = query.shape[-3] != key.shape[-3]
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=grouped).view(q.shape)


def _call(
    lead: tuple[int, ...], queries: int, keys: int, size: int, kv_heads: int | None = None, **options: object
) -> Sample:
    """`lead` ends with the heads."""
    kv = (*lead[:-1], kv_heads or lead[-1], keys, size)
    return given(**{"q": (*lead, queries, size), "k": kv, "v": kv, **options})


def _triangle(lead: tuple[int, ...], queries: int, keys: int, size: int) -> Sample:
    """`lead` ends with the rows that share the bias, and the heads."""
    *batch, rows, heads = lead
    return _call(
        lead, queries, keys, size, mask=mask_of(*batch, rows, 1, 1, keys), bias=(*batch, 1, heads, queries, keys)
    )


def _permuted(sample: Sample) -> Sample:
    """The sample in a model's layout: heads next to the channels in memory, and the bias's heads innermost."""

    def build(make: Make) -> Arguments:
        arguments = sample(make)
        for name in ("q", "k", "v"):
            arguments[name] = arguments[name].transpose(-2, -3).contiguous().transpose(-2, -3)
        return arguments | {"bias": arguments["bias"].movedim(-3, -1).contiguous().movedim(-1, -3)}

    return build


def _nothing_left(make: Make, sample: Sample = _triangle((3, 1), 4, 150, 16)) -> Arguments:  # noqa: B008
    """One matrix is masked whole. Of the others' queries, one has a bias of -inf and one a leading tile of it."""
    arguments = sample(make)
    mask, bias = arguments["mask"], arguments["bias"]
    mask[0], mask[..., 7], bias[..., 7] = False, False, torch.nan
    bias[..., 1, :], bias[..., 2, :130] = -torch.inf, -torch.inf
    return arguments


def _openfold(make: Make) -> Arguments:
    arguments = _permuted(_triangle((3, 2), 9, 20, 16))(make)
    return arguments | {"mask": None, "bias": [(-1e4 * ~arguments["mask"]).to(make.dtype), arguments["bias"]]}


def _with_key_bias(sample: Sample, dtype: torch.dtype | None = None) -> Sample:
    """The sample with its mask as a bias, as OpenFold passes it. `dtype` is that of both biases."""

    def build(make: Make) -> Arguments:
        arguments, wanted = sample(make), dtype or make.dtype
        key_bias = max(-1e9, torch.finfo(wanted).min) * ~arguments["mask"]
        return arguments | {"mask": None, "bias": [key_bias.to(wanted), arguments["bias"].to(wanted)]}

    return build


def _float32_bias(sample: Sample) -> Sample:
    """A bias so far from zero that half precision would round its differences away."""

    def build(make: Make) -> Arguments:
        arguments = sample(make)
        return arguments | {"bias": 8 + make.normal(*arguments["bias"].shape, dtype=torch.float32)}

    return build


def _unshared(lead: tuple[int, ...], queries: int, keys: int, size: int) -> Sample:
    """Each head of each sample has a bias of its own, as in AlphaFold 3's attention among tokens."""
    return _call(lead, queries, keys, size, mask=mask_of(*lead[:-1], 1, 1, keys), bias=(*lead, queries, keys))


def _peaked(make: Make) -> Arguments:
    """Scores of up to ±100, so that most queries give one key nearly all the weight."""
    return _triangle((4, 1), 40, 100, 32)(make) | given(q=times(8, 4, 1, 40, 32), k=times(4, 4, 1, 100, 32))(make)


def _one_key(make: Make) -> Arguments:
    """Each query has one key left, so that the gradients of q, k and the bias cancel to nothing."""
    mask = torch.arange(70, device=make.device) == make.integers(70, 4, 1, 1, 1)
    return _triangle((4, 1), 30, 70, 32)(make) | {"mask": mask}


def _fused_projection(make: Make) -> Arguments:
    """q, k and v are slices of rows whose length is no multiple of 16 bytes."""
    heads = make.normal(2, 128, 772)[..., :768].unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
    return dict(zip("qkv", heads))


def _drawn(make: Make, rng: Random) -> Arguments:
    """A third of the calls are as in protein models, a third as in language models, and the rest anything."""
    style, kv_heads = rng.choice(("pair bias", "no bias", "any")), rng.randint(1, 3)
    keys = draw_size(make, rng, 400)
    queries = rng.choice((keys, keys, 1, draw_size(make, rng, 400)))
    if style == "pair bias":
        lead, size = (*rng.choice(((), (2,))), rng.randint(1, 9), kv_heads), rng.choice((16, 24, 32, 32, 48, 64))
        sample = rng.choice((_triangle, _triangle, _unshared))(lead, queries, keys, size)
        arguments = rng.choice((sample, sample, _with_key_bias(sample), _float32_bias(sample)))(make)
    else:
        lead = (*rng.choice(((), (1,), (2,), (3,), (2, 3))), kv_heads * rng.choice((1, 1, 2, 4)))
        size = rng.choice((4, 20, 32, 48, 64, 64, 128, 256))
        options = draw_mask_and_bias(make, rng, (*lead, queries, keys))
        if style == "no bias":
            options |= {"bias": None, "scale": rng.choice((None, None, 0.05))}
        else:
            options["scale"] = rng.choice((None, 0.3, -0.2))
            options["v"] = (*lead[:-1], kv_heads, keys, rng.choice((size, 24)))
        arguments = _call(lead, queries, keys, size, kv_heads, **options)(make)
    return arguments | {"q": arguments["q"] * rng.choice((1, 1, 4, 16))}


def _hopper_claims(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, bias: softmax.Bias = None, **options: Any
) -> bool:
    """What the op's docstring promises of the cuda backend, for 16-byte aligned heads."""
    heads = q.element_size() == 2 and q.shape[-1] in range(8, 65, 8) and q.shape[-3::2] == v.shape[-3::2]
    aligned = all(
        x.stride(-1) == 1 and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:-1])) for x in (q, k, v)
    )
    biases = as_list(bias)
    paired = any(x.shape[-2:] == (q.shape[-2], k.shape[-2]) for x in biases)
    by_query = [x for x in (mask, *biases) if x is not None and x.shape[-2:-1] not in ((), (1,))]
    by_key = len(by_query) <= 1 and all(x.dtype != torch.float64 for x in biases) and not options.get("causal")
    usual = (options.get("scale") or 1) > 0 and q.numel() * k.numel() > 0
    return get_accelerator(q.device).gpu.arch == 90 and heads and aligned and paired and by_key and usual


def _pairs(make: Make, tokens: int, size: int = 32) -> Arguments:
    """A token is a residue: N of them make N rows of N x N scores."""
    return _triangle((1, tokens, 4), tokens, tokens, size)(make)


def _swept(case: SweepCase) -> Arguments:
    """Scores of [tokens, tokens], for `case.heads` rows of two heads that share the bias."""
    q, k, v = (case.rows(1, case.heads, 2, case.tokens, case.width) for _ in range(3))
    mask, bias = mask_of(1, case.heads, 1, 1, case.tokens), (1, 1, 2, case.tokens, case.tokens)
    return given(q=q, k=k, v=v, mask=mask, bias=bias)(case.make)


# The calls that OpenFold and AlphaFold 3 make, beyond the typical one. The cuda backend takes each.
MODEL_CALLS = {
    "openfold": _with_key_bias(_permuted(_triangle((5, 2), 70, 70, 32))),
    "openfold-float32": _with_key_bias(_permuted(_triangle((5, 2), 70, 70, 8)), torch.float32),
    "float32-bias": _float32_bias(_triangle((5, 1), 70, 130, 32)),
    "head-24": _triangle((5, 1), 33, 67, 24),
    "head-48": _triangle((5, 1), 33, 67, 48),
    "unshared": _unshared((2, 2), 130, 136, 48),
    "unshared-float32": _float32_bias(_unshared((1, 2), 70, 132, 24)),
    "unshared-permuted": _with_key_bias(_permuted(_unshared((2, 3), 67, 67, 24))),
}
_small = partial(_call, (2, 4), 6, 6, 16)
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
            "peaked": _peaked,
            "absent-bias": _call(
                (2,), 5, 8, 16, bias=lambda m: [None, m.normal(5, 8)], mask=mask_of(8, dtype=torch.uint16)
            ),
            "one-key": _one_key,
        },
        thorough={
            **{f"head-{size}": _triangle((3, 1), 33, 67, size) for size in (8, 64, 80, 128, 256, 320)},
            **MODEL_CALLS,
            "unshared-nothing-left": partial(_nothing_left, sample=_unshared((3, 1), 4, 152, 16)),
            "mask-and-key-bias": _call(
                (5, 2), 20, 70, 40, mask=mask_of(5, 1, 1, 70), bias=lambda m: [m.normal(2, 20, 70), m.normal(70)]
            ),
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
            "batch-65537": _triangle((65537, 1), 3, 20, 16),
            "fused-projection": _fused_projection,
            "many-iterations": _permuted(_triangle((2, 37, 4), 300, 300, 32)),
            "many-unshared": _unshared((5, 16), 400, 400, 24),
            "long-causal": _call((1, 8), 1000, 1500, 128, kv_heads=2, causal=True),
        },
        invalid={
            "heads": (_small(kv_heads=3), ValueError, "a number of heads that divides q's 4"),
            "head-size": (_small(k=(2, 4, 6, 8)), ValueError, "k must have shape [2, 4, 6, 16]"),
            "lengths": (_small(v=(2, 4, 7, 16)), ValueError, "v must have shape [2, 4, 6, 16]"),
            "no-heads": (given(q=(6, 16), k=(6, 16), v=(6, 16)), ValueError, "[..., H, S, D]"),
            "mask-rank": (_small(mask=mask_of(2, 6, 6)), ValueError, "Insert dimensions"),
            "float-mask": (_small(mask=(6, 6)), TypeError, "`bias=mask`"),
        },
        repeats_by_default=False,
        confines_nans=False,
        sizes={"forward": (128, 256, 512), "training": (128, 256, 512)},
        benchmarks={
            "4 heads of 32, pair bias and key mask": _pairs,
            "permuted": lambda make, tokens: _permuted(lambda make: _pairs(make, tokens))(make),
            **{f"heads of {size}": partial(_pairs, size=size) for size in (16, 24, 48, 64)},
            "3/4 of the tokens": lambda make, n: _pairs(make, 3 * n // 4),
            "few long rows": lambda make, n: _triangle((1, n // 4, 8), 5 * n // 4, 5 * n // 4, 32)(make),
            "OpenFold's two biases": lambda make, n: _with_key_bias(_permuted(lambda make: _pairs(make, n)))(make),
            "float32 bias": lambda make, n: _float32_bias(lambda make: _pairs(make, n))(make),
            "unshared bias": lambda make, n: _unshared((1, 4, 16), 3 * n // 2, 3 * n // 2, 48)(make),
            "causal, no bias": lambda make, n: _call((2, 16), 4 * n, 4 * n, 128, causal=True)(make),
        },
        eager=lambda **arguments: partial(usual, **arguments),
        plain=plain,
        drawn=_drawn,
        sweep=Sweep(_swept, (16, 32, 32, 48, 64), width_offsets=(), most_tokens=700, compute_bound=True),
        memory={
            "shared-mask": lambda make, n: _call((32, 2), 32 * n, 32 * n, 64, mask=mask_of(32 * n, 32 * n))(make),
            "grouped-mask": lambda make, n: _call((4, 8), 16 * n, 16 * n, 64, 2, mask=mask_of(4, 1, 1, 16 * n))(make),
            "head-256": lambda make, n: _call((8, 4), 16 * n, 16 * n, 256, bias=(1, 4, 16 * n, 16 * n))(make),
        },
    ),
)
add_claim(ops.attention, "cuda", _hopper_claims)
add_claim(ops.attention, "triton", lambda q, v, **options: varlen.triton_claims(q, v))
