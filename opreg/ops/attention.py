"""Fused attention with a mask and biases, as protein models need it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg import torch_private
from opreg.backends.torch import attention as fallback
from opreg.backends.torch import attention_blocks, sdpa
from opreg.core.call import Call, find_tensors
from opreg.core.catalog import OPS, OpFunction, Planner
from opreg.core.problem import Gradient, Gradients, Grads, On
from opreg.dispatch import operators
from opreg.ops.common import aligned_like, gpu_modules, heads_divide_alike
from opreg.problems import attention as problems
from opreg.problems.softmax import Bias
from opreg.registry import define
from opreg.sharding import Split, along

_KERNELS = gpu_modules("attention")


@define("_attention_backward", check=problems.attention_backward, kernel_modules=_KERNELS)
def attention_backward(
    grad: Tensor, out: Tensor, row_stats: Tensor, remainder: Tensor | None, biases_need: Sequence[bool],
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias, scale: float | None, causal: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return fallback.attention_backward(grad, biases_need, q, k, v, mask, bias, scale, causal)


def _gradient(
    on: On, grads: Grads, needs: Sequence[Any], outputs: tuple[Tensor, Tensor, Tensor | None],
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias, scale: float | None, causal: bool,
) -> Gradients:  # fmt: skip
    terms = zip(needs[3], bias) if isinstance(bias, (list, tuple)) else [(needs[3], bias)]
    biases_need = [need is not None for need, term in terms if term is not None]
    out, row_stats, remainder = outputs
    # The backward's fallback does not read `out`, so no second derivative may flow into it.
    dq, dk, dv, *d_biases = on(attention_backward)(
        aligned_like(out, grads[0]), out.detach(), row_stats, remainder, biases_need, q, k, v, mask, bias, scale, causal
    )
    if isinstance(bias, (list, tuple)):
        return dq, dk, dv, [None if term is None else d_biases.pop(0) for term in bias]
    return dq, dk, dv, d_biases[0]


def _sharding(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias, scale: float | None, causal: bool
) -> Split:
    """Split along batch, heads and queries. Heads must divide alike in q and k, unless k has only one."""
    whole = None if heads_divide_alike(q, (k, v), -3) else q.ndim - 3

    def labels(x: Tensor, last_whole: int) -> tuple[int | None, ...]:
        return tuple([None if label == whole else label for label in along(x, q, last_whole)])

    by_query = [labels(x, 2 if causal else 1) for x in (q, *find_tensors((mask, bias))[1])]
    return Split([by_query[0], labels(k, 2), labels(v, 2), *by_query[1:]])


def fits_sdpa(problem: problems.Attention) -> bool:
    return sdpa.fits(problem.q, problem.v, problem.biases, problem.scale)


def _beats_inductor(problem: problems.Attention, training: bool) -> bool:
    return not fits_sdpa(problem)


@define(
    "attention",
    check=problems.attention,
    gradient=Gradient(("q", "k", "v", "bias"), _gradient, with_extras=fallback.attention_with_extras),
    sharding=_sharding,
    beats_inductor=_beats_inductor,
    autocast=("q", "k", "v"),
    kernel_modules=_KERNELS,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """softmax(q·kᵀ · scale + bias) · v, among the keys that the mask keeps.

    The kernels never store the scores, and sum a shared bias's gradient as they go. They round the probabilities, and
    the scores' gradients, to `q`'s dtype before each enters a product. All else is float32, whose products on an NVIDIA
    GPU keep 21 bits. The result is dense, with its dimensions in `q`'s memory order. A query with no key left gives
    zeros. Masked keys enter the products with a weight of zero, so `k` and `v` must be finite there. A shared bias's
    gradient repeats bit for bit only under `torch.use_deterministic_algorithms`.

    The triton backend takes head sizes up to 256, or 128 in float32, and needs sm_80 on an NVIDIA GPU. The cuda backend
    is for Hopper GPUs, half precision, and aligned heads whose size is a multiple of 8 up to 64. It needs a bias with
    an entry for each query and key, which may be float32 and have any strides. A mask and a second bias must be the
    same for all queries. It declines the rest. Without a bias, SDPA is the automatic choice, if the scale is positive
    and the head sizes are equal. Heads that are not contiguous and 16-byte aligned are copied for it. What none of
    these takes runs the plain formula on 2^23 scores at a time.

    Args:
        q: `[..., H, Sq, D]`.
        k, v: `[..., Hkv, Sk, D]`. Query head h uses head h // (H / Hkv). `v` may have another head size.
        mask, bias: as in `softmax`, for scores of shape `[..., H, Sq, Sk]`.
        scale: 1 / √D by default.
        causal: the last query sees the last key, so one query sees a whole cache. SDPA's `is_causal` aligns to the
            first key instead.

    Example:
        >>> q, k, v = torch.randn(3, 1, 48, 4, 48, 32)
        >>> pair_bias, key_mask = torch.randn(1, 1, 4, 48, 48), torch.rand(1, 48, 1, 1, 48) > 0.1
        >>> opreg.ops.attention(q, k, v, key_mask, pair_bias).shape
        torch.Size([1, 48, 4, 48, 32])
    """
    takes_sdpa = torch_private.is_traced() and not torch_private.is_transformed() and sdpa.fits(q, v, bias, scale)
    return (sdpa if takes_sdpa else fallback).attention(q, k, v, mask, bias, scale, causal)


def _takes_sdpa(call: Call) -> bool:
    if call.needs is not None and not call.recording:
        return False  # the caller wants the extra outputs, which SDPA keeps to itself
    problem = call.problem
    takes_biases = call.device.type == "cpu" and not call.recording and not torch.is_autocast_enabled("cpu")
    return sdpa.fits(problem.q, problem.v, None if takes_biases else problem.biases, problem.scale)


def _without_all_scores(call: Call) -> OpFunction:
    return sdpa.attention if _takes_sdpa(call) else partial(attention_blocks.forward, call.needs)


def _needs_all_scores(call: Call) -> str | None:
    lean = _takes_sdpa(call) or attention_blocks.has_many_scores(call.problem)
    return None if lean else "SDPA would give another result, and the scores are few"


attention.register("torch")(
    Planner(_without_all_scores, _needs_all_scores, fills_outputs=False, differentiable=_takes_sdpa, any_size=True)
)
attention_backward.register("torch")(attention_blocks.backward)
operators.define_former("_attention_for_training", OPS["attention"], unused_results=2)
