"""Times opreg beside torch.compile and flex_attention, and beside each other peer that is installed.

    python benchmarks/peers.py [OP ...]        # takes the options of `opreg bench`, and --save

An adapter takes a benchmark's arguments and returns the peer's call, with everything prepared that its users would
prepare once. It returns None for a call that the peer cannot do.
"""

import argparse
import inspect
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import measurements
import torch
from torch.nn.attention.flex_attention import flex_attention

from opreg.bench.contenders import contenders
from opreg.bench.runner import UNSEEN_SIZES
from opreg.cli import bench


@cache
def compiled(function):
    return torch.compile(function, dynamic=False, fullgraph=True)  # a graph for each shape, as a warm server has


def under_compile(contender):
    def adapter(**arguments):
        work = contender(**arguments)
        return partial(compiled(work.func), *work.args, **work.keywords)

    return adapter


def liger_rotary(q, k, cos, sin, layout=None, **other):
    from liger_kernel.transformers.functional import liger_rope

    # Liger takes transformers' layout and tables, and works in place.
    return partial(liger_rope, q, k, cos, sin) if layout == "bhsd" and cos.ndim == 3 else None


def suits_flashinfer(x):
    return x.is_contiguous() and x.element_size() == 2 and x.data_ptr() % 16 == 0


