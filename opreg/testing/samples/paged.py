"""Samples for paged attention and for the write to its cache."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opreg import ops
from opreg.accelerator import get_accelerator
from opreg.problems.paged import FP8, FP8_MAX, Scale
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
    draw_size,
    given,
    times,
    varlen,
)
from opreg.testing.samples.varlen import boundaries, indices, one_sequence, ragged


def _factor(scale: Scale) -> float:
    return 1.0 if scale is None else float(scale)


def reference(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None, starts: Tensor | None = None, k_scale: Scale = None, v_scale: Scale = None,
    return_lse: bool = False, **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    wide = torch.promote_types(q.dtype, torch.float32)
    ends = range(len(q) + 1) if cu_seqlens is None else cu_seqlens.tolist()
    out, lse = one_sequence(q, k_cache.flatten(0, 1)[:0], v_cache.flatten(0, 1)[:0], **options)
    for b, length in enumerate(lengths.tolist()):
        pages, own = [b] if block_table is None else block_table[b].tolist(), slice(ends[b], ends[b + 1])
        seen = slice(0 if starts is None else int(starts[b]), length)
        k, v = (cache[pages].flatten(0, 1)[seen].to(wide) for cache in (k_cache, v_cache))
        out[own], lse[own] = one_sequence(q[own], k * _factor(k_scale), v * _factor(v_scale), **options)
    return (out, lse) if return_lse else out


def plain(q: Tensor, k_cache: Tensor, v_cache: Tensor, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    q, k_cache, v_cache = map(attention.as_multiplied, (q, k_cache, v_cache))
    return reference(q, k_cache, v_cache, **options)


def usual(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, block_table: Tensor) -> Tensor:
    """Gather each sequence's pages, and call SDPA with a mask."""
    k, v = (cache[block_table].flatten(1, 2).transpose(1, 2).to(q.dtype) for cache in (k_cache, v_cache))
    mask = torch.arange(k.shape[2], device=q.device) < lengths.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, mask).flatten(1, 2)


