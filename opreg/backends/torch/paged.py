"""Reading and writing a paged KV cache in torch."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from opreg.backends.torch import cast, upcast, varlen, without_autocast
from opreg.backends.torch.cpu import BLOCK, is_eager_on_cpu
from opreg.backends.torch.quantization_cpu import fp8_as_half
from opreg.kernels.replay import ceil_div
from opreg.problems.paged import FP8, FP8_MAX, CacheWrite, Paged, Scale

_WIDEST = torch.complex128  # torch copies indexed rows an element at a time, so the widest dtype is the quickest


def _scales(scale: float | Tensor) -> bool:
    return isinstance(scale, Tensor) or scale != 1


def _number(scale: float | Tensor, beside: Tensor) -> float | Tensor:
    return upcast(scale, beside).reshape(()) if isinstance(scale, Tensor) else scale


def _scaled(rows: Tensor, scale: float | Tensor, q: Tensor) -> Tensor:
    """Rows of a cache, upcast and scaled."""
    x = upcast(fp8_as_half(rows) if rows.dtype == FP8 and is_eager_on_cpu(rows) else rows, q)
    return x * _number(scale, x) if _scales(scale) else x


def _sequences(problem: Paged) -> Iterator[list[Tensor]]:
    """For each sequence, the rows of the two caches that its queries see. Whole pages are the quickest to copy."""
    table, page_size, lengths = problem.block_table, problem.k.shape[1], problem.lengths.tolist()
    sees_all = problem.starts is None and problem.scoring.window is None and problem.cu_seqlens is None
    for b, (first, end) in enumerate(zip([0] * len(lengths) if sees_all else problem.first_keys().tolist(), lengths)):
        if first == end:
            rows = [cache.new_empty(0, *cache.shape[2:]) for cache in (problem.k, problem.v)]
        elif table is None:
            rows = [cache[b, first:end] for cache in (problem.k, problem.v)]
        else:
            pages, skip = table[b, first // page_size : ceil_div(end, page_size)], first % page_size
            rows = [_pages(cache, pages).flatten(0, 1)[skip : skip + end - first] for cache in (problem.k, problem.v)]
        yield rows


def _pages(cache: Tensor, pages: Tensor) -> Tensor:
    return cache.index_select(0, pages) if cache.is_cpu else cache[pages]  # a GPU's would copy a strided cache whole


def _by_sequence(problem: Paged) -> varlen.Attended:
    q = problem.q
    boundaries = range(len(q) + 1) if problem.cu_seqlens is None else problem.cu_seqlens.tolist()
    parts = [
        varlen.attend(problem, q[start:end], _scaled(k, problem.k_scale, q), _scaled(v, problem.v_scale, q))
        for (start, end), (k, v) in zip(pairwise(boundaries), _sequences(problem))
    ]
    if parts and (boundaries[0], boundaries[-1]) == (0, len(q)):
        return varlen.Attended.join(parts)
    no_keys = q.new_zeros(0, *problem.k.shape[2:]), q.new_zeros(0, *problem.v.shape[2:])
    before, after = (varlen.attend(problem, x, *no_keys) for x in (q[: boundaries[0]], q[boundaries[-1] :]))
    return varlen.Attended.join([before, *parts, after])


def _masked(problem: Paged) -> varlen.Attended:
    varlen.assert_rules(problem)
    q, lengths, table = problem.q, problem.lengths[:, None], problem.block_table
    pages, page_size = problem.k.shape[:2]
    key = torch.arange(problem.capacity if pages else 0, device=q.device)
    sequence = torch.arange(lengths.shape[0], device=q.device)[:, None]
    is_read = (key >= problem.first_keys()[:, None]) & (key < lengths)  # [sequences, keys]
    page = sequence if table is None else table[:, key // page_size].clamp(0, pages - 1)
    caches = (problem.k, problem.k_scale), (problem.v, problem.v_scale)
    # The rows that are not read may hold NaN, which a weight of zero would not hide.
    k, v = (_scaled(x[page, key % page_size], scale, q).where(is_read[..., None, None], 0) for x, scale in caches)
    if problem.cu_seqlens is None:
        return varlen.Attended(*[x[:, 0] for x in varlen.attend(problem, q[:, None], k, v, is_read[:, None])])
    query_sequence, from_end = varlen.locate(problem.cu_seqlens, q.shape[0])
    keep = (query_sequence[:, None, None] == sequence) & is_read
    keep &= varlen.in_reach(problem.scoring, lengths - key - from_end[:, None, None])
    return varlen.attend(problem, q, k.flatten(0, 1), v.flatten(0, 1), keep.flatten(1))


def paged_attention(problem: Paged) -> Tensor | tuple[Tensor, Tensor]:
    q, (kv_heads, head_dim) = problem.q, problem.k.shape[2:]
    for_each_key = kv_heads * head_dim + q.shape[1] * (1 if problem.cu_seqlens is None else q.shape[0])
    on_host = varlen.reads_on_host(problem, problem.sequences * problem.capacity * for_each_key)
    if on_host:
        problem.check_values()
    out, row_max, row_sum = _by_sequence(problem) if on_host else _masked(problem)
    return cast(out, q.dtype) if problem.lse is None else (cast(out, q.dtype), row_max + row_sum.log())


def is_plain_decode(problem: Paged) -> bool:
    """Whether `decode` applies: each sequence has one query, whose weights are a plain softmax."""
    is_plain = problem.sinks is None and problem.scoring.softcap is None and problem.lse is None
    return is_plain and problem.cu_seqlens is None and problem.q.numel() > 0 and problem.v.numel() > 0


def decode(problem: Paged) -> Tensor:
    """`paged_attention` on a CPU, once the indices are checked. It upcasts as many keys at a time as stay in cache."""
    q, (kv_heads, head_dim), parts = problem.q, problem.k.shape[2:], []
    step = max(1, BLOCK // (kv_heads * head_dim))
    groups = (upcast(q) * problem.scoring.scale).unflatten(1, (kv_heads, -1))
    with without_autocast(q):
        for group, (k, v) in zip(groups, _sequences(problem)):
            scores = [group @ _scaled(x, problem.k_scale, q).permute(1, 2, 0) for x in k.split(step)]
            pieces = zip(torch.cat(scores, -1).softmax(-1).split(step, -1), v.split(step))
            terms = (weights @ _scaled(x, problem.v_scale, q).transpose(0, 1) for weights, x in pieces)
            parts.append(reduce(Tensor.add_, terms))
    return cast(torch.stack(parts).flatten(1, 2), q.dtype)


def _as_stored(x: Tensor, cache: Tensor, scale: float | Tensor) -> Tensor:
    if _scales(scale):
        x = upcast(x) / _number(scale, x)
    return cast(x.clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8 else x, cache.dtype)


def write_kv_cache(problem: CacheWrite) -> None:
    slots, page_size = problem.slots, problem.k_cache.shape[1]
    if problem.capacity == 0 or slots.shape[0] == 0:
        return varlen.assert_rules(problem)
    is_kept, token = slots >= 0, None
    if not (slots.is_cpu and varlen.has_values(slots) and is_kept.all()):
        # Dropping the skipped tokens would make a GPU wait for their number. So each repeats the write of a kept token
        # instead, and if none is kept, the cache's first row is written back as it is.
        token = torch.where(is_kept, torch.arange(slots.shape[0], device=slots.device), slots.argmax())
        slots = slots[token].clamp(min=0)
    place = slots // page_size, slots % page_size
    for x, cache, scale in (problem.k, problem.k_cache, problem.k_scale), (problem.v, problem.v_cache, problem.v_scale):
        rows = _as_stored(x, cache, scale)
        cache[place] = rows if token is None else torch.where(is_kept.any(), rows[token], cache[0, 0])


def has_flat_rows(problem: CacheWrite) -> bool:
    """Whether each cache's pages follow each other evenly, so that a slot indexes a view of it."""
    return all(cache.stride(0) == cache.shape[1] * cache.stride(1) for cache in (problem.k_cache, problem.v_cache))


def write_rows(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale
) -> None:
    """`write_kv_cache` on a CPU, for caches that `has_flat_rows` accepts."""
    if slots.numel() and int(slots.min()) < 0:
        is_kept = slots >= 0
        k, v, slots = k[is_kept], v[is_kept], slots[is_kept]
    for x, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        target, rows = cache.flatten(0, 1), _as_stored(x, cache, 1 if scale is None else scale)
        if (target.data_ptr() | rows.data_ptr()) % _WIDEST.itemsize == 0:  # `view` checks only offsets and strides
            with suppress(RuntimeError):
                target, rows = target.view(_WIDEST), rows.view(_WIDEST)
        target.index_put_((slots,), rows)
