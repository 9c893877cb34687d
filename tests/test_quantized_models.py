"""transformers models after `opreg.nn.quantize`: generation, LoRA and `save_pretrained`."""

import copy
import logging

import pytest
import torch
from checkpoints import SIZES
from generating import PAGED, check, generate, patched_copy
from test_decode_ops import both_ways
from test_patch import build, make_ids, transformers
from test_patch_families import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, assert_close, build_tiny
from torch import nn

import opreg
from opreg.nn import QuantizedLinear
from opreg.patching import decode_ops


def pair(device, format, family="llama", head=False, **options):
    return with_quantized_copy(build(family, device, **SIZES | options).eval(), format, head)


def with_quantized_copy(dense, format, head):
    """A quantised copy, and then `dense` with the same values in its weights."""
    report = opreg.nn.quantize(model := copy.deepcopy(dense), format, block=(1, 32), head=head)
    for name in report.quantized:
        dense.get_submodule(name).weight.data = model.get_submodule(name).weight.dequantize()
    return model, dense


@pytest.mark.thorough(on_gpu=False)
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
@torch.no_grad()
def test_every_family_gives_the_logits_of_its_rounded_weights(family):
    ids = make_ids("cpu")
    try:
        (dense := build_tiny(family).eval())(input_ids=ids)
    except Exception as error:
        pytest.skip(f"it does not run at a tiny size: {type(error).__name__}")
    model, dense = with_quantized_copy(dense, "int4", head=True)
    assert_close(model(input_ids=ids).logits, dense(input_ids=ids).logits, "logits")


@pytest.fixture
def fusing(decode_kernels):
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("format", "family"), [("int4", "llama"), ("fp8", "qwen2"), ("int8", "phi3")])
def test_a_step_has_four_linear_launches_a_layer(format, family, device, fusing):
    model, dense = pair(device, format, family, head=True)
    fused, _, calls = both_ways(patched_copy(model), 3)
    assert (calls["fused_linear"], calls["quantized_linear"], calls["silu_and_mul"]) == (2 * 4 + 1, 0, 0)
    assert_close(fused, both_ways(dense, 3)[1], "logits")


def test_layers_that_are_stored_differently_or_hooked_are_not_joined(device, fusing):
    opreg.patch(model := build("llama", device, **SIZES).eval())
    opreg.nn.quantize(model, "int4", skip=["*0.self_attn.k_proj", "*0.mlp.up_proj", "*1.self_attn.v_proj"])
    opreg.nn.quantize(model, "int8", skip=["*0.self_attn.k_proj"])
    model.model.layers[1].mlp.gate_proj.register_forward_hook(lambda layer, inputs, y: 2 * y)
    fused, plain, calls = both_ways(model, 2)
    assert calls["fused_linear"] == 2 * 7 + 1
    assert_close(fused, plain, "logits")


def test_a_sibling_for_another_input_is_not_joined(fusing):
    layers = nn.ModuleDict({"q_proj": nn.Linear(8, 8), "k_proj": nn.Linear(4, 8), "v_proj": nn.Linear(4, 8)})
    opreg.nn.quantize(layers, "int4")
    with decode_ops.decode_ops([nn.Embedding(2, 16), layers], 1):
        fused = layers.q_proj(x := torch.randn(1, 8))
    assert_close(fused, layers.q_proj(x), "q")


def test_generate_replays_a_graph_with_the_fusions(device, said, fusing):
    model, dense = pair(device, "int4")
    check(patched_copy(model), dense)
    assert PAGED in said()


@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
def test_a_graph_in_bfloat16_is_about_as_close_to_float32_as_a_dense_model_is(format, device, said):
    model, dense = pair(device, format)
    output = generate(patched_copy(model.bfloat16()), return_dict_in_generate=True, output_logits=True)
    assert PAGED in said()
    with torch.no_grad():
        exact, rounded = (
            dense.to(dtype)(output.sequences).logits[:, -9:-1] for dtype in (torch.float32, torch.bfloat16)
        )
    assert (torch.stack(output.logits, 1) - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_lora_trains_as_over_the_dense_weights(format, device):
    peft = pytest.importorskip("peft")
    ids, gradients = make_ids(device), []
    for base in reversed(pair(device, format)):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        opreg.patch(model)
        model(ids, labels=ids).loss.backward()
        gradients.append({name: x.grad for name, x in model.named_parameters() if x.requires_grad})
    assert gradients[0].keys() == gradients[1].keys() and len(gradients[0]) == 2 * 7 * 2
    for name, gradient in gradients[1].items():
        assert_close(gradient, gradients[0][name], name)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="merging an adapter"):
            model.merge_adapter(safe_merge=safe_merge)
    assert isinstance(model.unload().model.layers[0].mlp.up_proj, QuantizedLinear)


def test_quantize_leaves_an_adapter_dense(device):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama", device), peft.LoraConfig(target_modules=["q_proj"]))
    report, layer = opreg.nn.quantize(model, "int8"), "base_model.model.model.layers.0.self_attn.q_proj"
    assert f"{layer}.base_layer" in report.quantized and "adapter" in report.left[f"{layer}.lora_A.default"]


@pytest.mark.parametrize(("format", "is_tied", "shard"), [("int4", True, "1GB"), ("fp8", False, "40KB")])
def test_save_pretrained_loads_into_an_empty_model(format, is_tied, shard, device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    saved, ids = pair(device, format, tie_word_embeddings=is_tied)[0], make_ids(device)
    saved.save_pretrained(tmp_path, max_shard_size=shard)
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    opreg.nn.load_quantized(model.eval(), tmp_path, device)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert torch.equal(model(ids).logits, saved(ids).logits)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])  # transformers would rename the last two's keys
@pytest.mark.usefixtures("recent_transformers")
def test_a_saved_folder_opens_with_load_quantized_and_never_as_a_dense_model(family, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    dense, ids = build_tiny(family).eval(), make_ids("cpu")
    opreg.nn.quantize(saved := copy.deepcopy(dense), "int8", head=True)
    for folder in (tmp_path / "quantized", tmp_path / "loaded"):
        saved.save_pretrained(folder)
        with pytest.raises(RuntimeError, match="mismatched_sizes"):
            type(saved).from_pretrained(folder)
        opreg.nn.load_quantized(model := copy.deepcopy(dense), folder)
        assert torch.equal(model(ids).logits, saved(ids).logits)
        saved = model
    assert "load_with_opreg" in caplog.text
