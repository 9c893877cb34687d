"""Schedules the Hopper attention kernels, kernels/attention_*.cu."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from opreg.accelerator import Gpu, get_accelerator
from opreg.backends.cuda.compiler import Slot
from opreg.backends.cuda.launcher import Launch, divider, register
from opreg.backends.cuda.rows import column_sums, fields
from opreg.backends.schedule import ceil_div
from opreg.contract import Blank
from opreg.dispatch.call import Call
from opreg.forms.attention import Attention, last_step
from opreg.forms.rows import Outline, fold
from opreg.ops.attention import attention, attention_backward, attention_for_training

# For each head size, the crews in a block. The largest needs the registers of both.
CREWS = {16: 2, 32: 2, 64: 1}
STEP = 32  # tokens whose gradients are in registers at once
STAGES = 5  # more would take the L1 that holds the bias
FEWEST_SHARING = 4  # matrices for each bias, below which rearranging it costs more than it saves


def _declines(call: Call) -> str | None:
    return why_not(call.form, get_accelerator(call.device).gpu)


def why_not(form: Attention, gpu: Gpu) -> str | None:
    q, k, v, mask = form.q, form.k, form.v, form.mask
    heads = [q, k, v, *[x for x in (form.grad, form.out) if isinstance(x, Tensor)]]
    needs = {
        "a Hopper GPU": gpu.arch == 90,
        "float16 or bfloat16": q.element_size() == 2,
        "a head size of 16, 32 or 64": q.shape[-1] == v.shape[-1] and q.shape[-1] in CREWS,
        "as many heads in k as in q": q.shape[-3] == k.shape[-3],
        "one bias of q's dtype, with an entry for each query and key": (
            [(bias.dtype, bias.shape[-2:]) for bias in form.biases] == [(q.dtype, form.lengths)]
        ),
        "a mask that all queries share": mask is None or mask.ndim == 1 or mask.shape[-2] == 1,
        "causal=False and a positive scale": not form.causal and form.scale > 0,
        "1 to 2^24 queries and keys": q.numel() > 0 and k.numel() > 0 and max(form.lengths) <= 1 << 24,
        "heads that are contiguous and 16-byte aligned": all(
            x.stride(-1) == 1 and not any(step % 8 for step, size in zip(x.stride()[:-1], x.shape) if size > 1)
            for x in heads
        ),
    }
    return next((f"the kernel needs {need}" for need, met in needs.items() if not met), None)


def _misaligned(*args: Any, **options: Any) -> str | None:
    """The first three tensors of the forward and of the backward, and the backward's q, k and v."""
    for x in (*args[:3], *args[4:7]) if len(args) > 7 else args[:3]:
        if x.data_ptr() % 16:
            return "the kernel needs heads that are contiguous and 16-byte aligned"
    return None


def _slower(call: Call) -> str | None:
    form = call.form
    shared = form.q.numel() // form.q.shape[-1] * form.lengths[1] >= FEWEST_SHARING * form.biases[0].numel()
    return None if shared else f"the bias is shared by fewer than {FEWEST_SHARING} matrices"


