"""Schedules kernels/logprobs_forward.cu and logprobs_backward.cu."""

import torch

from opreg.backends.cuda.loss import scaling_constants
from opreg.backends.cuda.rows import RowTiling
from opreg.kernels import WIDEST_ACCESS, Gpu
from opreg.kernels.cuda import Launch, fast_divmod, register
from opreg.ops.logprobs import register_chunks, slice_gradients, slice_stats
from opreg.problems.logprobs import SLICE, Chunk
from opreg.problems.loss import VANISHING

THREADS, BLOCKS_PER_SM = 128, 10


def _launch(kernel: str, chunk: Chunk, **arguments: object) -> list[Launch]:
    (tokens, pitch), vec = chunk.logits.shape, WIDEST_ACCESS // chunk.logits.element_size()
    tiling = RowTiling(vec, SLICE // (vec * THREADS), THREADS, cluster=1, rows_per_block=1, streamed=False)
    constants = scaling_constants(chunk.options)
    constants |= dict(T=chunk.logits.dtype, RANK=1, VEC=vec, Index=torch.int64, VANISHING=VANISHING)
    fields = dict(
        logits=chunk.logits, labels=chunk.labels, tokens=tokens, width=chunk.width, pitch=pitch,
        first_class=chunk.first_class, slices=fast_divmod(chunk.slices), scaling=chunk.options.scaling(),
    )  # fmt: skip
    return [tiling.launch(kernel, constants, BLOCKS_PER_SM, tokens * chunk.slices, {"chunk": fields, **arguments})]


def forward(chunk: Chunk, gpu: Gpu) -> list[Launch]:
    (stats, argmax), ignored = chunk.outputs, chunk.options.ignore_index
    return _launch("logprobs_forward", chunk, stats=stats, argmax=argmax, classes=chunk.classes, ignore_index=ignored)


def backward(chunk: Chunk, gpu: Gpu) -> list[Launch]:
    return _launch("logprobs_backward", chunk, grads=chunk.grads, stats=chunk.stats)


register([slice_stats], forward)
register([slice_gradients], backward)
register_chunks("cuda")
