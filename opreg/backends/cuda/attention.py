"""Schedules the Hopper attention kernels, kernels/attention_*.cu."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.backends.cuda.rows import Tensors, source, unmet
from opreg.kernels import Gpu, Layout, TensorSpec, TorchCall, ceil_div, ceil_pow2, fold, gcd, is_vectorized, per_call
from opreg.kernels.cuda import Constant, Launch, OperandType, fast_divmod, register
from opreg.ops.attention import attention, attention_backward
from opreg.problems.attention import FEWEST_SHARING, Attention, AttentionBackward, last_step


class Consumers(NamedTuple):
    """How a block's consumer warpgroups work, which their registers limit. A batch is one head of one sample."""

    pairs: int
    batches_per_pair: int
    step: int  # the columns whose scores are in registers at once


# CONSUMERS[pass][largest head size] is for a shared bias. An unshared one leaves room for one batch in a stage.
CONSUMERS = {
    "forward": {32: Consumers(2, 1, 64), 64: Consumers(1, 1, 64)},
    "query_gradients": {32: Consumers(1, 4, 32), 64: Consumers(1, 2, 32)},
    "key_gradients": {32: Consumers(2, 1, 32), 64: Consumers(1, 1, 32)},
}
UNSHARED = Consumers(1, 1, 64)
BLOCK_M, BLOCK_N = 128, 64  # as in attention_bias.cuh
BIAS_TILE = 64 * 64
STAGES = 4  # more would take the L1 that holds the bias
MAX_WAVES = 4
QUERY_STATS_BYTES = 784  # of the struct `QueryStats`


def _grad(problem: Attention) -> Tensor | None:
    return problem.grad if isinstance(problem, AttentionBackward) else None


def _pair_bias(problem: Attention) -> int | None:
    """The place among the biases of the last that has an entry for each query and key."""
    return max((i for i, bias in enumerate(problem.biases) if bias.shape[-2:] == problem.lengths), default=None)


def _is_by_key(x: Tensor | None) -> bool:
    return x is None or x.ndim < 2 or x.shape[-2] == 1


def why_not(problem: Attention, gpu: Gpu) -> str | None:
    q, k, v, pair = problem.q, problem.k, problem.v, _pair_bias(problem)
    heads = [x for x in (q, k, v, _grad(problem), problem.out, problem.remainder) if isinstance(x, Tensor)]
    needs = {
        "a Hopper GPU": gpu.arch == 90,
        "float16 or bfloat16": q.element_size() == 2,
        "one head size, a multiple of 8 up to 64": q.shape[-1] == v.shape[-1] <= 64 and q.shape[-1] % 8 == 0,
        "as many heads in k as in q": q.shape[-3] == k.shape[-3],
        "a bias with an entry for each query and key": pair is not None,
        "any other bias to be the same for all queries": all(
            i == pair or _is_by_key(bias) for i, bias in enumerate(problem.biases)
        ),
        "a mask that all queries share": _is_by_key(problem.mask),
        "causal=False and a positive scale": not problem.causal and problem.scale > 0,
        "1 to 2^24 queries and keys": q.numel() > 0 and k.numel() > 0 and max(problem.lengths) <= 1 << 24,
        "heads that are contiguous and 16-byte aligned": all(
            x.stride(-1) == 1 and not any(step % 8 for step, size in zip(x.stride()[:-1], x.shape) if size > 1)
            for x in heads
        ),
    }
    return unmet(needs)


def _slower(problem: Attention, gpu: Gpu) -> str | None:
    """Too few matrices cannot repay the copy of their bias, and only an unshared bias can do without one."""
    bias = problem.biases[_pair_bias(problem) or 0]
    if problem.is_shared(bias) or prod(bias.shape[:-2]) == prod(problem.q.shape[:-2]):
        return None
    return f"the bias is shared by fewer than {FEWEST_SHARING} matrices"


def _misaligned(*heads: Tensor) -> str | None:
    for x in heads:
        if x.data_ptr() % 16:
            return "the kernel needs heads that are contiguous and 16-byte aligned"
    return None


def _supports_forward(q: Tensor, k: Tensor, v: Tensor, *rest: object, **options: object) -> str | None:
    return _misaligned(q, k, v)


def _supports_backward(
    grad: Tensor, out: Tensor, row_stats: Tensor, remainder: Tensor, biases_need: object, q: Tensor, k: Tensor,
    v: Tensor, *rest: object,
) -> str | None:  # fmt: skip
    return _misaligned(grad, out, remainder, q, k, v)