class _Passes:
    def __init__(self, form: Attention, gpu: Gpu) -> None:
        self.form, self.gpu, self.bias = form, gpu, form.biases[0]
        self.groups = prod(self.bias.shape[:-2])
        self.strips = [ceil_div(length, 128) for length in form.lengths]
        # Three float32 lines for each query (`Normalizers`).
        self.normalizers = Blank((prod(form.q.shape[:-2]), self.strips[0] * 128 * 3), torch.float32)

    def _constants(self, rank: int, index: torch.dtype) -> dict[str, Any]:
        q, mask = self.form.q, self.form.mask
        return {
            "T": q.dtype,
            "D": q.shape[-1],
            "Mask": Slot(None if mask is None else mask.dtype, False),
            "RANK": rank,
            "Index": index,
        }

    def _tile_bytes(self) -> int:
        return 128 * self.form.q.shape[-1]

    def tiled_bias(self, transposed: bool) -> tuple[Blank, Launch]:
        bias, flip = self.bias, -1 if transposed else 1
        (rows, columns), steps = self.form.lengths[::flip], bias.stride()[-2:][::flip]
        counts = 2 * ceil_div(rows, 128), ceil_div(columns, 64)
        tiles = Blank((self.groups * prod(counts), 64 * 64), bias.dtype)
        shape = (*bias.shape[:-2], 1)
        groups = fold(shape, None, [(Outline(shape, bias.stride()[:-1]), 0)])
        constants = self._constants(len(groups.sizes), torch.int64) | {
            "Mask": Slot(None),
            "FINITE": self.form.grad is not None,
        }
        integers = (*fields(groups), rows, columns, *steps, *map(divider, counts))
        return tiles, Launch("attention_bias", constants, tiles.shape[0], (512, 1), (tiles, bias), integers)

    def _call(
        self, tiles: Blank, results: Any, blocks: int, at_once: int
    ) -> tuple[dict[str, Any], list[Any], Any, int]:
        """The constants and the fields of a `Call`, and its number of parts: as many as fill the GPU once."""
        form = self.form
        tensors = (form.q, form.k, form.v, form.mask, form.out, form.statistics, form.grad, *results)
        rows, members = form.batches(tensors, self.bias)
        parts = max(1, min(self.gpu.multiprocessors // blocks, ceil_div(members, at_once)))
        reach = (max(form.lengths) + 128) * max(strides[-1] for strides in rows.strides)
        constants = self._constants(len(rows.sizes), rows.index_dtype(reach))
        live = [tiles, None if form.grad is None else self.normalizers, *tensors]
        return constants, live, (*fields(rows), *form.lengths, last_step(form.mask), members, parts), parts

    def along_strips(self, name: str, tiles: Blank, *results: Blank | None) -> Launch:
        strips, crews = self.strips[name == "KeyGradients"], CREWS[self.form.q.shape[-1]]
        constants, live, integers, parts = self._call(tiles, results, self.groups * strips, crews)
        shared = crews * (STAGES * (2 * self._tile_bytes() + 1024) + 1024)
        constants |= {
            "Pass": name,
            "CREWS": crews,
            "STAGES": STAGES,
            "STEP": STEP // 2 if name == "QueryGradients" else STEP,
            "SHARED_BYTES": shared,
        }
        integers = (*integers, divider(strips), divider(parts))
        blocks = self.groups * parts * strips
        return Launch(
            "attention_strips", constants, blocks, (256 * crews + 128, 1), live, integers, (self.form.scale,), shared
        )

    def bias_gradient(self, tiles: Blank, d_bias: Blank) -> list[Launch]:
        blocks, size = self.groups * prod(self.strips), prod(d_bias.shape)
        constants, live, integers, parts = self._call(tiles, (None, None), blocks, 1)
        live[-2] = partials = Blank((parts, size), torch.float32)
        stages = 3 if self.form.q.shape[-1] == 64 else 4
        shared = stages * (8 * self._tile_bytes() + 4096) + 1024
        constants |= {
            "STAGES": stages,
            "STEP": STEP // 2 if self.form.q.shape[-1] == 64 else STEP,
            "SHARED_BYTES": shared,
        }
        integers = (*integers, *map(divider, self.strips[::-1]), divider(parts), size)
        launch = Launch(
            "attention_bias_gradient", constants, blocks * parts, (640, 1), live, integers, (self.form.scale,), shared
        )
        return [launch, column_sums(partials, d_bias, None)]


def schedule(form: Attention, gpu: Gpu) -> list[Launch]:
    passes = _Passes(form, gpu)
    tiles, tiling = passes.tiled_bias(transposed=False)
    if form.grad is None:
        return [tiling, passes.along_strips("Forward", tiles, None, None)]
    dq, dk, dv, d_bias, _ = form.outputs
    flipped, flipping = passes.tiled_bias(transposed=True)
    by_query, by_key = (
        passes.along_strips("QueryGradients", tiles, dq, None),
        passes.along_strips("KeyGradients", flipped, dk, dv),
    )
    return [tiling, flipping, by_query, by_key, *(passes.bias_gradient(tiles, d_bias) if d_bias else ())]


register(
    [attention, attention_for_training, attention_backward],
    schedule,
    declines=_declines,
    slower=_slower,
    supports=_misaligned,
)
