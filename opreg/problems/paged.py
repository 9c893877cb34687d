"""Checks the calls that read and write a paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.spec import TensorSpec, arithmetic_dtype, like
from opreg.problems.varlen import (
    Indexed,
    Rule,
    Varlen,
    boundary_rules,
    check_heads,
    check_positive,
    check_rank,
    check_scoring,
)

FP8 = torch.float8_e4m3fn
FP8_MAX, FP8_ARCH = 448.0, 89
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, FP8)
DECODE_ROWS = 32

Scale = float | Tensor | None


@dataclass(frozen=True, eq=False, repr=False)
class Paged(Varlen):
    """Attention to the caches k and v."""

    lengths: Tensor
    block_table: Tensor | None
    starts: Tensor | None
    k_scale: float | Tensor
    v_scale: float | Tensor

    @property
    def out(self) -> TensorSpec:
        return self.outputs[0]

    @property
    def lse(self) -> TensorSpec | None:
        return self.outputs[1] if len(self.outputs) > 1 else None

    @property
    def sequences(self) -> int:
        return self.lengths.shape[0]

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def decodes(self) -> bool:
        """Whether a sequence has few queries for each key head, on average, so that reading the cache is the work."""
        return self.cu_seqlens is None or self.q.shape[0] * self.group <= DECODE_ROWS * self.sequences

    def first_keys(self) -> Tensor:
        """For each sequence, the first key that any of its queries sees. Without a query, that is its length."""
        lengths = self.lengths.long()
        queries = torch.ones_like(lengths) if self.cu_seqlens is None else self.cu_seqlens.diff()
        first = (lengths - queries - self.scoring.reach()[0]).clamp(min=0)
        first = first if self.starts is None else first.maximum(self.starts)
        return torch.where(queries > 0, first.minimum(lengths), lengths)

    def rules(self) -> list[Rule]:
        return self._rules_of_lengths() + self._rules_of_table()

    def rules_in_doubt(self) -> list[Rule]:
        """Finding the table's entries that are read takes longer than a short sequence's attention."""
        table = self.block_table
        all_exist = table is None or not table.numel() or 0 <= int(table.min()) <= int(table.max()) < self.k.shape[0]
        return self._rules_of_lengths() if all_exist else self.rules()

    def _rules_of_lengths(self) -> list[Rule]:
        lengths = self.lengths
        rules = [] if self.cu_seqlens is None else boundary_rules("cu_seqlens", self.cu_seqlens, self.q.shape[0])
        fits = "lie between 0 and the tokens that a sequence's pages hold"
        rules.append(Rule("lengths", fits, lengths, (lengths < 0) | (lengths.long() > self.capacity)))
        if self.starts is not None:
            rules.append(Rule("starts", "not be negative", self.starts, self.starts < 0))
        return rules

    def _rules_of_table(self) -> list[Rule]:
        if (table := self.block_table) is None:
            return []
        (pages, page_size), lengths = self.k.shape[:2], self.lengths[:, None]
        page_start = torch.arange(table.shape[1], device=table.device) * page_size
        is_read = page_start.maximum(self.first_keys()[:, None]) < lengths.minimum(page_start + page_size)
        outside = is_read & ((table < 0) | (table >= pages))
        return [Rule("block_table", "name a page of the cache wherever keys are read", table, outside)]


@dataclass(frozen=True, eq=False, repr=False)
class CacheWrite(Indexed):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: float | Tensor
    v_scale: float | Tensor

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[0] * self.k_cache.shape[1]

    def rules(self) -> list[Rule]:
        return [Rule("slots", "be less than the cache's rows", self.slots, self.slots.long() >= self.capacity)]

    def rules_in_doubt(self) -> list[Rule]:
        return self.rules() if self.slots.numel() and int(self.slots.max()) >= self.capacity else []


def split_scale(scale: float | Tensor) -> tuple[float, Tensor | None]:
    """A scale as a number, times the only element of a tensor if there is one."""
    return (1.0, scale) if isinstance(scale, Tensor) else (scale, None)


def why_not_fp8(cache: Tensor, arch: int) -> str | None:
    """Why no kernel can take this cache on an NVIDIA GPU of that architecture, or None."""
    if cache.dtype == FP8 and 0 < arch < FP8_ARCH:
        return f"the GPU is sm_{arch}, and an fp8 cache needs sm_{FP8_ARCH}"
    return None


def _check_caches(expect: Expect, k_cache: Tensor, v_cache: Tensor, name: str, x: Tensor) -> None:
    """`x` is the op's first tensor, whose dtype a cache has unless it is fp8."""
    expect.floating(name, x)
    if x.element_size() == 1:
        raise expect.kind(name, "a floating-point tensor of 16 bits or more", x)
    check_rank(expect, name, x, "tokens", "heads", "D")
    if not isinstance(k_cache, Tensor) or k_cache.dtype not in (x.dtype, FP8):
        raise expect.kind("k_cache", f"a {FP8} tensor, or a {x.dtype} one like {name}", k_cache)
    expect.same_dtype("v_cache", v_cache, "k_cache", k_cache)
    for label, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_rank(expect, label, cache, "pages", "page_size", "heads", "D")
    expect.shape("v_cache", v_cache, (*k_cache.shape[:-1], v_cache.shape[-1]))


