"""Packed attention in torch."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from opreg.backends.torch import cast, sdpa, varlen
from opreg.problems.packed import Packed, PackedBackward


def _pieces(problem: Packed, *by_query: Tensor) -> Sequence[tuple[Tensor, ...]]:
    """The arguments of `varlen.attend`, after `by_query`: for each sequence, or for all at once with their mask."""
    q, k, v = problem.q, problem.k, problem.v
    if not varlen.reads_on_host(problem, q.shape[0] * q.shape[1] * k.shape[0]):
        varlen.assert_rules(problem)
        sequence, from_end = varlen.locate(problem.cu_seqlens, q.shape[0])
        key_sequence, key_from_end = varlen.locate(problem.key_boundaries, k.shape[0])
        together = (sequence[:, None] == key_sequence) & (key_sequence >= 0)
        keep = together & varlen.in_reach(problem.scoring, key_from_end - from_end[:, None])
        # Tokens outside the sequences may hold NaN, which a weight of zero would not hide.
        inside = [x.where(sequence[:, None, None] >= 0, 0) for x in (*by_query, q)]
        return [(*inside, *[x.where(key_sequence[:, None, None] >= 0, 0) for x in (k, v)], keep)]
    problem.check_values()
    return _sequences(problem, *by_query)


def _sequences(problem: Packed, *by_query: Tensor) -> Sequence[tuple[Tensor, ...]]:
    """`_pieces` for each sequence, once the boundaries have been checked."""
    q, k, v = problem.q, problem.k, problem.v
    before, *queries, after = _lengths(problem.cu_seqlens, q.shape[0])
    keys_before, *keys, keys_after = _lengths(problem.key_boundaries, k.shape[0])
    # The tokens outside the sequences count as queries that have no keys, and as keys that have no queries.
    lengths = (before, 0), (0, keys_before), *zip(queries, keys), (after, 0), (0, keys_after)
    query_split, key_split = zip(*[pair for pair in lengths if pair != (0, 0)] or [(0, 0)])
    # Unlike slices, a split has a backward whose cost does not grow with the number of pieces.
    return list(zip(*[x.split(query_split) for x in (*by_query, q)], k.split(key_split), v.split(key_split)))


def _lengths(boundaries: Tensor, tokens: int) -> list[int]:
    return [end - start for start, end in pairwise((0, *boundaries.tolist(), tokens))]


def _attended(problem: Packed) -> varlen.Attended:
    return varlen.Attended.join([varlen.attend(problem, *piece) for piece in _pieces(problem)])


def forward(problem: Packed) -> Tensor:
    return cast(_attended(problem).out, problem.q.dtype)


def forward_with_extras(problem: Packed) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result, with its `row_stats` and `remainder`."""
    exact, row_max, row_sum = _attended(problem)
    out, sees_nothing = cast(exact, problem.q.dtype), row_sum == 0
    row_stats = torch.stack((row_max.masked_fill(sees_nothing, 0), row_sum.log2().masked_fill(sees_nothing, math.inf)))
    return out, row_stats.detach(), cast((exact - out).detach(), out.dtype) if out.element_size() == 2 else None


def backward(problem: PackedBackward) -> tuple[Tensor | None, ...]:
    *by_token, d_sinks = zip(*[varlen.attend_backward(problem, *piece) for piece in _pieces(problem, problem.grad)])
    gradients = [cast(torch.cat(parts), problem.q.dtype) for parts in by_token]
    return *gradients, None if problem.sinks is None else cast(torch.stack(d_sinks).sum(0), problem.sinks.dtype)


def suits_sdpa(problem: Packed) -> bool:
    """Whether to call SDPA for each sequence. On a GPU, cuDNN would spend tens of milliseconds on each new length."""
    q, scoring = problem.q, problem.scoring
    is_plain = problem.sinks is None and scoring.softcap is None and scoring.window is None
    # With other boundaries for the keys, the causal mask would have to be stored.
    return q.is_cpu and is_plain and problem.cu_seqlens_k is None and sdpa.fits(q, problem.v, None, scoring.scale)


def by_sdpa(problem: Packed) -> Tensor:
    scoring, parts = problem.scoring, []
    for q, k, v in _sequences(problem):
        if len(q) and len(k):
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
            parts.append(sdpa.attention(q, k, v, None, None, scoring.scale, scoring.causal).transpose(0, 1))
        else:
            parts.append(cast(varlen.attend(problem, q, k, v).out, q.dtype))
    return torch.cat(parts)
