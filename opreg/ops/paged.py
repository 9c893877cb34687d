"""Attention to a KV cache for serving, and the write that fills the cache.

A cache is `[pages, page_size, Hkv, D]`, with any page size and any strides. So the layouts of vLLM, FlashInfer and
transformers are views of one. It has the dtype of the tokens, or is `float8_e4m3fn`. With `k_scale` or `v_scale`, each
a positive number or a tensor that holds one, it holds x / scale.

Index tensors are int32 or int64. The kernels read them on the GPU, so one captured graph serves any lengths, pages and
slots. A value that points outside a tensor is a `ValueError` on a CPU, and a device-side assert on a GPU.
"""

from typing import Any

from torch import Tensor

from opreg.backends.torch import paged as fallback
from opreg.backends.torch.cpu import for_cpu
from opreg.ops.common import split_by_heads
from opreg.problems import paged as problems
from opreg.registry import define
from opreg.sharding import Split


def _attention_sharding(*args: Any) -> Split:
    q, k_cache, v_cache, *_, sinks, _k_scale, _v_scale, return_lse = args
    split = split_by_heads(args, q, (k_cache, v_cache), sinks)
    return split._replace(outputs=[split.inputs[0], split.inputs[0][:2]][: 1 + return_lse])


@define(
    "paged_attention",
    check=problems.paged_attention,
    differentiable=False,
    sharding=_attention_sharding,
    kernel_modules={"cuda": "opreg.backends.cuda.paged", "triton": "opreg.backends.triton.paged"},
)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal attention of each sequence's newest tokens to its cached keys and values. It has no gradient.

    Write the new tokens to the cache first. One call may mix decoding, speculative tokens and chunks of prompts. The
    rows and the table's entries that no query sees have no effect, and may hold NaN and -1. A query that sees no key
    gives zeros, so a length of 0 pads a batch.

    Rounding, head sizes and the torch backend's cost are as in `packed_attention`. With few sequences the kernels split
    each one's keys among SMs, so the last bits depend on the batch. On an NVIDIA GPU they need sm_89 for an fp8 cache.

    The cuda backend has the needs that `packed_attention` lists.

    Args:
        q: `[T, H, D]`.
        k_cache, v_cache: `[pages, page_size, Hkv, D]`. `v_cache` may have another head size.
        lengths: `[B]`, each sequence's tokens in the cache, the new ones included.
        block_table: `[B, max_pages]`, each sequence's pages in order. Without it, page b is sequence b.
        cu_seqlens: `[B + 1]`, the boundaries of the sequences in `q`. Without it each has one query, and T is B.
        starts: `[B]`. A sequence's keys before this position are left padding, which no query sees.
        scale, window, softcap, sinks: as in `packed_attention`.
        return_lse: also return the natural log of each softmax's denominator, `[T, H]` in float32. It counts the sink,
            and is -inf for an empty sum.

    Example:
        >>> k_cache, v_cache = torch.randn(2, 8, 16, 2, 32)
        >>> q, lengths, table = torch.randn(2, 4, 32), torch.tensor([20, 3]), torch.tensor([[5, 0], [7, -1]])
        >>> opreg.ops.paged_attention(q, k_cache, v_cache, lengths, table).shape
        torch.Size([2, 4, 32])
    """
    problem = problems.paged_attention(
        q, k_cache, v_cache, lengths, block_table, cu_seqlens, starts, scale, window, softcap, sinks, k_scale, v_scale,
        return_lse,
    )  # fmt: skip
    return fallback.paged_attention(problem)


@define(
    "write_kv_cache",
    check=problems.write_kv_cache,
    mutates=("k_cache", "v_cache"),
    sharding=lambda *args: split_by_heads(args, args[0], args[1:4]),
    kernel_modules={"cuda": "opreg.backends.cuda.write_cache", "triton": "opreg.backends.triton.paged"},
)
def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Store each token's key and value in the caches. No other row changes, and no cache is copied when compiled.

    An fp8 cache saturates at ±448, and keeps NaN.

    Args:
        k, v: `[T, Hkv, D]`.
        slots: `[T]`. Token t goes to row `slots[t] % page_size` of page `slots[t] // page_size`. A token with a
            negative slot is skipped. A row that several tokens go to may get a mix of them.

    Example:
        >>> k_cache, v_cache = torch.zeros(2, 8, 16, 2, 32)
        >>> k, v = torch.ones(2, 3, 2, 32)
        >>> opreg.ops.write_kv_cache(k, v, k_cache, v_cache, torch.tensor([17, -1, 18]))
        >>> k_cache[1, :4, 0, 0]
        tensor([0., 1., 1., 0.])
    """
    fallback.write_kv_cache(problems.write_kv_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale))


def _decode(*args: Any) -> Tensor:
    return fallback.decode(problems.paged_attention(*args))


paged_attention.register("torch")(for_cpu(lambda call: _decode, lambda call: fallback.is_plain_decode(call.problem)))
write_kv_cache.register("torch")(
    for_cpu(lambda call: fallback.write_rows, lambda call: fallback.has_flat_rows(call.problem))
)
