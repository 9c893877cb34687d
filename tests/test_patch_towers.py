"""The families that Liger supports, their vision towers included, and encoders: results, and what each must get."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from test_patch import ops_run, perturb
from test_patch_families import assert_close

import opreg
from opreg.patching import norms

pytestmark = pytest.mark.usefixtures("recent_transformers")
architectures = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/architectures.py"))
TINY, build, batch, loss_of = (architectures[name] for name in ("TINY", "build", "batch", "loss_of"))
BEATS_TORCH = norms._beats_torch
QK, ROTARY, GATED_NORM = "rotary_emb_qk", "rotary_emb", "rms_norm, silu_and_mul"
# For the families of a plain run: the op that each module of a class must get.
TELLING = {
    "deepseek_v2": {"DeepseekV2Attention": QK},
    "deepseek_v3": {"DeepseekV3Attention": QK},
    "deepseek_v4": {"DeepseekV4Attention": ROTARY, "DeepseekV4UnweightedRMSNorm": "rms_norm"},
    "esm": {"EsmSelfAttention": QK, "LayerNorm": "layer_norm"},
    "gemma4": {"Gemma4TextAttention": ROTARY, "Gemma4VisionAttention": ROTARY, "Gemma4RMSNorm": "rms_norm"},
    "glm4": {"Glm4Attention": QK},
    "llama4": {"Llama4TextAttention": QK, "Llama4VisionAttention": QK, "Llama4TextExperts": "silu_and_mul"},
    "modernbert": {"ModernBertAttention": QK, "ModernBertMLP": "gelu_and_mul", "LayerNorm": "layer_norm"},
    "nemotron": {"ReLUSquaredActivation": "bias_act"},
    "qwen2_5_vl": {"Qwen2_5_VLVisionAttention": QK, "Qwen2_5_VLAttention": QK},
    "qwen3_next": {"Qwen3NextRMSNormGated": GATED_NORM},
}
FAMILIES = [
    pytest.param(family, marks=() if family in TELLING else pytest.mark.thorough)
    for group in ("TEXT", "VISION", "ENCODERS")
    for family in architectures[group]
]


def tiny(family, device):
    torch.manual_seed(0)
    with torch.device(device):
        model = perturb(build(family, TINY))
        return model, batch(model, 2, 24, TINY.side)


def train(model, inputs):
    torch.manual_seed(0)  # for dropout
    model.zero_grad()
    loss = loss_of(model, inputs)
    loss.backward()
    return {"loss": loss, **{name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}}


@pytest.fixture(autouse=True)
def any_layer_norm_is_large(monkeypatch):
    monkeypatch.setattr(norms, "_beats_torch", lambda x: True)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """TF32 would turn a difference in the last bit into one in the eleventh, in a patch embedding's gradient."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_before_on_the_ops_that_its_report_names(family, device):
    stock, inputs = tiny(family, device)
    model = copy.deepcopy(stock)
    report = opreg.patch(model)
    named = report.swapped | report.by_call
    ran = {}
    for name in named:
        watch_calls(model.get_submodule(name), name, ran)
    actual, expected = train(model, inputs), train(stock, inputs)
    for name in ran.keys() & report.swapped.keys():
        assert set(named[name].split(", ")) <= ran[name], name
    for cls, op in TELLING.get(family, {}).items():
        names = [name for name, module in model.named_modules() if type(module).__name__ == cls]
        assert {named.get(name) for name in names} == {op}
        assert all(set(op.split(", ")) <= ran[name] for name in names), cls
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name)


def watch_calls(module, name, ran):
    """Have each call of the module put the ops that it and its children ran in `ran[name]`."""
    forward = module.forward

    def call(*args, **kwargs):
        results = []
        ran[name] = ops_run(lambda: results.append(forward(*args, **kwargs)))
        return results[0]

    module.forward = call


@pytest.mark.thorough
@pytest.mark.parametrize("family", TELLING)
def test_autocast_is_no_less_accurate(family, device):
    stock, inputs = tiny(family, device)
    model, exact, errors = copy.deepcopy(stock.eval()), train(stock, inputs), []
    opreg.patch(model)
    for candidate in (model, stock):
        candidate.forward = torch.autocast(device.type, torch.bfloat16)(candidate.forward)
        found = train(candidate, inputs)
        errors.append(torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm())
    assert errors[0] <= 1.2 * errors[1]


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma4_text", "glm4", "llama4_text", "modernbert", "nemotron"])
def test_compile(family, device, monkeypatch):
    monkeypatch.setattr(norms, "_beats_torch", BEATS_TORCH)
    model, inputs = tiny(family, device)
    expected = train(copy.deepcopy(model), inputs)
    opreg.patch(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    actual = train(model, inputs)
    for name in expected:
        assert_close(actual[name], expected[name], name)
