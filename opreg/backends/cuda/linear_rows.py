"""Schedules kernels/linear_rows.cu."""

from math import gcd
from typing import NamedTuple

from opreg.backends.cuda.linear_weights import part_struct, weight_constants
from opreg.backends.cuda.rows import Vector, optional, source, type_name
from opreg.kernels import Gpu, ceil_div, ceil_pow2
from opreg.kernels.cuda import Launch
from opreg.problems.linear import Linear
from opreg.problems.quantization import Format


class Tile(NamedTuple):
    warps: int
    groups: int  # of 8 rows
    unroll: int
    blocks_per_sm: int
    pipelined: bool = False


DEEP, USUAL = Tile(16, 1, 4, 2), Tile(8, 2, 4, 2)
# TILES[most groups for each SM] makes a launch one even wave. Beyond the table, there are several waves of USUAL.
TILES = {1: DEEP, 4: Tile(16, 2, 2, 2), 5: Tile(16, 5, 2, 1)}
MANY_TOKENS_TILES = TILES | {6: Tile(8, 3, 2, 2), 8: Tile(8, 4, 2, 2)}  # more rows share each load of x
DEEP_K = 1024  # beyond this a lone token, whose x costs nothing to load, is quickest with DEEP
# QUANTIZED_TILES[codes in a byte][most tokens] has the fewest warps. With few rows, more of them divide K.
QUANTIZED_TILES = {
    1: {8: Tile(4, 2, 4, 4), 16: Tile(4, 4, 1, 4, True)},
    2: {4: Tile(4, 2, 2, 5), 16: Tile(4, 4, 1, 4, True)},
}
ONE_WAVE_WARPS = 16  # of each SM, which leaves a thread 128 registers
MAX_PREFETCHED_BYTES = 10 << 20  # a larger prefetch delays the previous kernel's own loads by more than it saves


def groups_per_sm(problem: Linear, gpu: Gpu) -> int:
    return ceil_div(problem.outputs[0].shape[-1], 8 * gpu.multiprocessors)


def _quantized_tile(problem: Linear, format: Format, tokens: int, gpu: Gpu) -> Tile:
    tile = next(tile for most, tile in QUANTIZED_TILES[format.per_byte].items() if tokens <= most)
    blocks = ceil_div(sum([part.rows for part in problem.parts]), 8 * tile.groups)
    each = ceil_pow2(ceil_div(blocks, gpu.multiprocessors))
    if each > ONE_WAVE_WARPS // tile.warps:
        return tile
    # In one wave no other block starts while this one multiplies, so it loads ahead if it has the registers.
    return tile._replace(warps=ONE_WAVE_WARPS // each, blocks_per_sm=each, pipelined=tile.unroll < 4)


def _tile(problem: Linear, tokens: int, gpu: Gpu) -> Tile:
    if problem.format:
        return _quantized_tile(problem, problem.format, tokens, gpu)
    if problem.gate:
        return USUAL
    if tokens == 1 and problem.x.shape[-1] > DEEP_K:
        return DEEP
    tiles = MANY_TOKENS_TILES if tokens > 8 else TILES
    return next((tile for most, tile in tiles.items() if groups_per_sm(problem, gpu) <= most), USUAL)


def _words(problem: Linear) -> int:
    """The words in each load of the weight. Four threads' loads must lie in one block of scales."""
    if problem.format is None or problem.block[1] is None:
        return 4
    return gcd(int(problem.block[1]) // (16 * problem.format.per_byte), 4)


def launch(problem: Linear, gpu: Gpu) -> Launch:
    tokens, y, weight = problem.tokens(), problem.outputs[0], problem.parts[0].weight
    tile, words = _tile(problem, tokens.count, gpu), _words(problem)
    first_blocks, first_columns, blocks, columns = [], [], 0, 0
    for part in problem.parts:
        first_blocks.append(blocks)
        first_columns.append(columns)
        blocks, columns = blocks + ceil_div(part.rows, 8 * tile.groups), columns + part.rows
    if problem.gate:
        blocks = ceil_div(y.shape[-1], 4 * tile.groups)
    constants = weight_constants(problem) | dict(
        X=problem.x.dtype, XScale=optional(problem.x_scale), WARPS=tile.warps, GROUPS=tile.groups, WORDS=words,
        UNROLL=tile.unroll * 4 // words, BLOCKS_PER_SM=tile.blocks_per_sm, PIPELINED=tile.pipelined,
        TOKEN_GROUPS=1 if tokens.count <= 8 else 2, PARTS=len(problem.parts), GATED=problem.gate is not None,
        Gate=type_name(problem.gate or "identity"),
        PREFETCH=columns * weight.shape[1] * weight.element_size() <= MAX_PREFETCHED_BYTES,
    )  # fmt: skip
    x_strides, residual_strides, x_scale_strides = (strides[1:] for strides in tokens.strides)
    arguments = dict(
        x=problem.x, residual=problem.residual, y=y, parts=[part_struct(problem, part) for part in problem.parts],
        first_blocks=first_blocks, first_columns=first_columns, tokens=tokens.count, k=tokens.width,
        columns=y.shape[-1], x_stride=x_strides[0], residual_strides=residual_strides,
        x_scales=Vector(problem.x_scale, x_scale_strides[1]), x_scale_stride=x_scale_strides[0],
    )  # fmt: skip
    return Launch(source("linear_rows"), constants, blocks if tokens.count else 0, 32 * tile.warps, arguments, pdl=True)
