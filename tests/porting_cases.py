"""For test_porting.py: the variables that each row of docs/porting.md is run with."""

import itertools
from importlib import import_module

import pytest
import torch
from porting_formulas import sharktank_angles, sharktank_layer

BOTH = (False, True)
REDUCTIONS = ("mean", "sum", "none")
SCALED_MM = "`torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype)`"


def normal(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def each(variables, **choices):
    """`variables` with every combination of the choices."""
    return [variables | dict(zip(choices, chosen)) for chosen in itertools.product(*choices.values())]


def rotary(name="x", shape=(2, 3, 8, 16), **choices):
    """Whole and partial rotations of 8 heads, by a table of 8 rows: as if the heads were the tokens."""
    tables = [{"cos": angles.cos(), "sin": angles.sin()} for angles in (torch.randn(8, 8), torch.randn(8, 4))]
    return [case for table in tables for case in each({name: torch.randn(shape)} | table, **choices)]


def codes(*shape, dtype=torch.float8_e4m3fn):
    return (30 * torch.randn(shape)).clamp(-127, 127).to(dtype)


def scaled_product(scale_a, scale_b, dtype=torch.float8_e4m3fn):
    """`b` is [K, N] and column-major."""
    operands = {"a": codes(4, 384, dtype=dtype), "b": codes(256, 384, dtype=dtype).T, "dtype": torch.float32}
    scales = {"scale_a": torch.rand(scale_a) / 30, "scale_b": torch.rand(scale_b) / 600}
    return each(operands | scales, bias=(None, torch.randn(256)))


def int32(**lists):
    return {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}


def paged(**shapes):
    """Sequences of 11 and 4 tokens in pages of 4, with their table in each library's form."""
    tables = int32(lengths=[11, 4], table=[[5, 0, 3], [2, 1, 1]], cu_q=[0, 5, 7], qo_indptr=[0, 5, 7], slots=[9, -1, 2])
    tables |= int32(indptr=[0, 3, 4], indices=[5, 0, 3, 2], last_page_len=[3, 4])
    tables |= int32(batch_indices=[0, 0, 1], positions=[9, 10, 3], starts=[2, 0])
    others = {"page_size": 4, "max_q": 5, "max_k": 11, "k_scale": 1.0, "v_scale": 1.0}
    return [normal(**{"k_cache": (6, 4, 2, 16), "v_cache": (6, 4, 2, 16), **shapes}) | tables | others]


def routed(weights, indices):
    """Five tokens that each have two of four experts, with the routing under these names."""
    return normal(x=(5, 16)) | dict(zip((weights, indices), torch.randn(5, 4).softmax(1).topk(2)))


def transformers_experts(*names):
    """The real module of each family, by the family's folder and the start of its classes' names."""
    transformers, modules = pytest.importorskip("transformers", minversion="5.17"), []
    for family, prefix in names:
        config = getattr(transformers, f"{prefix}Config")(hidden_size=16, experts_implementation="eager")
        config.intermediate_size = config.moe_intermediate_size = 8
        config.num_experts = config.num_local_experts = 4
        modeling = import_module(f"transformers.models.{family}.modeling_{family}")
        modules.append(getattr(modeling, f"{prefix}Experts")(config))
        for parameter in modules[-1].parameters():
            torch.nn.init.normal_(parameter, std=0.25)
    return each(routed("weights", "indices"), experts=modules)


def doubled_table(*shape):
    """Heads before tokens, and tables whose second half repeats the first, as transformers makes them."""
    angles = torch.randn(*shape[:-1], shape[-1] // 2).tile(2)
    return normal(q=(2, 4, 5, 16), k=(2, 2, 5, 16)) | {"cos": angles.cos(), "sin": angles.sin()}


def head(bias=True):
    return {"weight": torch.randn(12, 16) / 4} | normal(x=(5, 16)) | (normal(bias=12) if bias else {})


def labelled(variables, **choices):
    """Five tokens of twelve classes, of which one is ignored."""
    labels = {"labels": torch.tensor([3, 0, -100, 11, 3]), "class_weight": torch.rand(12) + 0.5}
    return each(variables | labels, **choices)


def key_mask(has_empty_row):
    mask = (torch.rand(2, 3, 7) > 0.4).float()
    mask[..., 2] = 1
    mask[1, 1] *= not has_empty_row
    return {"mask": mask}


def fastfold_scores(has_empty_row):
    return [normal(x=(2, 3, 4, 7, 7), bias=(2, 1, 4, 7, 7)) | key_mask(has_empty_row)]


def fastfold_heads(has_empty_row):
    return [normal(**dict.fromkeys("qkv", (2, 3, 4, 7, 16)), bias=(2, 4, 7, 7)) | key_mask(has_empty_row)]


def triangle_update():
    """The weights are in a module, so that each run gets its own copy, and compares their gradients."""
    shapes = {"norm_in": [8], "p_in": [12, 8], "g_in": [12, 8], "norm_out": [6], "p_out": [8, 6], "g_out": [8, 8]}
    weights = {f"{name}_weight": torch.randn(shape) / 3 for name, shape in shapes.items()}
    weights |= {f"{name}_bias": torch.randn(shape[0]) / 3 for name, shape in shapes.items()}
    variables = {"x": torch.randn(2, 5, 5, 8), "weights": torch.nn.ParameterDict(weights), "eps": 1e-3}
    return each(variables, direction=("outgoing", "incoming"), mask=(None, torch.rand(2, 5, 5).round()))


def triangle_heads(has_empty_row):
    (case,) = fastfold_heads(has_empty_row)
    return [case | {"bias": case["bias"][:, None], "mask": case["mask"].view(2, 3, 1, 1, 7), "scale": 0.2}]


def pair_biased():
    weights = {name: w / 4 for name, w in normal(w_proj_z=(2, 8), w_proj_g=(32, 32), w_proj_o=(32, 32)).items()}
    tensors = normal(**dict.fromkeys("qkv", (2, 2, 5, 16)), s=(2, 5, 32), z=(2, 5, 5, 8), w_ln_z=8, b_ln_z=8)
    return [tensors | weights | {"mask": torch.tensor([[1.0, 0, 1, 1, 0], [0, 1, 1, 1, 1]]), "heads": 2}]


def dropout():
    tensors = normal(**dict.fromkeys(("x", "gate", "residual"), (2, 3, 5, 16)), bias=16)
    return each(tensors | {"ones": torch.ones(2, 1, 5, 16), "p": 0.25}, training=BOTH)


def sharktank(table_of, names=("x",)):
    angles = sharktank_angles(16, 500.0, 8)
    variables = normal(**dict.fromkeys(names, (2, 3, 8, 16))) | {"rope_dimension_count": 16, "rope_freq_base": 500.0}
    variables["table"] = table_of(angles.float())
    layers = [{"use_hf": use_hf, "layer": sharktank_layer(angles, use_hf)} for use_hf in BOTH]
    return [case for layer in layers for case in each(variables | layer, n=(0, 4))]


def complex_table(angles):
    return torch.exp(1j * angles)


KEEPING = ", keeping its value for fully masked rows"
ONE_QUERY = ", with one query"
LAYER = "`layer(xt=x, start_index=n)`"
CASES = {
    SCALED_MM + ", per tensor": lambda: scaled_product((), ()),
    SCALED_MM + ", per row": lambda: scaled_product((4, 1), (1, 256)),
    SCALED_MM + ", in blocks": lambda: scaled_product((4, 3), (3, 2)),
    "`apply_rotary_emb(x, cos, sin, interleaved, inplace)`": lambda: rotary(interleaved=BOTH, inplace=BOTH),
    "`apply_rotary_emb(x, cos, sin, seqlen_offsets=n)`, with an int or a tensor": lambda: rotary(
        n=(0, 5, torch.tensor([4, 1], dtype=torch.int32))
    ),
    "`apply_rotary_emb(x, cos, sin, cu_seqlens=starts, max_seqlen=longest)`": lambda: rotary(
        shape=(11, 8, 16), starts=[torch.tensor([0, 3, 3, 9, 11], dtype=torch.int32)], longest=[6]
    ),
    "`apply_rotary_emb_qkv_(qkv, cos, sin)`": lambda: rotary("qkv", (2, 5, 3, 8, 16)),
    "`flash_attn_func(q, k, v, softmax_scale=scale, causal=causal)`": lambda: each(
        normal(q=(2, 4, 4, 16), k=(2, 7, 2, 16), v=(2, 7, 2, 16)), scale=(None, 0.4), causal=BOTH
    ),
    "`flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, causal=causal, window_size=(w, w), softcap=cap)`": (
        lambda: each(
            normal(q=(7, 4, 16), k=(12, 2, 16), v=(12, 2, 16))
            | int32(cu_q=[0, 5, 7], cu_k=[0, 8, 12], max_q=5, max_k=8),
            causal=BOTH,
            w=(-1, 2),
            cap=(0.0, 1.5),
        )
    ),
    "`flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=lengths, cache_leftpad=starts)`" + ONE_QUERY: (
        lambda: paged(q=(2, 1, 4, 16), k_cache=(2, 12, 2, 16), v_cache=(2, 12, 2, 16))
    ),
    "`flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table)`" + ONE_QUERY: (
        lambda: paged(q=(2, 1, 4, 16), k=(2, 1, 2, 16), v=(2, 1, 2, 16))
    ),
    "`ApplyRotaryEmb.apply(x, cos, sin, interleaved, in_place)`": lambda: rotary(interleaved=BOTH, in_place=BOTH),
    "`silu_and_mul(out, x)`": lambda: [normal(x=(5, 32), out=(5, 16))],
    "`gelu_and_mul(out, x)`": lambda: [normal(x=(5, 32), out=(5, 16))],
    "`gelu_tanh_and_mul(out, x)`": lambda: [normal(x=(5, 32), out=(5, 16))],
    "`gelu_new(out, x)`": lambda: [normal(x=(5, 32), out=(5, 32))],
    "`gelu_fast(out, x)`": lambda: [normal(x=(5, 32), out=(5, 32))],
    "`rms_norm(out, x, weight, eps)`": lambda: each(normal(x=(5, 32), out=(5, 32), weight=32), eps=[0.1]),
    "`fused_add_rms_norm(x, residual, weight, eps)`": lambda: each(
        normal(x=(5, 32), residual=(5, 32), weight=32), eps=[0.1]
    ),
    "`rotary_embedding(positions, q, k, head_size, cache, is_neox)`": lambda: each(
        normal(q=(5, 8 * 16), k=(5, 2 * 16)) | {"positions": torch.tensor([0, 1, 7, 4, 4]), "head_size": 16},
        cache=(torch.randn(8, 16), torch.randn(8, 8)),
        is_neox=BOTH,
    ),
    '`reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", k_scale, v_scale)`': lambda: paged(
        k=(3, 2, 16), v=(3, 2, 16)
    ),
    "`flash_attn_varlen_func(q, k_cache, v_cache, max_q, cu_q, max_k, seqused_k=lengths, causal=True, "
    "block_table=table)`, from `vllm_flash_attn`": lambda: paged(q=(7, 4, 16)),
    "`fused_topk(x, logits, top_k, renormalize)[:2]`": lambda: each(
        normal(logits=(5, 12)), x=[None], top_k=[3], renormalize=BOTH
    ),
    "`grouped_topk(x, logits, top_k, renormalize, groups, top_groups, scoring_func, scale, correction)`": lambda: each(
        normal(logits=(5, 12)) | {"x": None, "top_k": 3, "groups": 4, "top_groups": 2, "scale": 2.5},
        renormalize=BOTH,
        scoring_func=("softmax", "sigmoid"),
        correction=(None, torch.randn(12) / 4),
    ),
    "`fused_experts(x, w1, w2, topk_weights, topk_ids)`": lambda: [
        routed("topk_weights", "topk_ids") | {"w1": torch.randn(4, 12, 16) / 4, "w2": torch.randn(4, 16, 6) / 4}
    ],
    "`scaled_fp8_quant(x, use_per_token_if_dynamic=True)`": lambda: [normal(x=(5, 32))],
    "`scaled_fp8_quant(x)`": lambda: [normal(x=(5, 32))],
    "`scaled_fp8_quant(x, scale)`": lambda: [normal(x=(5, 32)) | {"scale": torch.tensor([0.003])}],
    "`cutlass_scaled_mm(a, b, scale_a, scale_b, dtype, bias)`, per token and channel, in fp8 or int8": lambda: [
        *scaled_product((4, 1), (1, 256)),
        *scaled_product((4, 1), (1, 256), torch.int8),
    ],
    "`experts(x, indices, weights)`, in Mixtral, Qwen3-MoE, OLMoE and DeepSeek-V3": lambda: transformers_experts(
        ("mixtral", "Mixtral"), ("qwen3_moe", "Qwen3Moe"), ("olmoe", "Olmoe"), ("deepseek_v3", "DeepseekV3")
    ),
    "`experts(x, indices, weights)`, in gpt-oss": lambda: transformers_experts(("gpt_oss", "GptOss")),
    "`liger_rms_norm(x, weight, eps, offset)`": lambda: each(
        normal(x=(2, 5, 32), weight=32), eps=[0.1], offset=(0.0, 1.0)
    ),
    "`liger_fused_add_rms_norm(x, residual, weight, eps, offset)`": lambda: each(
        normal(x=(5, 32), residual=(5, 32), weight=32), eps=[0.1], offset=(0.0, 1.0)
    ),
    "`liger_layer_norm(x, weight, bias, eps)`": lambda: each(normal(x=(5, 32), weight=32, bias=32), eps=[0.1]),
    "`LigerRMSNorm(width, eps, offset)`": lambda: each(normal(x=(2, 5, 32)), width=[32], eps=[0.1], offset=(0.0, 1.0)),
    "`liger_swiglu(gate, up)`": lambda: [normal(gate=(5, 32), up=(5, 32))],
    "`liger_geglu(gate, up)`": lambda: [normal(gate=(5, 32), up=(5, 32))],
    "`liger_softmax(x)`": lambda: [normal(x=(2, 5, 7))],
    "`liger_rotary_pos_emb(q, k, cos, sin)`": lambda: [
        doubled_table(*shape) for shape in ((1, 5, 16), (2, 5, 16), (2, 5, 8))
    ],
    "`liger_qwen2vl_mrope(q, k, cos, sin, sections)`": lambda: each(doubled_table(3, 2, 5, 16), sections=[[2, 3, 3]]),
    "`liger_cross_entropy(logits, labels, label_smoothing=s, lse_square_scale=z, softcap=cap)`": lambda: labelled(
        normal(logits=(5, 12)), s=(0.0, 0.1), z=[0.05], cap=(None, 1.5)
    ),
    "`liger_cross_entropy(logits, labels, class_weight, reduction=reduction)`": lambda: labelled(
        normal(logits=(5, 12)), reduction=REDUCTIONS
    ),
    "`liger_fused_linear_cross_entropy(x, weight, labels, bias, lse_square_scale=z, softcap=cap)`": lambda: labelled(
        head(), z=[0.05], cap=(None, 1.5)
    ),
    "`LigerFusedLinearCrossEntropyLoss(class_weight, reduction=reduction)(weight, x, labels, bias)`": lambda: labelled(
        head(), reduction=REDUCTIONS
    ),
    "`LigerFusedLinearScaledCrossEntropyFunction.apply(x, weight, labels, temperature, return_entropy=True)`": lambda: (
        labelled(head(bias=False), temperature=[0.7])
    ),
    "`LigerFusedMoEFunction.apply(x, gate_up, down, indices, weights)`": lambda: [
        routed("weights", "indices") | {"gate_up": torch.randn(4, 12, 16) / 4, "down": torch.randn(4, 16, 6) / 4}
    ],
    "`decode.run(q, cache)`, in the NHD layout": lambda: paged(q=(2, 4, 16), cache=(6, 2, 4, 2, 16)),
    "`prefill.run(q, cache)`, causal, in the HND layout": lambda: paged(q=(7, 4, 16), cache=(6, 2, 2, 4, 16)),
    "`append_paged_kv_cache(k, v, batch_indices, positions, cache, indices, indptr, last_page_len)`": lambda: paged(
        k=(3, 2, 16), v=(3, 2, 16), cache=(6, 2, 4, 2, 16)
    ),
    "`matmul_4d(a, b)`": lambda: [normal(a=(2, 3, 7, 5), b=(2, 3, 5, 8))],
    "`BiasGeluOp(config)(x, bias)`": lambda: each(normal(x=(2, 5, 32), bias=32), config=[None]),
    "`BiasReluOp(config)(x, bias)`": lambda: each(normal(x=(2, 5, 32), bias=32), config=[None]),
    "`DS4Sci_EvoformerAttention(q, k, v, [mask_bias, pair_bias])`": lambda: each(
        normal(**dict.fromkeys("qkv", (2, 3, 7, 7, 16)), pair_bias=(2, 1, 7, 7, 7)),
        mask_bias=[1e9 * (key_mask(False)["mask"].view(2, 3, 1, 1, 7) - 1)],
    ),
    "`quantize(x, groups, 8, Symmetric)[0].clamp(min=-127)`": lambda: each(normal(x=(4, 32)), groups=(2, 8)),
    "`dequantize(q, params, groups, 8, Symmetric)`": lambda: [
        {"q": codes(4, 32, dtype=torch.int8), "params": torch.rand(8, 1), "groups": 8}
    ],
    "`fused_softmax(x, mask, bias)`, on `[B, R, H, N, N]`": lambda: fastfold_scores(False),
    "`fused_softmax(x, mask)`, on global attention's `[B, R, H, N]`": lambda: [
        normal(x=(2, 3, 4, 7)) | key_mask(False)
    ],
    "`fused_softmax(x, mask, bias)`" + KEEPING: lambda: fastfold_scores(True),
    "`fused_attention_core(q, k, v, mask, bias)`": lambda: fastfold_heads(False),
    "`fused_attention_core(q, k, v, mask, bias)`" + KEEPING: lambda: fastfold_heads(True),
    # Global attention gates one z with the y of every token.
    "`bias_sigmod_ele(y, bias, z)`": lambda: [normal(y=(2, 5, 16), bias=16, z=(2, tokens, 16)) for tokens in (5, 1)],
    "`bias_dropout_add(x, bias, ones, residual, p, training)`": dropout,
    "`bias_ele_dropout_residual(x, bias, gate, ones, residual, p, training)`": dropout,
    "`FusedLayerNorm(width)`": lambda: [{"x": torch.randn(2, 5, 32) / 30, "width": 32}],  # small, so that eps shows
    "`triangle_multiplicative_update(x, direction, mask, eps=eps, **weights)`": triangle_update,
    "`triangle_attention(q, k, v, bias, mask, scale)`": lambda: triangle_heads(False),
    "`triangle_attention(q, k, v, bias, mask, scale)`" + KEEPING: lambda: triangle_heads(True),
    "`attention_pair_bias(s, q, k, v, z, mask, heads, w_proj_z, w_proj_g, w_proj_o, w_ln_z, b_ln_z)`": pair_biased,
    LAYER + ", with a complex table": lambda: sharktank(complex_table),
    LAYER + ", with a table of angles, one for each channel": lambda: sharktank(lambda a: a.repeat_interleave(2, 1)),
    LAYER + ", with a table that is a pair of cosines and sines": lambda: sharktank(
        lambda angles: torch.stack([angles.cos(), angles.sin()])
    ),
    "`layer(xq=q, xk=k, start_index=n)`": lambda: sharktank(complex_table, "qk"),
    LAYER + ", on one rank's share of the heads": lambda: sharktank(complex_table),
}
