"""Cross-entropy. The forward reads the logits once, and the backward once more.

A tile is [BLOCK_M rows, BLOCK_VECS vectors, VEC elements]. Vocabulary sizes are often odd, so a row may start and end
off a 16-byte boundary: it is RAGGED. Such a row is cut into a *body* of aligned vectors, and the two short *edges* on
either side. The forward is an online softmax with a state for each vector of the tile, so threads meet only at the end.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opreg.backends.triton.common import FLOAT32_MIN, LOG2E, as_multiple, log1p, round_to, tanh
from opreg.backends.triton.rows import Shape, offset_of
from opreg.kernels import WIDEST_ACCESS, Gpu, Rows, TensorSpec, ceil_div, ceil_pow2
from opreg.kernels.triton import Launch, Value, register
from opreg.ops.loss import cross_entropy, cross_entropy_backward, register_chunks
from opreg.problems.loss import CrossEntropy, CrossEntropyBackward, Loss
from opreg.problems.segments import in_step, is_ragged, lead

MIN_VECTORIZED_WIDTH = 128
TILE_ELEMENTS, ELEMENTS_PER_WARP = 4096, 1024
# So few rows leave most of an SM idle, so the forward gives each row a larger tile, and more warps.
FEW_ROWS_PER_SM, FEW_ROWS_TILE_ELEMENTS = 4, 16384
TOTAL_WARPS = {4096: 8, 16384: 16}  # by the block size of `total_loss`


class Span(NamedTuple):
    """Where a row lies, in elements."""

    offset: tensor
    head: tensor  # the length of the edge before the body
    body: tensor
    width: tensor


@triton.jit
def _span(offset: tensor, misalignment: tensor, width: tensor, VEC: constexpr) -> Span:
    """Cut a row at vector boundaries. The tensor itself starts `misalignment` elements past one."""
    head = tl.minimum((VEC - (misalignment + offset) % VEC) % VEC, width).to(tl.int32)
    return Span(offset, head, as_multiple(width - head, VEC), width)


@triton.jit
def _columns(span: Span, col0: tensor, BLOCK_VECS: constexpr, VEC: constexpr, EDGES: constexpr) -> tl.tuple:
    """For a tile of the body, or both edges: each vector's first column, the columns within it, and their mask."""
    within = tl.arange(0, VEC)[None, None, :]
    if EDGES:
        before = tl.arange(0, 2)[None, :, None] == 0
        start = tl.where(before, 0, span.head + span.body)
        in_bounds = start + within < tl.where(before, span.head, span.width)
    else:
        col = col0 + tl.arange(0, BLOCK_VECS)[None, :, None] * VEC
        start, in_bounds = span.head + col, col < span.body
    return start, within, in_bounds


@triton.jit
def _pointers(base: tensor, offset: tensor, stride: tensor, columns: tl.tuple, ALIGNED: constexpr) -> tensor:
    start, within, _ = columns
    if ALIGNED:
        pointers = tl.multiple_of(base + offset + start + within, [16, 16, 16])
    else:
        pointers = base + offset + (start + within) * stride
    return pointers


@triton.jit
def _load_body(
    logits: tensor, span: Span, stride: tensor, row_mask: tensor, col0: tensor, BLOCK_VECS: constexpr, VEC: constexpr
) -> tensor:
    columns = _columns(span, col0, BLOCK_VECS, VEC, False)
    return tl.load(_pointers(logits, span.offset, stride, columns, VEC > 1), columns[2] & row_mask, 0)


@triton.jit
def scores_of(logits: tensor, scale: tensor, softcap: tensor, CAPPED: constexpr) -> tl.tuple:
    """The scaled and capped logits, and their derivatives."""
    scores, slopes = logits.to(tl.float32) * scale, scale
    if CAPPED:
        squashed = tanh(scores * (1 / softcap))
        scores, slopes = squashed * softcap, (1 - squashed * squashed) * scale
    return scores, slopes


@triton.jit
def _rescale(state: tl.tuple, new_max: tensor) -> tl.tuple:
    """An online softmax's state, moved to a higher maximum.

    The state is the maximum, the sum of exp(score - maximum), the weighted sum of the gaps (maximum - score), and their
    weight. Label smoothing needs the mean gap, which a sum of the scores would lose where they lie far from zero.
    """
    row_max, sum_exp, gaps, weight = state
    return (
        new_max,
        sum_exp * tl.exp2((row_max - new_max) * LOG2E),
        gaps + tl.where(weight != 0, new_max - row_max, 0.0) * weight,
        weight,
    )


@triton.jit
def _weights(class_weight: tensor, stride: tensor, col: tensor, in_bounds: tensor) -> tensor:
    """The weights of the classes `col`, or 0 where they are out of bounds."""
    if class_weight is None:
        return tl.where(in_bounds, 1.0, tl.zeros(col.shape, tl.float32))
    else:
        return tl.load(class_weight + col * stride, in_bounds, 0).to(tl.float32)


