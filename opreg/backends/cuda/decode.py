"""Schedules kernels/paged_decode.cu."""

from typing import NamedTuple

import torch

from opreg.backends.cuda.rows import CLUSTER_SM_PERCENT, source
from opreg.backends.cuda.varlen import operands_of
from opreg.kernels import Gpu, TensorSpec, ceil_div
from opreg.kernels.cuda import Launch, fast_divmod
from opreg.problems.paged import Paged


class Tile(NamedTuple):
    block_n: int  # keys
    warps: int
    stages: int  # for each warp
    blocks_per_sm: int


class Grid(NamedTuple):
    """How a call is divided, as kernels/decode_shares.cuh describes."""

    tile: Tile
    cluster: int
    shares: int
    balanced: bool


# TILES[largest head in the cache, in bytes]. Each takes over half of an SM's shared memory: with room for two blocks,
# the SMs that the previous kernel leaves first would get two, and others none.
TILES = {128: Tile(32, 8, 2, 1), 256: Tile(16, 8, 2, 1), 512: Tile(16, 4, 3, 1)}
# For more blocks than SMs. Of two on an SM, one loads while the other starts or ends.
SMALL_TILES = TILES | {128: Tile(32, 4, 2, 2), 256: Tile(16, 4, 3, 2)}
# Up to this many keys for each block, the longest sequence cannot hold a launch up for long, so it needs no balancing.
UNBALANCED_KEYS = 1024
# Nor does it if each sequence has this many of the SMs, and at most this much cache. More is quicker on all of them.
UNBALANCED_SM_PERCENT, UNBALANCED_BYTES = 45, 64 << 20
FEWEST_KEYS = 64  # for each block of a cluster
MOST_SHARES = 16  # of a few sequences: one cluster may have to join them all
FULL_CLUSTER = 2  # the largest cluster that leaves no SM unused
BLOCK_M, MAX_CLUSTER = 16, 8  # as in the kernel
PARTIAL_BYTES, MAILBOX_BYTES = 24, 48  # of the structs `Partial` and `Mailbox`


def _resident(cluster: int, gpu: Gpu) -> int:
    """The clusters that can run at once."""
    return gpu.multiprocessors * (CLUSTER_SM_PERCENT if cluster > FULL_CLUSTER else 100) // 100 // cluster


def _grid(problem: Paged, width: int, gpu: Gpu) -> Grid:
    kv_heads, window, largest = problem.k.shape[2], problem.scoring.window, min(gpu.max_cluster, MAX_CLUSTER)
    shares = problem.sequences * ceil_div(problem.group, BLOCK_M)  # if each row tile is one
    keys = problem.capacity if window is None else min(problem.capacity, window)
    cluster = 1
    while cluster < largest and shares * kv_heads <= _resident(2 * cluster, gpu) and keys > cluster * FEWEST_KEYS:
        cluster *= 2

    most_keys = cluster * UNBALANCED_KEYS
    if 100 * cluster * kv_heads >= UNBALANCED_SM_PERCENT * gpu.multiprocessors:
        key_bytes = kv_heads * (problem.k.shape[-1] + problem.v.shape[-1]) * problem.k.element_size()
        most_keys = max(most_keys, UNBALANCED_BYTES // key_bytes)
    if problem.cu_seqlens is None and keys <= most_keys:
        tiles = SMALL_TILES if shares * kv_heads > gpu.multiprocessors else TILES
        return Grid(tiles[width], cluster, shares, balanced=False)

    largest, cluster = cluster, min(cluster, FULL_CLUSTER)
    while cluster < largest and _resident(cluster, gpu) // kv_heads > MOST_SHARES:
        cluster *= 2
    return Grid(TILES[width], cluster, max(_resident(cluster, gpu) // kv_heads, 1), balanced=True)


def _shared_bytes(problem: Paged, tile: Tile, rows: int, items: int) -> int:
    """The size of the struct `Memory`, whose parts are aligned to 1 KB."""
    stage = sum(tile.block_n * ceil_div(x.shape[-1] * x.element_size(), 128) * 128 for x in (problem.k, problem.v))
    result = rows * (ceil_div(problem.v.shape[-1], 32) * 32 + 10) * 4
    inbox = (items + MAX_CLUSTER + 1) * PARTIAL_BYTES
    return 1024 * (tile.warps * ceil_div(max(tile.stages * stage, result), 1024) + ceil_div(inbox, 1024))


def launches(problem: Paged, gpu: Gpu) -> list[Launch]:
    (constants, inputs, output), kv_heads = operands_of(problem), problem.k.shape[2]
    head_bytes = max(problem.k.shape[-1], problem.v.shape[-1]) * problem.k.element_size()
    tile, cluster, shares, balanced = _grid(problem, next(most for most in TILES if head_bytes <= most), gpu)
    rows = min(problem.group, BLOCK_M) if problem.cu_seqlens is None else BLOCK_M
    items = rows * problem.v.shape[-1] // 4
    outboxes = TensorSpec((shares * kv_heads, 2, items, MAILBOX_BYTES), torch.uint8) if balanced else None

    shared_bytes = _shared_bytes(problem, tile, rows, items)
    constants |= dict(
        ROWS=rows, BLOCK_N=tile.block_n, WARPS=tile.warps, STAGES=tile.stages, BLOCKS_PER_SM=tile.blocks_per_sm,
        BALANCED=balanced, SHARED_BYTES=shared_bytes,
    )  # fmt: skip
    arguments = {
        "in": inputs, "output": output, "kv_heads": fast_divmod(kv_heads), "cluster_size": fast_divmod(cluster),
        "shares": fast_divmod(shares), "outboxes": outboxes,
    }  # fmt: skip
    blocks, threads = shares * kv_heads * cluster, 32 * tile.warps
    return [Launch(source("paged_decode"), constants, blocks, threads, arguments, shared_bytes, cluster, pdl=True)]
