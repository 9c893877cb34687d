"""`patch` swaps a module only if the op accounts for all that the module does, and its report says what runs."""

import copy

import pytest
import torch
from test_patch import assert_same, build, make_ids, ops_run, step, transformers, unfused
from test_patch_families import build_tiny, tiny_options
from test_patch_pickles import MLP, RMSNorm, ScaledMLP
from torch import nn

import opreg

SETTINGS = {"scale": 1.0}


def mlp(self, x):
    return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


def norm(self, x):
    return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


def remember(self, x):
    self.last = mlp(self, x)
    return self.last


def outside_eps(self, x):
    return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


# Most of these give the op's results on small float32 inputs. Each has a base class, a forward, and the reason.
LOOKALIKES = {
    "parameter": (ScaledMLP, lambda self, x: mlp(self, x) * self.scale, "it also has `scale`"),
    "buffer": (RMSNorm, lambda self, x: norm(self, x) * self.gain, "it also uses `gain`"),
    "distant clamp": (MLP, lambda self, x: mlp(self, x).clamp(max=1e30), "`clamp`"),
    "rare dropout": (MLP, lambda self, x: nn.functional.dropout(mlp(self, x), 1e-9, self.training), "`dropout`"),
    "size": (MLP, lambda self, x: mlp(self, x) * (2 if x.shape[1] > 1000 else 1), "`shape`"),
    "device": (RMSNorm, lambda self, x: norm(self, x) * (2 if x.is_cuda else 1), "`is_cuda`"),
    "values": (RMSNorm, lambda self, x: norm(self, x) * (2 if x.sum().item() > 1e30 else 1), "`item`"),
    "dtype": (RMSNorm, lambda self, x: norm(self, x) * (2 if x.dtype == torch.float16 else 1), "depends on the dtype"),
    "mode": (MLP, lambda self, x: mlp(self, x) * (1 if self.training else 2), "training mode"),
    "side effect": (MLP, remember, "its forward sets `last`"),
    "mutable global": (MLP, lambda self, x: mlp(self, x) * SETTINGS["scale"], "`SETTINGS`"),
    "mutable attribute": (MLP, lambda self, x: mlp(self, x) * self.scales[0], "`self.scales`"),
    "other formula": (RMSNorm, outside_eps, "not those of rms_norm"),
}


@pytest.mark.parametrize(("base", "forward", "reason"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_left_alone(base, forward, reason):
    module = type(base.__name__, (base,), {"forward": forward, "scales": [1.0]})()
    module.register_buffer("gain", torch.ones(()))
    report = opreg.patch(module)
    assert report.swapped == report.by_call == {} and reason in report.left[""]


def test_what_is_one_kernel_or_has_no_head_is_left_alone():
    with unfused("it has no causal language model's head"):
        report = opreg.patch(nn.Sequential(nn.RMSNorm(4), nn.GELU()), fused_loss=True)
    assert report.swapped == {} and set(report.left) == {"", "0", "1"}


@pytest.mark.usefixtures("recent_transformers")
def test_a_scale_that_starts_at_one_is_trained(device):
    stock, ids = build_tiny("inkling_text").to(device), make_ids(device)
    for name, parameter in stock.named_parameters():
        if name.endswith("global_scale"):
            parameter.data.fill_(1)
    model = copy.deepcopy(stock)
    report = opreg.patch(model, fused_loss=True)
    scaled = [name for name, module in model.named_modules() if "MLP" in type(module).__name__]
    assert {report.by_call[name] for name in scaled} == {"silu_and_mul"}
    assert report.swapped[""] == "linear_cross_entropy"
    assert model.config.unpadded_vocab_size < model.lm_head.out_features
    assert_same(step(model, ids), step(stock, ids))


@pytest.mark.parametrize("interleave", [False, True])
def test_a_setting_decides_which_rotary_function_is_called(interleave, device):
    stock, ids = build_tiny("deepseek_v3").to(device), make_ids(device)
    stock.config.rope_interleave = interleave
    model = copy.deepcopy(stock)
    report = opreg.patch(model)
    assert set(report.swapped.values()) == ops_run(step, model, ids)
    assert report.swapped["model.layers.0.self_attn"] == "rotary_emb_qk"
    for setting in (interleave, not interleave):
        model.config.rope_interleave = stock.config.rope_interleave = setting
        assert_same(step(model, ids), step(stock, ids))


@pytest.mark.usefixtures("recent_transformers")
def test_an_inner_model_that_gets_no_labels_is_left(device):
    config = transformers.Llama4Config(**tiny_options(transformers.Llama4Config()))
    model = transformers.Llama4ForConditionalGeneration(config).to(device)
    with unfused("fused_loss cannot run in Llama4ForConditionalGeneration"):
        report = opreg.patch(model, fused_loss=True)
    assert "does not pass it the labels" in report.left["language_model"]
    assert set(report.swapped.values()) == ops_run(step, model, make_ids(device))


def test_large_parts_that_are_left_have_reasons():
    left = opreg.patch(build_tiny("llama4_text")).left
    assert left["model.layers.3.self_attn"] == "it is set not to rotate"
    assert "mixture of experts" in left["model.layers.0.feed_forward.experts"]
    assert "no rotary embedding" in opreg.patch(build("gpt2")).left["transformer.h.0.attn"]
