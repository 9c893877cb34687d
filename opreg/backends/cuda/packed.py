"""Registers the Hopper kernels of packed attention, and schedules kernels/packed_backward.cu."""

import torch
from torch import Tensor

from opreg.backends.cuda import prefill, varlen
from opreg.backends.cuda.prefill import Tile
from opreg.backends.cuda.rows import column_sums
from opreg.backends.cuda.varlen import Operands, Struct, heads_of
from opreg.kernels import Gpu, TensorSpec
from opreg.kernels.cuda import Launch, register
from opreg.ops.packed import packed_attention, packed_attention_backward
from opreg.problems.packed import Packed, PackedBackward

# By the width of a tile. Two of the stages for queries hold a pair of operands, and so do two of those for keys.
# Long sequences are quickest with the largest tile that fits the registers.
DQ_TILES = {64: Tile(3, 96, 8, 4, 24), 128: Tile(3, 64, 6, 2, 24), 256: Tile(1, 64, 4, 2, 0)}
DKV_TILES = {64: Tile(2, 128, 8, 4, 24), 128: Tile(2, 64, 4, 4, 24), 256: Tile(1, 64, 4, 2, 0)}
DV_TILE = Tile(2, 64, 4, 1, 40)  # for dv alone, which needs no rows of v
RECORD_FLOATS = 4  # of the struct `RowRecord`


def _by_key(problem: PackedBackward, operands: Operands) -> Operands:
    """The operands with queries and keys in each other's places, as varlen.cuh describes."""
    constants, batch = operands.constants, dict(operands.inputs["batch"])
    for a, b in (("cu_seqlens", "cu_seqlens_k"), ("tokens", "keys"), ("before", "after")):
        batch[a], batch[b] = batch[b], batch[a]
    constants = constants | dict(
        BY_KEY=True, GROUP=1, COLUMN_GROUP=problem.group, WINDOWED=True, CuSeqlens=constants["CuSeqlensK"],
        CuSeqlensK=constants["CuSeqlens"],
    )  # fmt: skip
    return Operands(constants, operands.inputs | {"batch": batch}, operands.output)


def _backward(problem: PackedBackward, gpu: Gpu) -> list[Launch]:
    (dq, dk, dv, d_sinks), (tokens, heads, _), width = problem.outputs, problem.q.shape, prefill.width_of(problem)
    records = TensorSpec((tokens, heads, RECORD_FLOATS), torch.float32)
    sink_terms = d_sinks and TensorSpec((tokens, heads), torch.float32)
    queries = {"first": heads_of(problem.q), "second": heads_of(problem.grad)}
    keys = {"first": heads_of(problem.k), "second": heads_of(problem.v)}

    def one_pass(operands: Operands, tile: Tile, first: TensorSpec | None, second: TensorSpec | None) -> list[Launch]:
        by_key = operands.constants["BY_KEY"]
        rows = problem.k.shape[0] if by_key else tokens * problem.group
        columns = (problem.q, problem.grad) if by_key else (problem.k, problem.v)
        work_list, planning = prefill.plan(problem, operands, rows, columns, tile, gpu)
        arguments: Struct = dict(
            batch=operands.inputs["batch"], rows=keys if by_key else queries, columns=queries if by_key else keys,
            d_first=heads_of(first), d_second=heads_of(second), out=heads_of(problem.out),
            remainder=heads_of(problem.remainder), row_stats=problem.row_stats, records=records, sink_terms=sink_terms,
            tokens=tokens, heads=heads, sinks=operands.output["sinks"], scoring=operands.inputs["scoring"],
            list=work_list,
        )  # fmt: skip
        constants = operands.constants | {"D_FIRST": first is not None, "D_SECOND": second is not None}
        record_bytes = tile.stages // 2 * tile.block_n * RECORD_FLOATS * 4
        return [planning, prefill.persistent("packed_backward", constants, arguments, width, tile, gpu, record_bytes)]

    operands = varlen.operands_of(problem)
    launches = one_pass(operands, DQ_TILES[width], dq, None)
    launches += one_pass(_by_key(problem, operands), DKV_TILES[width], dk, dv if width <= 128 else None)
    if width > 128:
        launches += one_pass(_by_key(problem, operands), DV_TILE, None, dv)
    return [*launches, column_sums(sink_terms, d_sinks, None)] if d_sinks else launches


def schedule(problem: Packed, gpu: Gpu) -> list[Launch]:
    return _backward(problem, gpu) if isinstance(problem, PackedBackward) else prefill.launches(problem, gpu)


def _supports_backward(
    grad: Tensor, out: Tensor, row_stats: Tensor, remainder: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object
) -> str | None:
    return varlen.supports(q, k, v) or varlen.supports(grad, out, out if remainder is None else remainder)


why_not = varlen.why_not
register([packed_attention], schedule, declines=why_not, supports=varlen.supports)
register([packed_attention_backward], schedule, declines=why_not, supports=_supports_backward)
