"""Schedules kernels/quantize.cu and dequantize.cu."""

from opreg.backends.cuda.rows import RowTiling, Tensors, operand_constants, source, vec_registers
from opreg.kernels import WIDEST_ACCESS, Gpu, ceil_div, ceil_pow2, is_vectorized
from opreg.kernels.cuda import Launch, OperandType, fast_divmod, register
from opreg.ops.quantization import dequantize, quantize
from opreg.problems.quantization import KERNEL_DTYPES, SMALLEST_SCALE, Dequantization, Format, Quantization
from opreg.problems.quantization_tiles import NARROW_COLUMNS, Pass, passes, scaled_rows, why_not

LARGE_LAUNCH = 1 << 21  # elements. A smaller launch is bound by latency, so each thread takes fewer

# For quantize.
WIDEST_VEC = 16  # elements, so that a thread's 8-bit codes are one 16-byte store
ELEMENTS = {False: 16, True: 32}  # for each thread, by whether the launch is large
BLOCK_THREADS = 128  # if a block holds several tiles
# The fewest threads of a tile, by the elements in each load. Narrow loads need more neighbours to fill their sectors.
MIN_TILE_THREADS = {1: 16, 2: 8, 4: 8, 8: 4, 16: 4}
# A tile that would need more threads gives each more elements instead, so that an SM has several blocks to overlap.
USUAL_TILE_THREADS = 512
MAX_REGISTERS = 32  # for a thread's elements
OTHER_REGISTERS = 24
SM_REGISTERS = 65536
SM_THREADS, FEWEST_SM_THREADS = {80: 2048, 90: 2048, 100: 2048}, 1024

# For dequantize.
THREADS = 128
DEQUANTIZED = {False: 8, True: 32}  # elements for each thread, by whether the launch is large
MAX_VECS = 16


def _tiling(step: Pass, tiles: int, vec: int, fewest: int, registers_per_vec: int, gpu: Gpu) -> tuple[RowTiling, int]:
    """How threads hold a tile, and the vectors in one of its rows."""
    (height, width), most = step.tile, MAX_REGISTERS // registers_per_vec
    rows, lanes = ceil_pow2(height), width // vec
    # With few tiles, idle threads cost nothing, and a tile that grows with the batch then needs few variants.
    lanes = ceil_pow2(lanes) if height > 1 or tiles < gpu.multiprocessors else lanes
    total, elements = rows * lanes, ELEMENTS[tiles * height * width >= LARGE_LAUNCH]
    if height > 1 and width < NARROW_COLUMNS:
        threads = max(lanes, total // most)
    else:
        vecs = min(ceil_pow2(max(elements // vec, ceil_div(total, USUAL_TILE_THREADS))), most)
        needed = max(ceil_div(total, vecs), min(total, fewest))
        multiple = max(ceil_pow2(needed) // 8, min(ceil_pow2(needed), 32))  # whole warps, in few variants
        threads = ceil_div(needed, multiple) * multiple
    tiling = RowTiling(vec, ceil_div(total, threads), threads, 1, max(1, BLOCK_THREADS // threads), streamed=False)
    return tiling, lanes if height > 1 else threads * tiling.vecs_per_thread


def _occupancy(registers: int, gpu: Gpu) -> int:
    """Threads per SM. A thread's registers come in eights, and each of an SM's four quarters holds whole warps."""
    return min(SM_REGISTERS // (ceil_div(registers, 8) * 8) // 128 * 128, SM_THREADS.get(gpu.arch, FEWEST_SM_THREADS))


def _quantize_pass(step: Pass, format: Format, gpu: Gpu) -> Launch:
    tiles, dtype, vec = step.tiles(), step.x[0].dtype, step.vec_width(WIDEST_VEC)
    vectorized = is_vectorized(vec, step.x)
    registers_per_vec = vec_registers(vec, dtype, vectorized)
    fewest_threads = MIN_TILE_THREADS[vec if vectorized else 1]
    tiling, lanes = _tiling(step, tiles.count, vec, fewest_threads, registers_per_vec, gpu)
    blocks_per_sm = tiling.blocks_per_sm(_occupancy(OTHER_REGISTERS + tiling.vecs_per_thread * registers_per_vec, gpu))

    limits, is_short = zip(*step.limits())
    constants = operand_constants(("X", "Given", "Q", "Scale", "Amax"), tiles, 1)
    constants |= {"VEC": vec, "X": OperandType(dtype, vectorized), "LANES": lanes}
    constants |= {"SHORT_TILES": any(is_short), "Code": format.dtype, "LARGEST": format.largest}
    constants |= {"PER_BYTE": step.per_byte, "SMALLEST_SCALE": SMALLEST_SCALE}
    arguments: dict[str, object] = {"tiles": Tensors.of(tiles), "limits": limits, "tile_rows": step.tile[0]}
    arguments |= dict(zip(("x_pitch", "q_pitch"), step.pitches()))
    return tiling.launch("quantize", constants, blocks_per_sm, ceil_div(tiles.count, tiling.rows_per_block), arguments)


def schedule_quantize(problem: Quantization, gpu: Gpu) -> list[Launch]:
    return [_quantize_pass(step, problem.format, gpu) for step in passes(problem)]


def schedule_dequantize(problem: Dequantization, gpu: Gpu) -> list[Launch]:
    scaled, per_byte = scaled_rows(problem), problem.format.per_byte
    # The result sets the vector width: narrow stores each go to the L2, whereas narrow loads share lines of the L1.
    rows, vec = scaled.rows, scaled.vec_width(WIDEST_ACCESS // problem.outputs[0].dtype.itemsize)
    vecs = min(DEQUANTIZED[rows.count * rows.width >= LARGE_LAUNCH] // vec, MAX_VECS)
    threads_x = max(4, min(ceil_pow2(ceil_div(rows.width, vec * vecs)), THREADS))
    column_tiles, threads_y = ceil_div(rows.width, threads_x * vecs * vec), THREADS // threads_x

    constants = operand_constants(("Q", "Scale", "Y"), rows, vec)
    constants["Q"] = OperandType(problem.q.dtype, is_vectorized(vec // per_byte, (problem.q, rows.strides[0])))
    constants |= {"PER_BYTE": per_byte, "GROUPED": scaled.side < rows.width}
    constants |= {"VECS_PER_THREAD": vecs, "THREADS_X": threads_x, "THREADS": THREADS}
    arguments: dict[str, object] = {"tensors": Tensors.of(rows), "column_tiles": fast_divmod(column_tiles)}
    arguments |= {"side": fast_divmod(scaled.side), "height": scaled.height}
    blocks = column_tiles * ceil_div(rows.count, threads_y)
    return [Launch(source("dequantize"), constants, blocks, (threads_x, threads_y), arguments, pdl=True)]


register([quantize], schedule_quantize, declines=why_not)
register([dequantize], schedule_dequantize, dtypes=KERNEL_DTYPES, declines=why_not)
