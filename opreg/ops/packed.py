"""Attention for a batch whose sequences lie end to end in one tensor, with no padding."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opreg.backends.torch import packed as fallback
from opreg.core.call import Call
from opreg.core.catalog import OpFunction, Planner
from opreg.core.problem import Gradient, Gradients, Grads, On
from opreg.ops.common import aligned_like, gpu_modules, split_by_heads
from opreg.problems import packed as problems
from opreg.registry import define
from opreg.sharding import Split

_KERNELS = gpu_modules("packed")


@define("_packed_attention_backward", check=problems.packed_attention_backward, kernel_modules=_KERNELS)
def packed_attention_backward(
    grad: Tensor, out: Tensor, row_stats: Tensor, remainder: Tensor | None, q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, causal: bool, scale: float | None, window: int | None,
    softcap: float | None, sinks: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    args = q, k, v, cu_seqlens, cu_seqlens_k, causal, scale, window, softcap, sinks
    return fallback.backward(problems.packed_attention_backward(grad, out, row_stats, remainder, *args))


def _gradient(
    on: On, grads: Grads, outputs: tuple[Tensor, Tensor, Tensor | None], q: Tensor, k: Tensor, v: Tensor,
    cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, causal: bool, scale: float | None, window: int | None,
    softcap: float | None, sinks: Tensor | None,
) -> Gradients:  # fmt: skip
    out, row_stats, remainder = outputs
    args = q, k, v, cu_seqlens, cu_seqlens_k, causal, scale, window, softcap, sinks
    # The backward's fallback does not read `out`, so no second derivative may flow into it.
    return on(packed_attention_backward)(aligned_like(out, grads[0]), out.detach(), row_stats, remainder, *args)


def _with_extras(needs: object, *args: Any) -> Sequence[Tensor | None]:
    return fallback.forward_with_extras(problems.packed_attention(*args))


def _sharding(*args: Any) -> Split:
    q, k, v, *_, sinks = args
    return split_by_heads(args, q, (k, v), sinks)


@define(
    "packed_attention",
    check=problems.packed_attention,
    gradient=Gradient(("q", "k", "v", "sinks"), _gradient, with_extras=_with_extras),
    sharding=_sharding,
    autocast=("q", "k", "v"),
    kernel_modules=_KERNELS,
)
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    *,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention within each sequence of a packed batch. It is differentiable in q, k, v and `sinks`.

    A sequence's last query is aligned with its last key. A query that sees no key gives zeros. So do the tokens before
    the first sequence and after the last, which get gradients of zero whatever they hold. Rounding and the result's
    layout are those of `attention`, and gradients repeat bit for bit.

    There is no `max_seqlen`. The kernels read the boundaries on the GPU, so one compiled kernel and one captured graph
    serve any lengths. Boundaries that decrease, or lie outside the tensor, are a `ValueError` on a CPU and a
    device-side assert on a GPU. The kernels take head sizes up to 256, or 128 in float32, and on NVIDIA need sm_80.

    The cuda backend needs Hopper, half precision, contiguous heads whose sizes and addresses are multiples of 16 bytes,
    a positive scale and a cap of at most 256. Triton takes the rest.

    The torch backend takes one sequence at a time, for which a large call waits for the GPU. When it is traced or
    captured it scores every query against every key instead, and a NaN may then reach other sequences.

    Args:
        q: `[T, H, D]`.
        k, v: `[Tk, Hkv, D]`. Query head h uses head h // (H / Hkv). `v` may have another head size.
        cu_seqlens: `[B + 1]`, int32 or int64. Sequence b is `q[cu_seqlens[b] : cu_seqlens[b + 1]]`, and may be empty.
        cu_seqlens_k: the same for k and v, if their boundaries are not q's.
        causal: a query sees no key after its own position.
        scale: multiplies q·k. It is 1 / √D by default.
        window: a query sees only the keys that are less than this many positions away, as with transformers'
            `sliding_window`.
        softcap: a score s becomes softcap · tanh(s / softcap).
        sinks: `[H]`. For each head, one more logit in the softmax's denominator, which is neither scaled nor capped.

    Example:
        >>> q, k, v = torch.randn(3, 100, 4, 32)
        >>> opreg.ops.packed_attention(q, k, v, torch.tensor([0, 30, 100])).shape
        torch.Size([100, 4, 32])
    """
    args = q, k, v, cu_seqlens, cu_seqlens_k, causal, scale, window, softcap, sinks
    return fallback.forward(problems.packed_attention(*args))


def _takes_sdpa(call: Call) -> bool:
    # SDPA keeps the extra outputs to itself. In half precision its backward lacks the remainder, and loses digits.
    trains_well = call.recording and call.problem.q.element_size() > 2
    return (call.needs is None or trains_well) and fallback.suits_sdpa(call.problem)


def _without_saved_scores(call: Call) -> OpFunction:
    """The fallback, for a caller whose gradients come from the backward op, which works the scores out again."""
    extras = call.needs is not None
    run = fallback.by_sdpa if _takes_sdpa(call) else fallback.forward_with_extras if extras else fallback.forward
    return lambda *args: run(problems.packed_attention(*args))


packed_attention.register("torch")(
    Planner(_without_saved_scores, fills_outputs=False, differentiable=_takes_sdpa, any_size=True)
)