def _check_scale(expect: Expect, name: str, scale: Scale) -> float | Tensor:
    if not isinstance(scale, Tensor):
        return 1.0 if scale is None else check_positive(expect, name, scale)
    expect.floating(name, scale)
    if scale.numel() != 1:
        raise expect.value(name, "have one element", f"is {list(scale.shape)}")
    return scale


def _check_vector(expect: Expect, name: str, indices: Tensor | None, length: int) -> None:
    if indices is not None:
        expect.indices(name, indices)
        expect.shape(name, indices, (length,))


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, block_table: Tensor | None,
    cu_seqlens: Tensor | None, starts: Tensor | None, scale: float | None, window: int | None, softcap: float | None,
    sinks: Tensor | None, k_scale: Scale, v_scale: Scale, return_lse: bool,
) -> Paged:  # fmt: skip
    expect = Expect("paged_attention")
    _check_caches(expect, k_cache, v_cache, "q", q)
    check_heads(expect, q, "k_cache", k_cache)
    expect.indices("lengths", lengths)
    check_rank(expect, "lengths", lengths, "sequences")
    sequences = lengths.shape[0]
    if cu_seqlens is None and q.shape[0] != sequences:
        cure = "Pass cu_seqlens for other numbers"
        raise expect.value("q", f"have one token for each of {sequences} lengths", f"has {q.shape[0]}. {cure}")
    _check_vector(expect, "cu_seqlens", cu_seqlens, sequences + 1)
    _check_vector(expect, "starts", starts, sequences)
    if block_table is not None:
        expect.indices("block_table", block_table)
        check_rank(expect, "block_table", block_table, "sequences", "max_pages")
        expect.shape("block_table", block_table, (sequences, block_table.shape[1]))
    elif k_cache.shape[0] < sequences:
        cure = "Pass a block_table"
        raise expect.value("k_cache", f"have a page for each of {sequences} lengths", f"has {k_cache.shape[0]}. {cure}")
    expect.vector("sinks", sinks, q.shape[1])
    expect.flag("return_lse", return_lse)
    scoring = check_scoring(expect, q, scale, True, window, softcap)
    scales = _check_scale(expect, "k_scale", k_scale), _check_scale(expect, "v_scale", v_scale)
    out, lse = like(q, v_cache.shape[-1]), TensorSpec(tuple(q.shape[:2]), arithmetic_dtype(q))
    outputs = (out, lse) if return_lse else (out,)
    return Paged(
        outputs, expect.op, q, k_cache, v_cache, cu_seqlens, sinks, scoring, lengths, block_table, starts, *scales
    )


def write_kv_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale, v_scale: Scale
) -> CacheWrite:
    expect = Expect("write_kv_cache")
    _check_caches(expect, k_cache, v_cache, "k", k)
    expect.same_dtype("v", v, "k", k)
    expect.shape("k", k, (k.shape[0], *k_cache.shape[2:]))
    expect.shape("v", v, (k.shape[0], *v_cache.shape[2:]))
    expect.indices("slots", slots)
    expect.shape("slots", slots, (k.shape[0],))
    scales = _check_scale(expect, "k_scale", k_scale), _check_scale(expect, "v_scale", v_scale)
    return CacheWrite((), expect.op, k, v, k_cache, v_cache, slots, *scales)
