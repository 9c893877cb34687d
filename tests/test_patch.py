"""`opreg.patch`, on tiny random models."""

import copy
import functools
import io
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import opreg
from opreg.dispatch.hooks import watch
from opreg.ops.mlp import gated_linear
from opreg.patching import fusion, layers

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
SWIGLU = {"rotary_emb_qk", "rms_norm", "silu_and_mul"}
GEGLU = {"rotary_emb_qk", "rms_norm", "gelu_and_mul"}
MOE = {"moe_route", "moe_experts"}
ROUTED = {"packed_attention", "paged_attention"}
# For each family: its options, and the ops that it must get besides the loss.
FAMILIES = {
    "llama": ({}, SWIGLU),
    "mistral": ({}, SWIGLU),
    "qwen2": ({}, SWIGLU),
    "qwen3": ({}, SWIGLU),
    "gemma2": ({"final_logit_softcapping": 0.5}, GEGLU),
    "gemma3_text": ({}, GEGLU),
    "phi3": ({"partial_rotary_factor": 0.5}, SWIGLU),
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, {"gelu_new"}),
    "cohere": ({"logit_scale": 3.0}, {"rotary_emb_qk", "silu_and_mul", "layer_norm"}),  # interleaved pairs
    "phi": ({}, {"rotary_emb_qk", "gelu_new"}),  # a head with a bias
    "glm": ({}, SWIGLU),  # half of its table is unused
    "mixtral": ({"num_local_experts": 2}, {"rotary_emb_qk", "rms_norm"} | MOE),
}


def perturb(model):
    """Weights of 1 and biases of 0 would hide mistakes."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def build(family="llama", device=None, **options):
    torch.manual_seed(0)
    tokens = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **SIZES | tokens | FAMILIES.get(family, [{}])[0] | options)
    model = perturb(transformers.AutoModelForCausalLM.from_config(config).train())
    return model.to(device or opreg.get_accelerator().device)


def make_ids(device, seed=1, below=99):
    return torch.randint(2, below, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


@pytest.fixture
def ids(device):
    return make_ids(device)


def step(model, ids, **options):
    model.zero_grad()
    output = model(input_ids=ids, labels=ids.masked_fill(ids % 5 == 0, -100), **options)
    output.loss.backward()
    return output.loss, [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def fallback_warnings():
    """The messages of the block's warnings, once it has ended. Those given in earlier tests are given again."""
    fusion._warned.clear()
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", opreg.FallbackWarning)
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is opreg.FallbackWarning]


@contextmanager
def unfused(cause):
    """Expect exactly one warning that the loss is not fused, with this cause. With None, expect no warning."""
    with fallback_warnings() as messages:
        yield
    assert [cause and cause in message for message in messages] == ([True] if cause else []), messages


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def ops_run(function, *args, **kwargs):
    """The ops that swapped modules ran. Those of routed attention depend on the device, and have their own tests."""
    with watch() as seen:
        function(*args, **kwargs)
    return {name for name, _ in seen if not name.startswith("_")} - ROUTED


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_results(family, ids, request):
    if MOE & FAMILIES[family][1]:
        request.getfixturevalue("recent_transformers")
    model, stock = build(family), build(family)
    report = opreg.patch(model)
    assert set(report.swapped.values()) == ops_run(step, model, ids) == FAMILIES[family][1] | {"cross_entropy"}
    assert_same(step(model, ids), step(stock, ids))
    assert_same(model(ids).logits, stock(ids).logits)
    tokens = [m.eval().generate(ids, max_new_tokens=4, do_sample=False) for m in (model, stock)]
    assert torch.equal(*tokens)
    assert ops_run(step, stock, ids) == set(), "another instance was changed"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fused_loss_is_the_models_own(family, ids):
    model, stock = build(family), build(family)
    assert opreg.patch(model, fused_loss=True).swapped[""] == "linear_cross_entropy"
    assert "linear_cross_entropy" in ops_run(step, model, ids)
    for options in ({}, {"num_items_in_batch": torch.tensor(50)}, {"shift_labels": ids}):
        assert_same(step(model, ids, **options), step(stock, ids, **options))
    assert model(ids, labels=ids).logits is None
    assert_same(model(ids).logits, stock(ids).logits)
    assert_same(model.eval()(ids, labels=ids).logits, stock.eval()(ids, labels=ids).logits)