def flashinfer_rotary(q, k, cos, sin, interleaved=False, layout=None, positions=None):
    from flashinfer.rope import apply_rope_with_cos_sin_cache

    head = q.shape[-1]
    if cos.ndim == 3:  # transformers' tables, and its transposed views of tokens-first memory
        cos, sin = (table[0, :, : head // 2].float() for table in (cos, sin))
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if q.requires_grad or not suits_flashinfer(q) or cos.shape[-1] % 16 or (layout and q.shape[1] != len(cos)):
        return None
    positions = torch.arange(len(cos), device=q.device) if positions is None else positions
    flat = [x.flatten(0, 1).flatten(1) for x in (q, k)]
    return partial(apply_rope_with_cos_sin_cache, positions, *flat, head, torch.cat((cos, sin), -1), not interleaved)


def liger(name, *options, synchronises=False):
    """A function of Liger's that takes the tensors in opreg's order, and then `options`."""

    def adapter(**arguments):
        function = getattr(import_module("liger_kernel.transformers.functional"), name)
        named = {key: arguments.pop(key) for key in ("reduction",) if key in arguments}
        return partial(function, *arguments.values(), *options, **named)

    adapter.synchronises = synchronises
    return adapter


def liger_swiglu(x, up=None, bias=None):
    # Its backward overwrites gate and up, and it would copy the halves of a packed tensor.
    return liger("liger_swiglu")(x=x, up=up) if up is not None and bias is None else None


def flashinfer_gated(name):
    def adapter(x, up=None, bias=None):
        fits = up is None and bias is None and suits_flashinfer(x) and x.shape[-1] % 16 == 0
        return partial(getattr(import_module("flashinfer"), name), x) if fits and not x.requires_grad else None

    return adapter


def flashinfer_rms_norm(x, weight, residual=None):
    import flashinfer

    if x.requires_grad or not suits_flashinfer(x) or (residual is not None and x.ndim > 2):
        return None
    if residual is None:
        return partial(flashinfer.rmsnorm, x, weight)
    return lambda: flashinfer.fused_add_rmsnorm(x, residual, weight) or (x, residual)  # in place


def biased_flex(q, k, v, mask, bias):
    """The rows that share the bias are flex_attention's batch."""

    def modify(score, row, head, query, key):
        return torch.where(mask[row, key], score + bias[head, query, key], -torch.inf)

    return flex_attention(q, k, v, modify)


def flex(q, k, v, mask=None, bias=None, **other):
    if bias is None:
        return None
    # Squeezing has a backward that copies nothing, which indexing has not.
    return lambda: compiled(biased_flex)(*(x.squeeze(0) for x in (q, k, v)), mask[0, :, 0, 0], bias.squeeze(0, 1))[None]


def trifast(q, k, v, mask=None, bias=None, **other):
    from trifast import triangle_attention

    if bias is None:
        return None
    # It wants heads before rows, and copies q, k and v to get them so. Its mask names what to drop.
    dropped = ~mask[:, :, 0, 0]
    return lambda: triangle_attention(*(x.transpose(1, 2) for x in (q, k, v)), bias.squeeze(1), dropped).transpose(1, 2)


def cuequivariance(q, k, v, mask=None, bias=None, **other):
    from cuequivariance_torch import triangle_attention

    return None if bias is None else partial(triangle_attention, q, k, v, bias, mask)


def varlen_attn(q, k, v, cu_seqlens):
    from torch.nn.attention.varlen import varlen_attn

    longest = int(cu_seqlens.diff().max())
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return partial(varlen_attn, q, k, v, cu_seqlens, cu_seqlens, longest, longest, window_size=(-1, 0), **grouped)


def flash_attention_3(q, k, v, cu_seqlens):
    from vllm.vllm_flash_attn import flash_attn_varlen_func  # vLLM's build of it, which has no backward

    longest = int(cu_seqlens.diff().max())
    attend = partial(flash_attn_varlen_func, q, k, v, longest, cu_seqlens, longest, cu_seqlens, causal=True)
    return None if q.requires_grad else partial(attend, fa_version=3)


def flash_attention_3_decode(q, k_cache, v_cache, lengths, block_table):
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    if k_cache.dtype != q.dtype:
        return None  # it would need the queries in fp8 too
    (batch, heads, size), (_, page_size, kv_heads, _), longest = q.shape, k_cache.shape, int(lengths.max())
    ends = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    plan = get_scheduler_metadata(
        batch, 1, longest, heads, kv_heads, size, lengths, q.dtype, cu_seqlens_q=ends, page_size=page_size, causal=True
    )
    options = dict(seqused_k=lengths, block_table=block_table, scheduler_metadata=plan, causal=True, fa_version=3)
    return partial(flash_attn_varlen_func, q, k_cache, v_cache, 1, ends, longest, **options)


@cache
def flashinfer_workspace(device):
    return torch.zeros(128 << 20, dtype=torch.uint8, device=device)


def flashinfer_prefill(q, k, v, cu_seqlens, backend="auto"):
    from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

    if q.requires_grad:
        return None
    wrapper = BatchPrefillWithRaggedKVCacheWrapper(flashinfer_workspace(q.device), backend=backend)
    wrapper.plan(cu_seqlens, cu_seqlens, q.shape[1], *k.shape[1:], causal=True, q_data_type=q.dtype)
    return partial(wrapper.run, q, k, v)


def flashinfer_decode(q, k_cache, v_cache, lengths, block_table, tensor_cores=True):
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    _, page_size, kv_heads, size = k_cache.shape
    counts = (lengths + page_size - 1) // page_size
    pages = block_table[torch.arange(block_table.shape[1], device=q.device) < counts[:, None]]
    ends, in_last_page = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), (lengths - 1) % page_size + 1
    wrapper = BatchDecodeWithPagedKVCacheWrapper(flashinfer_workspace(q.device), use_tensor_cores=tensor_cores)
    dtypes = dict(q_data_type=q.dtype, kv_data_type=k_cache.dtype)
    wrapper.plan(ends, pages, in_last_page, q.shape[1], kv_heads, size, page_size, **dtypes)
    return partial(wrapper.run, q, (k_cache, v_cache))


LIBRARIES = {
    "fa3": ("vllm", {"packed_attention": flash_attention_3, "paged_attention": flash_attention_3_decode}),
    "varlen_attn": ("torch", {"packed_attention": varlen_attn}),
    "trifast": ("trifast", {"attention": trifast}),
    "cuequivariance": ("cuequivariance_torch", {"attention": cuequivariance}),
    "flex": ("torch", {"attention": flex}),
    "liger": (
        "liger_kernel",
        {
            "rotary_emb_qk": liger_rotary,
            "silu_and_mul": liger_swiglu,
            "rms_norm": liger("liger_rms_norm", 1e-6),
            "layer_norm": liger("liger_layer_norm", 1e-5),
            "cross_entropy": liger("liger_cross_entropy", synchronises=True),
            "linear_cross_entropy": liger("liger_fused_linear_cross_entropy", synchronises=True),
            "softmax": lambda x, **other: None if other else liger("liger_softmax")(x=x),
            "add_rms_norm": liger("liger_fused_add_rms_norm", 1e-6),
        },
    ),
    "flashinfer": (
        "flashinfer",
        {
            "rotary_emb_qk": flashinfer_rotary,
            "silu_and_mul": flashinfer_gated("silu_and_mul"),
            "gelu_and_mul": flashinfer_gated("gelu_and_mul"),
            "rms_norm": flashinfer_rms_norm,
            "add_rms_norm": flashinfer_rms_norm,
            "packed_attention": flashinfer_prefill,
            "paged_attention": flashinfer_decode,
        },
    ),
    "flashinfer-fa2": ("flashinfer", {"packed_attention": partial(flashinfer_prefill, backend="fa2")}),
    "flashinfer-other": ("flashinfer", {"paged_attention": partial(flashinfer_decode, tensor_cores=False)}),
}


def peers(op):
    own = contenders(op)
    found = {"opreg+compile": under_compile(own["opreg"]), "compile": under_compile(own["eager"])}
    for name, (module, adapters) in LIBRARIES.items():
        if op in adapters and torch.cuda.is_available() and find_spec(module):
            found[name] = adapters[op]
    return found


def save(row, dtype):
    """The figures of a contender that failed or declined are removed. The faster of FlashInfer's decodes counts."""
    times, figures = {"baseline": row.baseline}, {name: {} for name in (*row.failures, *row.declined)}
    for name, time in sorted(row.times.items(), key=lambda item: item[1]):
        times.setdefault(name.removesuffix("-other"), time)
    for name, time in times.items():
        figures[name] = {"us": time}
        for other in ("baseline", "opreg"):
            if other in times and name not in ("baseline", other):
                figures[name][f"x_{other}"] = time / times[other]
    tokens = f"{UNSEEN_SIZES[0]} to {UNSEEN_SIZES[-1]}" if row.measure == "unseen" else row.tokens
    measurements.save({(row.op, row.case, dtype, row.measure, tokens, name): figures[name] for name in figures})


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 256
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    bench.add_arguments(parser)
    raise SystemExit(bench.run(measurements.parse_args(parser), peers, save))