def _call(
    lengths: Sequence[int], heads: int, kv_heads: int, size: int, page_size: int | None = 16,
    queries: Sequence[int] | None = None, cache: torch.dtype | None = None, **options: object,
) -> Sample:  # fmt: skip
    """The pages are in random order, and unused entries name page 0. With no `page_size` there is no table."""

    def build(make: Make) -> Arguments:
        counts = [-(-length // page_size) if page_size else 1 for length in lengths]
        shape = sum(counts) + 1, page_size or max(lengths) + 3, kv_heads, size
        arguments = {"q": make.normal(sum(queries) if queries else len(lengths), heads, size)}
        arguments |= {name: make.normal(*shape, dtype=cache) for name in ("k_cache", "v_cache")}
        arguments["lengths"] = indices(make, lengths)
        if page_size:
            pages = (make.uniform(sum(counts), dtype=torch.float32).argsort() + 1).int().split(counts)
            arguments["block_table"] = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        return arguments | ({"cu_seqlens": boundaries(make, queries)} if queries else {}) | given(**options)(make)

    return build


def _poisoned(sample: Sample) -> Sample:
    """The sample with -1 in the table's unused entries, and NaN in every row that is outside the sequences."""

    def build(make: Make) -> Arguments:
        arguments = sample(make)
        table, lengths = arguments["block_table"], arguments["lengths"]
        pages, page_size = arguments["k_cache"].shape[:2]
        key = torch.arange(table.shape[1] * page_size, device=make.device).view(-1, page_size)
        is_inside = (key < lengths[:, None, None]) & (key >= arguments.get("starts", 0 * lengths)[:, None, None])
        is_used = is_inside.new_zeros(pages, page_size).index_put((table,), is_inside)[..., None, None]
        caches = {name: arguments[name].float().where(is_used, torch.nan) for name in ("k_cache", "v_cache")}
        caches = {name: cache.to(arguments[name].dtype) for name, cache in caches.items()}
        return arguments | caches | {"block_table": table.where(is_inside.any(-1), -1)}

    return build


def _heads_before_rows(sample: Sample) -> Sample:
    """The sample with caches in the layout of transformers, or of FlashInfer's HND."""

    def build(make: Make) -> Arguments:
        arguments = sample(make)
        return arguments | {
            n: arguments[n].transpose(1, 2).contiguous().transpose(1, 2) for n in ("k_cache", "v_cache")
        }

    return build


def _typical(make: Make, tokens: int) -> Arguments:
    caches = given(q=(tokens, 8, 32), k_cache=(9, 8, 4, 32), v_cache=(9, 8, 4, 32))(make)
    return caches | {"lengths": make.integers(33, tokens), "block_table": make.integers(9, tokens, 4)}


def _draw_scales(make: Make, rng: Random) -> Arguments:
    return {
        name: rng.choice((None, 0.3, 0.5 + make.uniform(1, dtype=torch.float32))) for name in ("k_scale", "v_scale")
    }


def _drawn(make: Make, rng: Random) -> Arguments:
    heads, kv_heads, size, v_size = varlen.draw_heads(rng)
    lengths = varlen.draw_lengths(make, rng, rng.randint(1, 5), 3000)
    queries = rng.choice((None, None, *[varlen.draw_lengths(make, rng, len(lengths), most) for most in (4, 300)]))
    page_size, cache = rng.choice((None, 1, 16, 16, 48)), rng.choice((None, None, FP8))
    arguments = _call([*lengths[:-1], lengths[-1] + 1], heads, kv_heads, size, page_size, queries, cache)(make)
    return arguments | {
        "q": arguments["q"] * rng.choice((1, 1, 4, 16)),
        "v_cache": arguments["v_cache"][..., :v_size],
        "starts": rng.choice((None, None, make.integers(max(lengths) + 2, len(lengths)))),
        "return_lse": rng.random() < 0.3,
        **varlen.draw_scoring(make, rng, heads),
        **(_draw_scales(make, rng) if cache else {}),
    }


def _decoding(make: Make, tokens: int, lengths: Callable[[int], list[int]], **options: Any) -> Arguments:
    """`tokens` counts the cached tokens of all the sequences."""
    return _call(lengths(tokens), 32, 8, 128, **options)(make)


def _swept(case: SweepCase) -> Arguments:
    return _call(ragged(case.tokens, 8192), 4 * case.heads, case.heads, case.width)(case.make)


def _takes_cache(k_cache: Tensor) -> bool:
    return k_cache.dtype != FP8 or not 0 < get_accelerator(k_cache.device).gpu.arch < 89


def _equal(tokens: int) -> list[int]:
    return [min(tokens, 1024)] * max(tokens // 1024, 1)


_small = partial(_call, [20, 4], 4, 2, 16)
_TENSOR_SCALE = lambda make: indices(make, [0.25], torch.float32)  # noqa: E731
add_record(
    ops.paged_attention,
    Record(
        _typical,
        reference,
        quick={
            "decode": _poisoned(_call([150, 0, 16, 1], 4, 1, 64, return_lse=True)),
            "chunked-prefill": _poisoned(_call([90, 5, 33, 2], 3, 1, 24, 5, [70, 0, 1, 4], window=30, softcap=2.0)),
            "left-padded": _heads_before_rows(
                _call([70, 70], 4, 4, 16, None, starts=lambda make: indices(make, [0, 67]), sinks=(4,))
            ),
            "fp8": _poisoned(_call([70, 9], 2, 1, 32, cache=FP8, k_scale=_TENSOR_SCALE, v_scale=3.0)),
        },
        thorough={
            **{f"head-{size}": _call([33, 67], 2, 1, size) for size in (8, 80, 128, 256, 320)},
            "peaked": _call([200, 9], 2, 1, 32, 1, q=times(30, 2, 2, 32), sinks=(2,), return_lse=True),
            "huge-scores": _call([200, 9], 2, 1, 16, q=times(9000, 2, 2, 16), scale=3e5),
            "no-query-heads": _call([3, 9], 0, 1, 16, return_lse=True),
            "group-40": _call([70, 9], 40, 1, 16, scale=-0.2),
            "speculative": _poisoned(_call([200, 40], 4, 2, 16, 16, [3, 2], starts=lambda m: indices(m, [37, 39]))),
            "fp8-prefill": _poisoned(_call([200, 40], 4, 2, 80, 16, [150, 9], FP8, k_scale=_TENSOR_SCALE, v_scale=3.0)),
            "padded-queries": _call([9], 2, 1, 16, 16, [9], cu_seqlens=lambda m: indices(m, [2, 5]), return_lse=True),
        },
        large={
            "long": _poisoned(_call([33_000], 32, 8, 128)),
            "one-key-head": _poisoned(_call([40_000, 300], 16, 1, 128, sinks=(16,), return_lse=True)),
            "ragged": _poisoned(_call(ragged(60_000, 16_384), 28, 4, 128, return_lse=True)),
            "ragged-fp8": _poisoned(_call(ragged(30_000, 4096), 16, 2, 64, cache=FP8, k_scale=0.5, window=1000)),
            "mixed": _poisoned(_call([5000, 900, 2000, 17], 8, 2, 128, 16, [1, 900, 300, 1], sinks=(8,))),
            "mixed-fp8": _poisoned(_call([3000, 900, 17], 8, 2, 64, 16, [700, 900, 1], FP8, k_scale=0.5)),
            "prefill-without-table": _heads_before_rows(
                _call([900, 700], 8, 2, 128, None, [900, 300], starts=lambda make: indices(make, [37, 0]))
            ),
            "wide-heads": _heads_before_rows(_call([3000, 100], 8, 4, 256, None, softcap=50.0)),
        },
        invalid={
            "heads": (_call([6], 4, 3, 16), ValueError, "a number of heads that divides q's 4"),
            "tokens": (_small(q=(3, 4, 16)), ValueError, "Pass cu_seqlens"),
            "flat-cache": (_small(k_cache=(64, 2, 16)), ValueError, "k_cache must be [pages, page_size, heads, D]"),
            "cache-dtype": (_small(cache=torch.float8_e5m2), TypeError, "k_cache must be a torch.float8_e4m3fn tensor"),
            "table": (_small(block_table=lambda m: m.integers(2, 3, 2)), ValueError, "must have shape [2, 2]"),
            "few-pages": (_call([0, 0, 1], 2, 2, 16, block_table=None), ValueError, "Pass a block_table"),
            "scale": (_small(k_scale=(2,)), ValueError, "k_scale must have one element"),
        },
        confines_nans=False,
        sizes={"forward": (512, 32_768, 65_536, 131_072)},
        benchmarks={
            "32 + 8 heads of 128, sequences of 1,024": partial(_decoding, lengths=_equal),
            "one sequence": partial(_decoding, lengths=lambda tokens: [tokens]),
            "ragged": partial(_decoding, lengths=partial(ragged, longest=8192)),
            "fp8": partial(_decoding, lengths=_equal, cache=FP8),
        },
        eager=lambda **arguments: partial(usual, **arguments),
        plain=plain,
        drawn=_drawn,
        sweep=Sweep(_swept, (64, 96, 128, 256), width_offsets=(), width_is_per_head=True),
    ),
)
add_claim(
    ops.paged_attention,
    "cuda",
    lambda q, k_cache, v_cache, **options: varlen.hopper_claims(q, k_cache, v_cache, **options),
)
add_claim(
    ops.paged_attention,
    "triton",
    lambda q, k_cache, v_cache, **options: varlen.triton_claims(q, v_cache) and _takes_cache(k_cache),
)


def write_reference(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale = None, v_scale: Scale = None
) -> None:
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        rows = x / _factor(scale)
        for row, slot in zip(rows.clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8 else rows, slots.tolist()):
            if slot >= 0:
                cache[divmod(slot, cache.shape[1])] = row


def usual_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    for x, cache in ((k, k_cache), (v, v_cache)):
        cache.flatten(0, 1)[slots] = x.to(cache.dtype)


def _write(
    make: Make, tokens: int, heads: int = 4, size: int = 16, page_size: int = 16, cache: torch.dtype | None = None,
    skipped: float = 0.0, **options: object,
) -> Arguments:  # fmt: skip
    pages = -(-max(tokens, 320) // page_size)
    slots = make.uniform(pages * page_size, dtype=torch.float32).argsort()[:tokens]
    caches = {name: make.normal(pages, page_size, heads, size, dtype=cache) for name in ("k_cache", "v_cache")}
    arguments = given(k=(tokens, heads, size), v=(tokens, heads, size))(make) | caches
    return arguments | {"slots": slots.where(make.uniform(tokens) >= skipped, -1)} | given(**options)(make)


def _drawn_write(make: Make, rng: Random) -> Arguments:
    (_, heads, size, v_size), cache = varlen.draw_heads(rng), rng.choice((None, FP8))
    arguments = _write(make, draw_size(make, rng, 300), heads, size, rng.choice((1, 16, 48)), cache, 0.2)
    narrower = {name: arguments[name][..., :v_size] for name in ("v", "v_cache")}
    return arguments | narrower | (_draw_scales(make, rng) if cache else {})


def _swept_write(case: SweepCase) -> Arguments:
    k, v = (case.rows(case.tokens, case.heads, case.width) for _ in range(2))
    return _write(case.make, case.tokens, case.heads, case.width) | {"k": k, "v": v}


_five = partial(_write, tokens=5)
add_record(
    ops.write_kv_cache,
    Record(
        _write,
        write_reference,
        quick={
            "skipped": _heads_before_rows(partial(_write, tokens=40, size=24, page_size=5, skipped=0.3)),
            "all-skipped": partial(_five, skipped=2.0),
            "fp8": partial(_five, cache=FP8, k=times(200, 5, 4, 16), k_scale=_TENSOR_SCALE, v_scale=3.0),
        },
        invalid={
            "heads": (partial(_five, k=(5, 2, 16)), ValueError, "k must have shape [5, 4, 16]"),
            "slots": (partial(_five, slots=lambda m: m.integers(9, 4)), ValueError, "slots must have shape [5]"),
            "scale": (partial(_five, v_scale=0.0), ValueError, "v_scale must be positive"),
        },
        benchmarks={
            "8 heads of 128": partial(_write, heads=8, size=128),
            "fp8": partial(_write, heads=8, size=128, cache=FP8),
        },
        eager=lambda **arguments: partial(usual_write, **arguments),
        drawn=_drawn_write,
        sweep=Sweep(_swept_write, (64, 96, 128, 256), width_offsets=(), width_is_per_head=True),
    ),
)
for _backend in ("cuda", "triton"):
    add_claim(ops.write_kv_cache, _backend, lambda k_cache, **options: _takes_cache(k_cache))