@triton.jit
def _update(scores: tensor, in_bounds: tensor, is_label: tensor, weights: tensor, state: tl.tuple) -> tl.tuple:
    """The online softmax's state after a tile of scores. The label's term stays out of the sum, which it may swamp."""
    kept = tl.where(in_bounds & ~is_label, scores, -float("inf"))
    row_max, sum_exp, gaps, weight = _rescale(state, tl.maximum(state[0], tl.max(kept, 2, keep_dims=True)))
    sum_exp += tl.sum(tl.exp2((kept - row_max) * LOG2E), 2, keep_dims=True)
    gaps += tl.sum(tl.where(in_bounds, row_max - scores, 0.0) * weights, 2, keep_dims=True)
    return row_max, sum_exp, gaps, weight + tl.sum(weights, 2, keep_dims=True)


@triton.jit
def row_losses(
    logits: tensor, labels: tensor, class_weight: tensor, losses: tensor, row_stats: tensor, label_weights: tensor,
    shape: Shape, logits_strides: tl.tuple, labels_strides: tl.tuple, index_strides: tl.tuple, weight_stride: tensor,
    misalignment: tensor, ignore_index: tensor, smoothing: tl.float32, z_loss: tl.float32, scale: tl.float32,
    softcap: tl.float32, BLOCK_M: constexpr, BLOCK_VECS: constexpr, VEC: constexpr, RAGGED: constexpr,
    CAPPED: constexpr, SMOOTHED: constexpr,
) -> None:  # fmt: skip
    """Each row's loss, its label's weight and its `row_stats`. `index_strides` gives a row's place in those results."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
    row_mask, width = row < shape.rows, tl.cast(shape.cols, tl.int32)
    stride = logits_strides[len(logits_strides) - 1]
    label = tl.load(labels + offset_of(row, labels_strides, shape.sizes), row_mask, 0).to(tl.int64)
    span = _span(offset_of(row, logits_strides, shape.sizes), misalignment, width, VEC)
    prefetched = _load_body(logits, span, stride, row_mask, 0, BLOCK_VECS, VEC)
    counted, is_class = row_mask & (label != ignore_index), row_mask & (label >= 0) & (label < width)
    label_logit = tl.load(logits + span.offset + label * stride, is_class, 0)
    label_col = tl.where(is_class, label, -1).to(tl.int32)

    # The maximum starts at the label's score, but is finite, so that a vector of only -inf adds 0 and not NaN.
    label_score = tl.where(is_class, scores_of(label_logit, scale, softcap, CAPPED)[0], -float("inf"))
    zeros = tl.zeros((BLOCK_M, BLOCK_VECS, 1), tl.float32)
    state, col0 = (tl.maximum(label_score, FLOAT32_MIN) + zeros, zeros, zeros, zeros), 0
    while col0 < width:  # the next tile loads while this one is summed
        values = prefetched
        prefetched = _load_body(logits, span, stride, row_mask, col0 + BLOCK_VECS * VEC, BLOCK_VECS, VEC)
        start, within, in_bounds = _columns(span, col0, BLOCK_VECS, VEC, False)
        weights = _weights(class_weight, weight_stride, start + within, in_bounds)
        is_label = within == label_col - start
        state = _update(scores_of(values, scale, softcap, CAPPED)[0], in_bounds, is_label, weights, state)
        col0 += BLOCK_VECS * VEC
    state = _rescale(state, tl.max(state[0], 1, keep_dims=True))
    row_max, others = state[0], tl.sum(state[1], 1, keep_dims=True)
    gaps, weight = tl.sum(state[2], 1, keep_dims=True), tl.sum(state[3], 1, keep_dims=True)
    if RAGGED:
        columns = _columns(span, 0, BLOCK_VECS, VEC, True)
        rest = tl.load(_pointers(logits, span.offset, stride, columns, False), columns[2] & row_mask, 0)
        edge = tl.reshape(scores_of(rest, scale, softcap, CAPPED)[0], (BLOCK_M, 1, 2 * VEC))
        col, on_edge = tl.reshape(columns[0] + columns[1], edge.shape), tl.reshape(columns[2], edge.shape)
        edge_weights, body = _weights(class_weight, weight_stride, col, on_edge), (row_max, others, gaps, weight)
        row_max, others, gaps, weight = _update(edge, on_edge, col == label_col, edge_weights, body)

    tl.device_assert(is_class | ~counted, "cross_entropy: a label is outside the classes")
    gap, label_weight = label_score - row_max, _weights(class_weight, weight_stride, label, is_class)
    term = tl.exp2(gap * LOG2E)
    log_sum = log1p(others + (term - 1))
    z_term = tl.where(z_loss != 0, z_loss * (row_max + log_sum), 0.0)
    # The weights of the target's two parts: the label alone, and all classes by their probabilities.
    on_label, on_all, uniform = (1 - smoothing) * label_weight, 2 * z_term, smoothing / width
    loss = on_label * (log_sum - gap) + z_term * (row_max + log_sum)
    if SMOOTHED:
        on_all, loss = on_all + uniform * weight, loss + uniform * (weight * log_sum + gaps)
    index = offset_of(row, index_strides, shape.sizes)
    tl.store(losses + index, tl.where(counted, loss, 0.0), row_mask)
    if label_weights is not None:
        tl.store(label_weights + index, tl.where(counted, label_weight, 0.0), row_mask)
    if row_stats is not None:
        label_slope = (on_all * term - on_label * others) / (others + term) - uniform * label_weight
        stats = row_max, log_sum, on_label + on_all, label_slope
        for i in tl.static_range(4):
            tl.store(row_stats + i * shape.rows + index, stats[i], row_mask)


@triton.jit
def total_loss(losses: tensor, weights: tensor, loss: tensor, count: tensor, rows: tensor, BLOCK: constexpr) -> None:
    """The sum or mean of the rows' losses. One program's fixed order repeats bit for bit, which atomics would not."""
    sums, counted, row0 = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.cast(0, tl.int64)
    while row0 < rows:
        row = row0 + tl.arange(0, BLOCK)
        sums += tl.load(losses + row, row < rows, 0.0)
        if weights is not None:
            counted += tl.load(weights + row, row < rows, 0.0)
        row0 += BLOCK
    divisor = tl.sum(counted)
    tl.store(loss, tl.sum(sums) if weights is None else tl.sum(sums) / divisor)
    if count is not None:
        tl.store(count, divisor)


@triton.jit
def _store_gradient(
    logits: tensor, stride: tensor, target: tl.tuple, rows: tl.tuple, columns: tl.tuple, options: tl.tuple,
    class_weight: tensor, CAPPED: constexpr, SMOOTHED: constexpr, ALIGNED: constexpr,
) -> None:  # fmt: skip
    span, row_mask, label, row_max, log_sum, mass, label_slope, factor = rows
    ignore_index, weight_stride, smoothing, scale, softcap = options
    col, in_bounds = columns[0] + columns[1], columns[2] & row_mask
    values = tl.load(_pointers(logits, span.offset, stride, columns, ALIGNED), in_bounds, 0)
    scores, slopes = scores_of(values, scale, softcap, CAPPED)
    terms = tl.exp2((scores - row_max - log_sum) * LOG2E) * mass
    if SMOOTHED:
        terms -= smoothing / span.width * _weights(class_weight, weight_stride, col, in_bounds)
    terms = tl.where(col == label.to(tl.int32), label_slope, terms) * (slopes * factor)
    pointers = _pointers(target[0], target[1], target[2], columns, ALIGNED)
    # As in torch, an ignored row's gradient is 0, or NaN if its softmax or a weight is NaN.
    terms = tl.where(label != ignore_index, terms, 0.0 * (log_sum + mass))
    tl.store(pointers, round_to(terms, pointers.dtype.element_ty), in_bounds)


@triton.jit
def logit_gradients(
    logits: tensor, labels: tensor, class_weight: tensor, grad: tensor, row_stats: tensor, count: tensor,
    d_logits: tensor, shape: Shape, logits_strides: tl.tuple, d_logits_strides: tl.tuple, labels_strides: tl.tuple,
    grad_strides: tl.tuple, index_strides: tl.tuple, weight_stride: tensor, misalignment: tensor, ignore_index: tensor,
    smoothing: tl.float32, scale: tl.float32, softcap: tl.float32, BLOCK_M: constexpr, BLOCK_VECS: constexpr,
    VEC: constexpr, RAGGED: constexpr, CAPPED: constexpr, SMOOTHED: constexpr,
) -> None:  # fmt: skip
    width, stride = tl.cast(shape.cols, tl.int32), logits_strides[len(logits_strides) - 1]
    col_tiles = tl.cdiv(width, BLOCK_VECS * VEC)
    col0 = tl.program_id(0) % col_tiles * (BLOCK_VECS * VEC)
    row = (tl.program_id(0) // col_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
    row_mask, index = row < shape.rows, offset_of(row, index_strides, shape.sizes)
    span = _span(offset_of(row, logits_strides, shape.sizes), misalignment, width, VEC)
    label = tl.load(labels + offset_of(row, labels_strides, shape.sizes), row_mask, 0).to(tl.int64)
    rows = span, row_mask, label
    for i in tl.static_range(4):
        rows += (tl.load(row_stats + i * shape.rows + index, row_mask, 0.0),)  # type: ignore[assignment]
    factor = tl.load(grad + offset_of(row, grad_strides, shape.sizes), row_mask, 0.0)
    if count is not None:
        factor /= tl.load(count)

    rows += (factor,)  # type: ignore[assignment]
    target = d_logits, offset_of(row, d_logits_strides, shape.sizes), d_logits_strides[len(d_logits_strides) - 1]
    options = ignore_index, weight_stride, smoothing, scale, softcap
    body = _columns(span, col0, BLOCK_VECS, VEC, False)
    _store_gradient(logits, stride, target, rows, body, options, class_weight, CAPPED, SMOOTHED, VEC > 1)
    if RAGGED and col0 == 0:
        edges = _columns(span, 0, BLOCK_VECS, VEC, True)
        _store_gradient(logits, stride, target, rows, edges, options, class_weight, CAPPED, SMOOTHED, False)


def _common(problem: CrossEntropy, rows: Rows, max_block_n: int) -> tuple[dict[str, int], dict[str, Value], int]:
    """The constants, the arguments and the warps that the forward and the backward have in common."""
    options, vec, per_warp = problem.options, WIDEST_ACCESS // problem.logits.element_size(), ELEMENTS_PER_WARP
    if rows.width < MIN_VECTORIZED_WIDTH or not in_step(rows, vec):
        vec, max_block_n, per_warp = 1, max_block_n // 2, per_warp // 2
    block_n = min(max(ceil_pow2(rows.width), 16), max_block_n)
    constants = dict(BLOCK_M=max(1, per_warp // block_n), BLOCK_VECS=block_n // vec, VEC=vec)
    constants.update(
        RAGGED=is_ragged(rows, 0, vec), CAPPED=options.cap() is not None, SMOOTHED=options.label_smoothing != 0
    )
    (logits_strides, _, labels_strides, _, index_strides), class_weight = rows.strides, options.class_weight
    arguments: dict[str, Value] = dict(
        logits=problem.logits, labels=problem.labels, row_stats=problem.row_stats,
        shape=Shape(rows.count, rows.width, rows.sizes), misalignment=lead(problem.logits, vec),
        logits_strides=logits_strides, labels_strides=labels_strides, index_strides=index_strides,
        ignore_index=options.ignore_index, smoothing=options.label_smoothing, **options.scaling(),
        class_weight=class_weight, weight_stride=0 if class_weight is None else class_weight.stride(0),
    )  # fmt: skip
    return constants, arguments, max(1, block_n // per_warp)


def forward(problem: CrossEntropy, gpu: Gpu) -> list[Launch]:
    rows, reduction, loss = problem.rows(), problem.options.reduction, problem.outputs[0]
    few = rows.count <= FEW_ROWS_PER_SM * gpu.multiprocessors
    constants, arguments, warps = _common(problem, rows, FEW_ROWS_TILE_ELEMENTS if few else TILE_ELEMENTS)
    losses = loss if reduction == "none" else TensorSpec((rows.count,), torch.float32)
    weights = TensorSpec((rows.count,), torch.float32) if reduction == "mean" else None
    arguments.update(losses=losses, label_weights=weights, z_loss=problem.options.z_loss)
    by_row = Launch(row_losses, constants, ceil_div(rows.count, constants["BLOCK_M"]), arguments, warps, asserts=True)
    if reduction == "none":
        return [by_row]
    block = next((block for block in TOTAL_WARPS if rows.count <= block), max(TOTAL_WARPS))
    arguments = dict(losses=losses, weights=weights, loss=loss, count=problem.count, rows=rows.count)
    return [by_row, Launch(total_loss, {"BLOCK": block}, 1, arguments, TOTAL_WARPS[block])]


def backward(problem: CrossEntropyBackward, gpu: Gpu) -> list[Launch]:
    rows = problem.rows()
    constants, arguments, warps = _common(problem, rows, TILE_ELEMENTS)
    _, arguments["d_logits_strides"], _, arguments["grad_strides"], _ = rows.strides
    arguments.update(grad=problem.grad, count=problem.count, d_logits=problem.outputs[0])
    col_tiles = ceil_div(rows.width, constants["BLOCK_VECS"] * constants["VEC"])
    return [
        Launch(logit_gradients, constants, ceil_div(rows.count, constants["BLOCK_M"]) * col_tiles, arguments, warps)
    ]


def _declines(problem: Loss, gpu: Gpu | None = None) -> str | None:
    return "the kernel takes fewer than 2^30 classes" if problem.classes >= 1 << 30 else None


register([cross_entropy], forward, declines=_declines)
register([cross_entropy_backward], backward, declines=_declines)
register_chunks("triton", _declines)