def test_the_report_gives_counts_and_reasons():
    report = opreg.patch(build("nanochat"))  # which rotates the other way
    assert "is not a rotation" in report.left["model.layers.1.self_attn"]
    lines = [line.split()[:5] for line in str(report).splitlines()]
    assert ["swapped", "9", "x", "NanoChatRMSNorm", "rms_norm"] in lines
    assert ["left", "2", "x", "NanoChatAttention", "its"] in lines


def test_patching_twice_is_harmless_and_unpatch_restores_all(ids):
    model = build()
    classes, keys, before = list(map(type, model.modules())), list(model.state_dict()), step(model, ids)
    state = torch.get_rng_state()
    with torch.inference_mode():
        first = opreg.patch(model)
    assert torch.equal(state, torch.get_rng_state())
    assert opreg.patch(model) == first and list(model.state_dict()) == keys
    fused = opreg.patch(model, fused_loss=True)
    assert fused != first and opreg.patch(model) == fused
    opreg.unpatch(model)
    assert list(map(type, model.modules())) == classes
    torch.testing.assert_close(step(model, ids), before, rtol=0, atol=1e-7)


def test_copies_stay_patched_and_saved_models_are_stock(ids, tmp_path):
    model = build()
    opreg.patch(model, fused_loss=True)
    file = io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert ops_run(step, other, ids) == SWIGLU | {"linear_cross_entropy"}
        assert_same(step(other, ids), step(model, ids))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(ids.device)
    assert loaded.config.architectures == ["LlamaForCausalLM"] and ops_run(loaded, ids) == set()
    assert_same(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, ids):
    model = build()
    opreg.patch(model, fused_loss=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, ids), step(build(), ids))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("head", [[], ["lm_head"]])
def test_lora(patch_first, head, ids):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "gate_proj", *head], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = build()
    if patch_first:
        opreg.patch(model, fused_loss=True)
    model = adapted(model)
    with unfused("not a plain nn.Linear" if head else None):
        report = opreg.patch(model, fused_loss=True)
        expected = SWIGLU | {"cross_entropy" if head else "linear_cross_entropy"}
        assert ops_run(step, model, ids) == set(report.swapped.values()) == expected
        assert_same(step(model, ids), step(adapted(build()), ids))


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading(patch_first, ids):
    accelerate = pytest.importorskip("accelerate")
    model, expected = build().eval(), build().eval()(ids).logits
    if patch_first:
        opreg.patch(model)
    accelerate.cpu_offload(model, ids.device)
    with unfused("as offloading and device maps do"):
        opreg.patch(model, fused_loss=True)
    assert ops_run(model, ids) == SWIGLU
    assert_same(model(ids).logits, expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    opreg.unpatch(model)
    assert ops_run(model, ids) == set()


def test_trainer(ids, tmp_path):
    pytest.importorskip("accelerate")
    data, results = [{"input_ids": row, "labels": row} for row in ids.cpu().repeat(4, 1)], []
    for model, patched in ((build(), True), (build(), False)):
        if patched:
            opreg.patch(model, fused_loss=True)
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.1, dataloader_pin_memory=False, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        results.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"], list(model.parameters())))
    assert_same(*results)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.thorough
def test_compile(family, ids):
    model = build(family, num_hidden_layers=1)
    expected = step(copy.deepcopy(model), ids, use_cache=False)
    opreg.patch(model, fused_loss=True)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ids.is_cuda else "aot_eager")
    assert_same(step(compiled, ids, use_cache=False), expected)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_autocast_is_no_less_accurate(family, ids):
    model, stock = build(family), build(family)
    exact = torch.cat([grad.flatten() for grad in step(stock, ids)[1]])
    opreg.patch(model, fused_loss=True)
    errors = []
    for candidate in (model, stock):
        candidate.forward = torch.autocast(ids.device.type, torch.bfloat16)(candidate.forward)
        errors.append((torch.cat([grad.flatten() for grad in step(candidate, ids)[1]]) - exact).norm())
    assert errors[0] <= 1.2 * errors[1]


