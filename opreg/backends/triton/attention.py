"""Chooses the passes of attention_passes.py that a call needs, with their tiles and grids."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.backends.triton.attention_bias import vectorizable_biases
from opreg.backends.triton.attention_operands import OPERANDS, Config, Sizes
from opreg.backends.triton.attention_passes import attention_pass
from opreg.backends.triton.rows import Shape, convert, fill_zeros, sum_splits
from opreg.kernels import Gpu, TensorSpec, access_width, ceil_div, ceil_pow2, gcd
from opreg.kernels.triton import Launch, Value, register
from opreg.ops.attention import attention, attention_backward, fits_sdpa
from opreg.problems.attention import Attention, AttentionBackward, last_step

Operand = Tensor | TensorSpec | None


class Tile(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    stages: int
    registers: int | None = None  # a limit that raises occupancy by one block per SM
    block_b: int = 1  # matrices for each program


MAX_HEAD_BYTES = 512
MIN_ARCH = 80  # below it Triton uses no tensor cores, and the tiles outgrow the shared memory
# TILES[pass][largest head in bytes] is the tile's shape. Each fits the 99 KB of shared memory of sm_86 and sm_89.
_WIDE = {256: Tile(64, 32, 2), 512: Tile(32, 32, 1), 1024: Tile(16, 16, 1)}
TILES = {
    "forward": {64: Tile(128, 32, 3, 128), 128: Tile(64, 64, 3), **_WIDE, 1024: Tile(32, 32, 1)},
    "dq": {128: Tile(64, 32, 3), **_WIDE},
    "dq and dbias": {64: Tile(64, 32, 2, 128, block_b=2), 128: Tile(64, 32, 2, block_b=2)},
    "dkv": {64: Tile(32, 128, 3), 128: Tile(32, 64, 3), **_WIDE, 256: Tile(32, 64, 2)},
    "dbias": {64: Tile(64, 64, 3, 168), 128: Tile(64, 64, 2), **_WIDE},
}
# FLOAT32_TILES[pass][padded head size] comes first. On Hopper a tile needs 64 rows for the faster matrix instructions.
FLOAT32_TILES = {
    "forward": dict.fromkeys((16, 32, 64), Tile(64, 32, 2)),
    "dq": {16: Tile(64, 32, 2), 32: Tile(64, 32, 2), 64: Tile(64, 64, 1)},
    "dkv": dict.fromkeys((16, 32), Tile(64, 64, 1)),
    "dbias": dict.fromkeys((16, 32, 64), Tile(64, 64, 1)),
}
DBIAS_BLOCKS_PER_SM = 6  # whole waves at an occupancy of either two or three blocks


def _padded_head_dims(problem: Attention) -> tuple[int, int]:
    return max(ceil_pow2(problem.q.shape[-1]), 16), max(ceil_pow2(problem.v.shape[-1]), 16)


def head_bytes(q: Tensor, v: Tensor) -> int:
    """The size of a head as tables of tiles count it.

    A float32 counts as 8 bytes, because it is split in two for the tensor cores, and a float32 head as at least 512.
    """
    size = ceil_pow2(max(q.shape[-1], v.shape[-1]))
    return max(8 * size, 512) if q.dtype == torch.float32 else 2 * size


def _tile(problem: Attention, name: str) -> Tile | None:
    """The tile of the pass `name`, or None if it has none for heads this large."""
    if problem.q.dtype == torch.float32 and (tile := FLOAT32_TILES.get(name, {}).get(max(_padded_head_dims(problem)))):
        return tile
    size = head_bytes(problem.q, problem.v)
    return next((tile for most, tile in TILES[name].items() if size <= most), None)


def _vec_width(tensor: Operand, strides: tuple[int, ...], row_major: bool) -> int:
    if tensor is None:
        return 0
    width = access_width((tensor, strides if row_major else (*strides[:-2], strides[-1], strides[-2])))
    return width and gcd(tensor.shape[-1 if row_major else -2], width)


def _pass(
    problem: Attention, name: str, gpu: Gpu, biases: Sequence[Operand], shared: str | None = None, **more: Operand
) -> list[Launch]:
    """The launches of the pass `name`. `more` has the backward's operands, and `shared` names one as in `Config`."""
    tile, (block_d, block_dv) = _tile(problem, name), _padded_head_dims(problem)
    assert tile  # `why_not` has declined larger heads
    seqlen_q, seqlen_k, *head_dims = sizes = Sizes(*problem.lengths, problem.q.shape[-1], problem.v.shape[-1])
    # A block of 128 is halved if at least half of the last one would be padding.
    block_m, block_n = (64 if block == 128 and -n % 128 >= 64 else block for block, n in zip(tile[:2], sizes))
    tensors: dict[str, Operand] = dict.fromkeys(OPERANDS)
    tensors.update(zip(("bias0", "bias1"), biases), q=problem.q, k=problem.k, v=problem.v, mask=problem.mask, **more)
    tensors.update(out=problem.out, row_stats=problem.row_stats, remainder=problem.remainder)
    summed = tensors["result0" if name == "dbias" else "result1"]  # the result that a group of matrices adds up to
    batches, group_size = problem.batches(list(tensors.values()), summed)
    strides = {key: (*outer, last_step(x)) for (key, x), outer in zip(tensors.items(), batches.strides)}
    like_scores = "mask", "bias0", "bias1", "result0" if name == "dbias" else None
    has_rows = {key: key not in like_scores or own[-2] != 0 for key, own in strides.items()}
    if name == "dkv" and problem.mask is not None and not has_rows["mask"] and group_size == 1:
        shared = "mask"
    row_major = tuple([not (key in ("bias0", "bias1") and own[-2] == 1 != own[-1]) for key, own in strides.items()])
    config = Config(
        present=tuple([x is not None for x in tensors.values()]),
        vec=tuple(map(_vec_width, tensors.values(), strides.values(), row_major)),
        has_rows=tuple(has_rows.values()),
        row_major=row_major,
        even=(seqlen_q % block_m, seqlen_k % block_n, *head_dims) == (0, 0, block_d, block_dv),
        shared=OPERANDS.index(shared) if shared else -1,
        causal=problem.causal,
    )

    query_tiles, key_tiles = ceil_div(seqlen_q, block_m), ceil_div(seqlen_k, block_n)
    groups, splits, split_stride, then = batches.count // max(group_size, 1), 1, 0, []
    if name == "dkv":
        blocks = prod(problem.k.shape[:-2]) * key_tiles
    elif name == "dbias":
        assert isinstance(summed, TensorSpec)
        per_query, split_stride = has_rows["result0"], prod(summed.shape)
        blocks = groups * (query_tiles if per_query else 1) * key_tiles
        iterations = group_size * (1 if per_query else query_tiles)
        splits = min(iterations, max(gpu.multiprocessors * DBIAS_BLOCKS_PER_SM // max(blocks, 1), 1))
        if problem.q.numel() == 0 or last_step(summed) == 0:
            splits = 0  # the gradient is zero, since a softmax ignores a bias that is the same for all keys
        if splits != 1:
            tensors["result0"] = partials = TensorSpec((splits, split_stride), torch.float32)
            then = [sum_splits(partials, splits, summed)]
    else:
        blocks = groups * ceil_div(group_size, tile.block_b) * query_tiles

    # The furthest offset within a matrix, with room for a tile that overhangs its edge.
    reach = (max(seqlen_q, seqlen_k, block_d, block_dv) + 128) * max(own[-2] + own[-1] for own in strides.values())
    constants = dict(
        PASS=name, CONFIG=config, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_D=block_d, BLOCK_DV=block_dv,
        BLOCK_B=tile.block_b, INT32_INDEX=batches.index_dtype(max(reach, batches.count * seqlen_q)) == torch.int32,
    )  # fmt: skip
    arguments: dict[str, Value] = dict(
        tensors, strides=sum(strides.values(), ()), batches=Shape(batches.count, 2, batches.sizes), sizes=sizes,
        group_size=group_size, splits=splits, split_stride=split_stride, scale=problem.scale,
    )  # fmt: skip
    launch = Launch(attention_pass, constants, blocks * splits, arguments, stages=tile.stages, registers=tile.registers)
    return [launch, *then]


def _fuses_with_dq(problem: Attention, d_bias: TensorSpec | None) -> bool:
    """Whether the dq pass also adds up this bias's gradient. That saves a pass, but takes atomics."""
    if d_bias is None or torch.are_deterministic_algorithms_enabled() or _tile(problem, "dq and dbias") is None:
        return False
    return d_bias.shape[-2:] == problem.lengths and min(problem.lengths) > 1 and problem.is_shared(d_bias)


def schedule(problem: Attention, gpu: Gpu) -> list[Launch]:
    biases, launches = vectorizable_biases(problem, transposed=False)
    if not isinstance(problem, AttentionBackward):
        return launches + _pass(problem, "forward", gpu, biases)
    dq, dk, dv, *d_biases = problem.outputs
    delta = TensorSpec((*problem.q.shape[:-2], 1, problem.q.shape[-2]), torch.float32)  # the dq pass fills it
    backward = partial(_pass, problem, gpu=gpu, biases=biases, grad=problem.grad, delta=delta)
    fused = next((i for i, d_bias in enumerate(d_biases) if _fuses_with_dq(problem, d_bias)), None)
    if fused is None:
        launches += backward("dq", result0=dq)
    else:
        sums = d_biases[fused]._replace(dtype=torch.float32)
        dq_pass = backward("dq and dbias", shared=f"bias{fused}", result0=dq, result1=sums)
        launches += [fill_zeros(sums), *dq_pass, convert(sums, d_biases[fused])]
    transposed, copies = vectorizable_biases(problem, transposed=True)  # the dkv pass's tiles are [keys, queries]
    launches += copies + backward("dkv", biases=transposed, result0=dk, result1=dv)
    for i, d_bias in enumerate(d_biases):
        if d_bias and i != fused:
            launches += backward("dbias", shared=f"bias{i}", result0=d_bias)
    return launches


def why_not_for_heads(q: Tensor, v: Tensor, gpu: Gpu) -> str | None:
    """Why no attention kernel can take these heads on this GPU, or None."""
    if 0 < gpu.arch < MIN_ARCH:
        return f"the GPU is sm_{gpu.arch}, and the kernel needs sm_{MIN_ARCH}"
    size, largest = max(q.shape[-1], v.shape[-1]), MAX_HEAD_BYTES // q.element_size()
    if size > largest:
        return f"the head size is {size}, and in {q.dtype} the kernel takes up to {largest}"
    return None


def why_not(problem: Attention, gpu: Gpu) -> str | None:
    if max(problem.lengths) >= 1 << 30:
        return "a sequence has 2^30 tokens or more"
    return why_not_for_heads(problem.q, problem.v, gpu)


def _slower(problem: Attention, gpu: Gpu) -> str | None:
    training = problem.row_stats is not None
    wide = problem.q.dtype == torch.float32 and max(_padded_head_dims(problem)) > 64
    if training and wide:
        return "the fallback's backward is faster for float32 heads above 64"
    return "without a bias, SDPA is as fast" if fits_sdpa(problem) else None


register([attention, attention_backward], schedule, declines=why_not, slower=_slower)
