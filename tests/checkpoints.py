"""Tiny quantised checkpoints, as transformers and compressed-tensors write them."""

from unittest import mock

import pytest
import torch
from test_patch import build, transformers

# The kernels take sizes and blocks that are multiples of 32.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def load(folder, device, dtype=torch.float32, **options):
    """Without a GPU, transformers would expand a FineGrainedFP8 checkpoint as it loads it."""
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    with mock.patch(f"{quantizer}.validate_environment"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).to(device)


def write_finegrained(folder, family="llama", **options):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers.integrations.finegrained_fp8")  # in old releases it needs Triton
    build(family, "cpu", **SIZES | options).save_pretrained(folder / "dense")
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    load(folder / "dense", "cpu", quantization_config=config).save_pretrained(folder)
    return folder


def write_compressed(folder, *schemes, **options):
    """Each scheme holds the arguments of a `QuantizationScheme`, and by default it is for all linear layers."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization

    model = build("llama", "cpu", **SIZES | options)
    groups = {f"group_{i}": {"targets": ["Linear"]} | scheme for i, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            largest = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
            for name, x in layer.named_parameters():
                if name.endswith("_scale"):  # each block gets its own, and some weights saturate
                    x.data.uniform_(0.2 / largest, 0.4 / largest).mul_(1 if name == "weight_scale" else 20)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def expanded(folder, device):
    """A checkpoint's model with the dense weights that its own library makes, and with unrounded activations."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] == "fp8":
        return load(folder, device, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    model = load(folder, device)
    for module in model.modules():
        module.quantization_enabled = False
    return model