@per_call
def best_splits(blocks: int, iterations: int, sms: int) -> int:
    """Among how many blocks to split the `iterations` of each of `blocks`, so that the last wave ends soonest."""
    choices = [max(1, min(waves * sms // blocks, iterations)) for waves in range(1, MAX_WAVES + 1)]
    # Starting a block costs about one iteration.
    return min(choices, key=lambda splits: ceil_div(blocks * splits, sms) * (ceil_div(iterations, splits) + 1))


def _sum_batches(terms: Tensor, total: Tensor) -> None:
    total.copy_(terms.sum_to_size(total.shape))


class _Passes:
    """The launches for one problem. A group is the batches that share one matrix of the pair bias."""

    def __init__(self, problem: Attention, gpu: Gpu) -> None:
        self.problem, self.gpu, self.pair = problem, gpu, _pair_bias(problem) or 0
        self.bias = bias = problem.biases[self.pair]
        self.key_bias = problem.biases[1 - self.pair] if len(problem.biases) > 1 else None
        self.batches, self.groups = prod(problem.q.shape[:-2]), prod(bias.shape[:-2])
        self.row_tiles = [ceil_div(length, BLOCK_M) for length in problem.lengths]
        self.is_backward, self.is_shared = isinstance(problem, AttentionBackward), self.batches > self.groups
        vec = 16 // bias.element_size()
        self.is_staged = not self.is_shared and bias.shape[-1] % vec == 0 and is_vectorized(vec, (bias, bias.stride()))
        shape = self.batches, self.row_tiles[0], 2 * QUERY_STATS_BYTES
        self.query_stats = TensorSpec(shape, torch.uint8) if self.is_backward else None

    def _constants(self, rank: int, index: torch.dtype) -> dict[str, Constant]:
        return {"Bias": self.bias.dtype, "RANK": rank, "Index": index}

    def _bias_tiling(self, rows: int, columns: int, interleaved: int = 1) -> tuple[int, dict[str, object]]:
        """The number of the bias's 64 x 64 tiles, and the struct `BiasTiling`."""
        down, across = 2 * ceil_div(rows, BLOCK_M), ceil_div(columns, BLOCK_N)
        tiling = {"rows": rows, "columns": columns, "row_tiles": fast_divmod(down), "column_tiles": fast_divmod(across)}
        return self.groups * down * across, tiling | {"interleaved": fast_divmod(interleaved)}

    def _consumers(self, name: str) -> Consumers:
        if not self.is_shared:
            return UNSHARED
        return next(consumers for most, consumers in CONSUMERS[name].items() if self.problem.q.shape[-1] <= most)

    def _items_per_group(self, name: str) -> int:
        """The work items of the pass `name`, for each row tile of a group."""
        return ceil_div(self.batches // self.groups, prod(self._consumers(name)[:2]))

    def bias_sums(self) -> TensorSpec:
        """The workspace for a shared bias's gradient. Blocks add to it atomically, so determinism takes copies."""
        copies = 1
        if torch.are_deterministic_algorithms_enabled():
            items = self._items_per_group("query_gradients")
            copies = best_splits(self.groups * self.row_tiles[0], items, self.gpu.multiprocessors)
        return TensorSpec((copies, self._bias_tiling(*self.problem.lengths)[0] * BIAS_TILE), torch.float32)

    def _tiled_bias(self, transposed: bool, sums: TensorSpec | None) -> tuple[TensorSpec, Launch]:
        """A workspace for the bias in tiles, and the launch that fills it and zeroes `sums`."""
        bias, flip, shape = self.bias, -1 if transposed else 1, (*self.bias.shape[:-2], 1)
        groups = fold(shape, None, [(Layout(shape, bias.stride()[:-1]), 0)])._replace(tensors=(bias,))
        interleaved = groups.sizes[-1] if groups.strides[0][-2] == 1 else 1
        rows, columns = self.problem.lengths[::flip]
        count, tiling = self._bias_tiling(rows, columns, interleaved)
        tiles = TensorSpec((count, BIAS_TILE), bias.dtype)
        constants = self._constants(len(groups.sizes), torch.int64) | {"BACKWARD": self.is_backward}
        row_step, column_step = bias.stride()[-2:][::flip]
        arguments: dict[str, object] = {"tiles": tiles, "sums": sums, "biases": Tensors.of(groups), "tiling": tiling}
        arguments |= {"row_step": row_step, "column_step": column_step, "copies": sums.shape[0] if sums else 0}
        return tiles, Launch(source("attention_bias"), constants, count, 512, arguments, pdl=True)

    def bias_gradient(self, sums: TensorSpec, d_bias: TensorSpec) -> Launch:
        (count, tiling), constants = self._bias_tiling(*self.problem.lengths), self._constants(1, torch.int64)
        arguments = {"sums": sums, "gradient": d_bias, "tiling": tiling, "copies": sums.shape[0]}
        return Launch(source("attention_bias_gradient"), constants, count, 512, arguments, pdl=True)

    def _shared_memory(self, name: str) -> tuple[int, int]:
        """The stages of each pipeline, and the bytes of the struct `Memory`."""
        pairs, batches = self._consumers(name)[:2]
        tile = 64 * 2 * max(ceil_pow2(self.problem.q.shape[-1]), 16)
        slots = batches * (2 * tile + 1024)
        stage = slots + self.is_staged * BLOCK_M * (BLOCK_N + 8) * self.bias.element_size()
        others = 1024 + 2 * (slots if name == "query_gradients" else tile)  # the barriers, and two scratch spaces
        stages = min(STAGES, (self.gpu.shared_bytes // pairs - others) // stage)
        return stages, pairs * (stages * stage + others)

    def launches(
        self, name: str, results: Sequence[TensorSpec | None] = (None,) * 3, sums: TensorSpec | None = None
    ) -> list[Launch]:
        """The pass `name`, after any copy of the bias that it needs. It may store two results and a bias's gradient."""
        problem, consumers, by_query = self.problem, self._consumers(name), name != "key_gradients"
        tiles, tiling = (None, None) if self.is_staged else self._tiled_bias(not by_query, sums)
        added = problem.mask, self.key_bias, self.bias if self.is_staged else None
        saved = problem.out, problem.row_stats, problem.remainder
        tensors = problem.q, problem.k, problem.v, *added, *saved, _grad(problem), *results
        rows, group_size = problem.batches(tensors, self.bias)
        reach = (max(problem.lengths) + BLOCK_M) * max(strides[-1] for strides in rows.strides)
        stages, shared_bytes = self._shared_memory(name)
        constants = self._constants(len(rows.sizes), rows.index_dtype(reach))
        constants |= {
            "T": problem.q.dtype,
            "HEAD_SIZE": problem.q.shape[-1],
            "Mask": OperandType(None if problem.mask is None else problem.mask.dtype, vectorized=False),
            "KeyBias": OperandType(None if self.key_bias is None else self.key_bias.dtype, vectorized=False),
            "BY_QUERY": by_query,
            "STAGED_BIAS": self.is_staged,
            "CONSUMER_PAIRS": consumers.pairs,
            "BATCHES_PER_PAIR": consumers.batches_per_pair,
            "STEP": consumers.step,
            "STAGES": stages,
            "SHARED_BYTES": shared_bytes,
            "TRAINING": problem.row_stats is not None,
            "BIAS_GRADIENT": sums is not None or results[2] is not None,
            "STORE_WIDTH": gcd(problem.lengths[1], 2) if by_query and results[2] else 0,
        }
        row_tiles, items_per_group = self.row_tiles[not by_query], self._items_per_group(name)
        items = self.groups * items_per_group * row_tiles
        blocks, interleaved = min(items, self.gpu.multiprocessors), 1
        if sums and torch.are_deterministic_algorithms_enabled():  # a block for each row tile of each copy
            blocks, interleaved = sums.shape[0] * self.groups * row_tiles, self.groups
        arguments = {
            "tiled_bias": tiles,
            "bias_sums": sums,
            "query_stats": self.query_stats,
            "batches": Tensors.of(rows),
            "queries": problem.lengths[0],
            "keys": problem.lengths[1],
            "mask_step": last_step(problem.mask),
            "key_bias_step": last_step(self.key_bias),
            "group_size": group_size,
            "copy_size": sums.shape[1] if sums and sums.shape[0] > 1 else 0,
            "items": items,
            "row_tiles": fast_divmod(row_tiles),
            "interleaved_groups": fast_divmod(interleaved),
            "items_per_group": fast_divmod(items_per_group),
            "scale": 1.0 * problem.scale,
        }
        threads = 256 * consumers.pairs + 128
        launch = Launch(source(f"attention_{name}"), constants, blocks, threads, arguments, shared_bytes, pdl=True)
        return [tiling, launch] if tiling else [launch]


def schedule(problem: Attention, gpu: Gpu) -> Sequence[Launch | TorchCall]:
    passes = _Passes(problem, gpu)
    if not passes.is_backward:
        return passes.launches("forward")
    dq, dk, dv, *d_biases = problem.outputs
    d_bias, d_key_bias = d_biases[passes.pair], d_biases[1 - passes.pair]
    sums = passes.bias_sums() if d_bias and passes.is_shared else None
    key_terms = d_key_bias and TensorSpec((*problem.q.shape[:-2], 1, problem.lengths[1]), torch.float32)
    return [
        *passes.launches("query_gradients", (dq, None, None if sums else d_bias), sums),
        *passes.launches("key_gradients", (dk, dv, key_terms)),
        *([passes.bias_gradient(sums, d_bias)] if sums else []),
        *([TorchCall(_sum_batches, (key_terms, d_key_bias))] if key_terms else []),
    ]


register([attention], schedule, declines=why_not, slower=_slower, supports=_supports_forward)
register([attention_backward], schedule, declines=why_not, slower=_slower, supports=_supports_backward)
