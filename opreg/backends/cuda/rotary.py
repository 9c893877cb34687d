"""Schedules kernels/rotary.cu."""

from math import gcd

import torch

from opreg.accelerator import Gpu
from opreg.backends.cuda.launcher import Launch, divider, register
from opreg.backends.schedule import Argument, access_width, ceil_div, is_packed
from opreg.forms.rotary import Rotation
from opreg.ops.rotary import OPS

THREADS = 128
# Bytes that a thread loads before it needs any. Narrow runs make this up with more heads.
BYTES_IN_FLIGHT = 32
EARLY = True


def schedule(form: Rotation, gpu: Gpu) -> list[Launch]:
    geometry, cos, sin = form.geometry, form.cos, form.sin
    (q, k), (q_out, k_out) = (form.inputs * 2)[:2], (form.outputs * 2)[:2]
    batch, length, q_heads, channels = geometry.bshd(q.shape, 1)
    k_heads = geometry.bshd(k.shape, 1)[2] if len(form.inputs) == 2 else 0
    pairs = geometry.rotated // 2
    copies = geometry.rotated < channels and q_out is not q
    from_q, from_k, to_q, to_k = map(form.strides, (q, k, q_out, k_out))
    from_cos, from_sin = form.table_strides(cos), form.table_strides(sin)

    # Stores set the run's length: split ones would each reach the L2, whereas split loads meet in the L1.
    run = gcd(pairs, channels if copies else 0, access_width(q_out, to_q), access_width(k_out, to_k))
    entries = run // 2 if geometry.interleaved and not geometry.per_channel else run
    tables_vary_by_head = from_cos[2] or from_sin[2]
    heads = 1 if tables_vary_by_head else BYTES_IN_FLIGHT // (2 * run * q.element_size())
    q_groups = ceil_div(q_heads, heads)
    groups = q_groups + ceil_div(k_heads, heads)
    slots = pairs // run + (ceil_div(channels - 2 * pairs, 2 * run) if copies else 0)
    lanes = max(1, min(slots, THREADS))
    rows = THREADS // lanes

    constants = {
        "T": q.dtype,
        "Table": cos.dtype,
        "Index": torch.int64 if form.index is None else form.index.dtype,
        "N": run,
        "HEADS": heads,
        "X_PACKED": is_packed(q, from_q, run) and is_packed(k, from_k, run),
        "Y_PACKED": to_q[3] == to_k[3] == 1,
        "TABLE_PACKED": is_packed(cos, from_cos, entries) and is_packed(sin, from_sin, entries),
        "INTERLEAVED": geometry.interleaved,
        "PER_CHANNEL": geometry.per_channel,
        "TRANSPOSED": geometry.transposed,
        "INDEXED": form.index is not None,
        "COPIES": copies,
    }
    live = (q, k, q_out, k_out, cos, sin, form.index, Argument("offset") if form.index is None else 0)
    integers = (
        *(*from_q, *from_k, *to_q, *to_k, *from_cos, *from_sin, q_heads, k_heads),
        *(*form.index_strides(), not geometry.gathers, cos.shape[0]),
        *(q_groups, batch * length * groups, *divider(groups), *divider(length), pairs, channels),
    )
    blocks = ceil_div(batch * length * groups, rows) if slots else 0
    return [Launch("rotary", constants, blocks, (lanes, rows), live, integers, early=EARLY)]


register(OPS, schedule)