def test_hooks_and_replacements_keep_working(ids):
    model, fired = build(), []
    first, second = (layer.mlp for layer in model.model.layers)
    first.act_fn.register_forward_hook(lambda *args: fired.append("before"))
    report = opreg.patch(model, fused_loss=True)
    assert report.left["model.layers.0.mlp"] == "its activation is hooked"
    hook = second.act_fn.register_forward_hook(lambda *args: fired.append("after"))
    model.lm_head.register_forward_hook(lambda *args: fired.append("head"))
    with unfused("its head has a hook"):
        output = model(ids, labels=ids, output_hidden_states=True)
    assert fired == ["before", "after", "head"] and len(output.hidden_states) == 3
    hook.remove()
    stock = build()
    for changed in (model, stock):
        changed.model.layers[1].mlp.act_fn = nn.ReLU()
        changed.loss_function = lambda logits, **other: logits.square().mean()
    with unfused("its loss_function is not the usual one"):
        assert_same(step(model, ids), step(stock, ids))


def test_a_decorated_attention_keeps_its_decorators(ids):
    model, calls = build(), []
    first, second = (layer.self_attn for layer in model.model.layers)
    stock = type(first)

    def counted(forward):
        @functools.wraps(forward)
        def wrapper(*args, **kwargs):
            calls.append(1)
            return forward(*args, **kwargs)

        return wrapper

    @functools.wraps(stock.forward)
    def opaque(*args, forward=stock.forward, **kwargs):
        return forward(*args, **kwargs)

    first.__class__ = type("Counted", (stock,), {"forward": counted(counted(stock.forward))})
    second.__class__ = type("Opaque", (stock,), {"forward": opaque})
    assert "has a decorator" in opreg.patch(model).left["model.layers.1.self_attn"]
    assert ops_run(model, ids) == SWIGLU and len(calls) == 2
    assert_same(step(model, ids), step(build(), ids))
    opreg.unpatch(model)
    assert ops_run(model, ids) == set()


def test_the_input_keeps_its_name(device):
    norm, x = build().model.norm, torch.randn(2, 32, device=device)
    expected = norm(hidden_states=x)
    assert opreg.patch(norm).swapped == {"": "rms_norm"}
    assert_same(norm(hidden_states=x), expected)


def test_one_position_for_a_whole_sequence(ids):
    model, position = build(), torch.tensor([[3]], device=ids.device)
    opreg.patch(model)
    assert "rotary_emb_qk" in ops_run(model, ids, position_ids=position)
    assert_same(step(model, ids, position_ids=position), step(build(), ids, position_ids=position))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but got str"):
        opreg.patch("meta-llama/Llama-3.2-1B")
    with pytest.raises(TypeError, match="fused_loss must be True or False"):
        opreg.patch(nn.Identity(), fused_loss="no")


def smollm2(device, dtype):
    """The tokenizer and the model. The test is skipped where they cannot be downloaded."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    return tokenizer, model


@pytest.mark.thorough
def test_smollm2(device):
    tokenizer, model = smollm2(device, torch.float32)
    prompt = tokenizer("The three largest cities of France are Paris,", return_tensors="pt").to(device)
    _, half = smollm2(device, torch.bfloat16)
    torch.manual_seed(0)
    with torch.no_grad():
        # Rounding errors are noisy, and it takes some hundreds of tokens to compare them.
        text = model.generate(**prompt, min_new_tokens=40, max_new_tokens=40, do_sample=True, num_return_sequences=8)
        tokens, exact = model.generate(**prompt, max_new_tokens=24, do_sample=False), model(text).logits
        stock_error = (half(text).logits - exact).abs().mean()
        for patched in (model, half):
            assert set(opreg.patch(patched).swapped.values()) == SWIGLU | {"cross_entropy"}
        assert torch.equal(model.generate(**prompt, max_new_tokens=24, do_sample=False), tokens)
        assert (half(text).logits - exact).abs().mean() <= stock_error


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_a_large_step_does_not_keep_the_gated_product(family, ids, gpu, monkeypatch):
    model = build(family)
    opreg.patch(model)

    def tensors_kept():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            model(ids)
        return len({x.untyped_storage().data_ptr() for x in kept})

    usual = tensors_kept()
    monkeypatch.setattr(layers, "LARGE_CALL", 1)
    assert tensors_kept() == usual - SIZES["num_hidden_layers"]
    assert_same(step(model, ids), step(build(family), ids))


def test_the_recomputing_mlps_result_can_be_changed_in_place(device):
    x, up, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 8), (2, 3, 8), (4, 8)))
    results = gated_linear(x, up, weight, "silu_and_mul", None), nn.functional.silu(x) * up @ weight.T
    assert_same(*[torch.autograd.grad(y.mul_(2).sum(), (x, up, weight)) for y in results])
