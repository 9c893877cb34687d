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


# TILES[largest head in the cache, in bytes]. Of two blocks on an SM, one loads while the other starts or ends.
TILES = {128: Tile(32, 4, 2, 2), 256: Tile(16, 4, 3, 2), 512: Tile(16, 4, 3, 1)}
# For a long cache, a block has an SM to itself. With room for two, some SMs would get two shares and others none.
LONG_TILES = {128: Tile(32, 8, 3, 1), 256: Tile(16, 8, 3, 1), 512: Tile(16, 4, 3, 1)}
# Up to this many keys for each block, the longest sequence cannot hold a launch up for long, so it needs no balancing.
UNBALANCED_KEYS = 1024
SATURATING_SM_PERCENT = 45  # this many of the SMs can take all of the memory's bandwidth
MOST_SHARES = 16  # one cluster may have to join them all
PREFETCH, FILL, PAIR = 3, 1, 2
BLOCK_M, MAX_CLUSTER = 16, 8  # as in the kernel
PARTIAL_BYTES, MAILBOX_BYTES = 24, 48  # of the structs `Partial` and `Mailbox`


def _resident(cluster: int, tile: Tile, gpu: Gpu) -> int:
    """The clusters that can run at once."""
    return gpu.multiprocessors * tile.blocks_per_sm * (CLUSTER_SM_PERCENT if cluster > 2 else 100) // 100 // cluster


def _cluster(row_tiles: int, keys: int, tile: Tile, gpu: Gpu) -> int:
    """The largest cluster that gives each block some keys, and lets all row tiles run at once."""
    cluster = 1
    while cluster < min(gpu.max_cluster, MAX_CLUSTER):
        if row_tiles > _resident(2 * cluster, tile, gpu) or cluster * tile.warps * tile.block_n >= keys:
            break
        cluster *= 2
    return cluster


def _grid(problem: Paged, width: int, gpu: Gpu) -> Grid:
    kv_heads, window = problem.k.shape[2], problem.scoring.window
    row_tiles = problem.sequences * ceil_div(problem.group, BLOCK_M)  # for each key head, with one query a sequence
    keys = problem.capacity if window is None else min(problem.capacity, window)
    cluster = _cluster(row_tiles * kv_heads, keys, TILES[width], gpu)
    if problem.cu_seqlens is None and keys <= cluster * UNBALANCED_KEYS:
        return Grid(TILES[width], cluster, row_tiles, False)

    tile = LONG_TILES[width]
    cluster = _cluster(row_tiles * kv_heads, keys, tile, gpu)
    if problem.cu_seqlens is None and 100 * cluster * kv_heads >= SATURATING_SM_PERCENT * gpu.multiprocessors:
        return Grid(tile, cluster, row_tiles, False)

    cluster = min(cluster, PAIR)  # a larger one leaves some SMs unused
    while cluster < min(gpu.max_cluster, MAX_CLUSTER) and _resident(cluster, tile, gpu) // kv_heads > MOST_SHARES:
        cluster *= 2
    return Grid(tile, cluster, max(FILL * _resident(cluster, tile, gpu) // kv_heads, 1), True)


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
        BALANCED=balanced, PREFETCH=PREFETCH, SHARED_BYTES=shared_bytes,
    )  # fmt: skip
    arguments = {
        "in": inputs, "output": output, "kv_heads": fast_divmod(kv_heads), "cluster_size": fast_divmod(cluster),
        "shares": fast_divmod(shares), "outboxes": outboxes,
    }  # fmt: skip
    blocks, threads = shares * kv_heads * cluster, 32 * tile.warps
    return [Launch(source("paged_decode"), constants, blocks, threads, arguments, shared_bytes, cluster, pdl=True)]
