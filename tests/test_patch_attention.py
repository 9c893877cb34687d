"""`patch` routes attention to `packed_attention` and `paged_attention`.

Without a GPU the routing is forced on, and runs the ops' torch backends. The stock model is always on the CPU, where
the result for a query that sees no key does not depend on SDPA's choice of kernel.
"""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from test_patch import build, transformers
from test_patch_families import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, assert_close, build_tiny
from torch.nn.attention import SDPBackend, sdpa_kernel

import opreg
from opreg.dispatch.hooks import watch
from opreg.patching import masks, routing

pytestmark = pytest.mark.usefixtures("recent_transformers")
PACKED, PAGED = "packed_attention", "paged_attention"
# Every model has the same heads, so that a GPU compiles few kernels.
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"},
    "gpt_oss": {
        "sliding_window": 4,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
}
IDS = torch.randint(2, 99, (3, 9), generator=torch.Generator().manual_seed(1))


def padding(*rows):
    return {"attention_mask": torch.tensor([[int(kept) for kept in row] for row in rows])}


BATCHES = {
    "plain": {},
    "packed": {"position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 0], [*range(9)], [3, 4, 5, 0, 0, 1, 2, 3, 4]])},
    "right": padding("111111111", "111111100", "110000000"),
    "left": padding("001111111", "111111111", "000000001"),
    "both": padding("011111100", "000000000", "001110000"),
    "hole": padding("111111111", "111011111", "111111111"),
}


@pytest.fixture(autouse=True)
def route_on_a_cpu(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(routing, "has_kernels", lambda *args: True)


def pair(family, device, **options):
    """A patched model on the device, and a stock one on the CPU."""
    stock = build(family, "cpu", **MODELS.get(family, {}) | options)
    model = copy.deepcopy(stock).to(device)
    opreg.patch(model)
    return model, stock


def moved(model, arguments):
    return {name: x.to(model.device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def run(model, **arguments):
    """Logits, and with autograd the loss and the gradients. Padding has labels too, so its results count."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**moved(model, {"input_ids": IDS, "labels": IDS, "use_cache": False} | arguments))
    if output.loss.requires_grad:
        output.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"logits": output.logits, "loss": output.loss, **gradients}


def check(model, stock, work=run, **arguments):
    """Compare the two models' results, and return the attention ops that ran."""
    with watch() as seen:
        actual = work(model, **arguments)
    expected = work(stock, **arguments)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name].cpu(), expected[name], name)
    ran = [(op, backend) for op, backend in seen if op in (PACKED, PAGED)]
    assert model.device.type == "cpu" or all(backend != "torch" for _, backend in ran)
    return {op for op, _ in ran}


def generate(model, **options):
    settings = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    output = model.eval().generate(**moved(model, {"input_ids": IDS} | settings | options))
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


@pytest.mark.parametrize("family", MODELS)
def test_training(family, device):
    model, stock = pair(family, device)
    left = {"llama": {"plain"}, "gemma2": {"left", "both"}}.get(family, set()) | {"hole"}
    for name, batch in BATCHES.items():
        assert check(model, stock, **batch) == (set() if name in left else {PACKED}), name


@pytest.mark.parametrize("family", MODELS)
def test_generation(family, device):
    model, stock = pair(family, device)
    for name in ("plain", "left"):
        assert check(model, stock, generate, **BATCHES[name]) == {PACKED, PAGED}, name


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static", "disable_compile": True}, {"prefill_chunk_size": 4}, {"num_beams": 2}],
    ids=["static", "chunked", "beams"],
)
def test_other_ways_to_generate(family, options, device):
    model, stock = pair(family, device)
    for name in ("plain", "left"):
        assert check(model, stock, generate, **BATCHES[name], **options), name
    check(model, stock, generate, **BATCHES["right"], **options)  # the new tokens make a hole of the padding


def test_decoding_with_a_static_cache_stays_on_sdpa(device):
    model, stock = pair("llama", device)
    assert check(model, stock, generate, cache_implementation="static", disable_compile=True) == {PACKED}


def test_gradients_flow_through_a_cache(device):
    def in_chunks(model):
        cache, model = transformers.DynamicCache(config=model.config), model.eval()
        logits = torch.cat([model(ids, past_key_values=cache).logits for ids in IDS.to(model.device).split(4, 1)], 1)
        return {"logits": logits, "grad": torch.autograd.grad(logits.std(), model.model.embed_tokens.weight)[0]}

    assert check(*pair("mistral", device), in_chunks) == {PACKED}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_on_the_same_path(reentrant, device):
    model, stock = pair("llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert check(model, stock) == set()
    assert check(model, stock, **BATCHES["right"]) == {PACKED}


def test_a_forward_reads_its_mask_once(device, monkeypatch):
    model, readings, read = pair("llama", device)[0], [], masks._key_ranges
    monkeypatch.setattr(masks, "_key_ranges", lambda mask: readings.append(1) or read(mask))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            run(model, **BATCHES["packed"])
    assert len(readings) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_edited_between_layers(mode, device):
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][1, :, 3:, 2] = False

    models = pair("llama", device)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        assert check(*models, **BATCHES["right"]) == {PACKED}


def test_a_mask_that_is_refilled_between_calls(device):
    def twice(model):
        mask = torch.ones(3, 1, 9, 9, dtype=torch.bool, device=model.device).tril()
        run(model, attention_mask=mask)
        mask.data[:, :, 5:, :5] = False
        return run(model, attention_mask=mask)

    assert check(*pair("llama", device), twice) == {PACKED}


def test_other_calls_take_the_stock_path(device, monkeypatch):
    model, stock = pair("llama", device)
    packed, causal = BATCHES["packed"], torch.ones(3, 1, 9, 9, dtype=torch.bool).tril()
    prefix = causal | (torch.arange(9) < 3)
    for mask in (prefix, causal.float(), causal[:1], causal.expand(3, 4, 9, 9)):
        assert check(model, stock, attention_mask=mask) == set()
    for keywords in ({"position_bias": torch.randn(3, 4, 9, 9)}, {"unheard_of": 1}):
        assert check(model, stock, **packed, **keywords) == set()
    with torch.no_grad():
        assert check(model.eval(), stock.eval(), is_causal=False) == set()
    with sdpa_kernel(SDPBackend.MATH):
        assert check(model, stock, **packed) == set()
    sdpa, registry = F.scaled_dot_product_attention, transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    with monkeypatch.context() as context:
        context.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: sdpa(*args, **kwargs) / 2)
        assert check(model, stock, **packed) == set()
    with monkeypatch.context() as context:
        function = registry["sdpa"]
        context.setitem(registry._global_mapping, "sdpa", lambda *a, **k: (function(*a, **k)[0] / 2, None))
        assert check(model, stock, **packed) == set()
    for implementation, expected in (("eager", set()), ("sdpa", {PACKED})):
        model.set_attn_implementation(implementation)
        assert check(model, stock, **packed) == expected
        assert len(opreg.patch(model).routed) == 2 * len(expected)


def test_dropout_takes_the_stock_path(device):
    model = pair("llama", device, attention_dropout=0.5)[0]
    for training in (True, False):
        with watch() as seen:
            run(model.train(training), **BATCHES["packed"])
        assert (PACKED in dict(seen)) != training


def test_whoever_may_want_the_weights_gets_them(device):
    def weights(model, **options):
        return dict(enumerate(model(IDS.to(model.device), **options).attentions))

    model, stock = pair("gemma2", device)
    assert check(model, stock, weights, output_attentions=True) == set()
    assert check(model, stock) == {PACKED}, "the hooks that transformers has now added do not count"
    model.config.output_attentions = stock.config.output_attentions = True
    assert check(model, stock, weights) == set()
    model.config.output_attentions, shapes = False, []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: shapes.append(output[1].shape))
    run(model)
    assert shapes == [(3, 4, 9, 9)]


def test_another_eager_function_is_not_routed(device, monkeypatch):
    model, stock = pair("gemma2", device)
    file = sys.modules[type(model).__module__]
    function = file.eager_attention_forward
    for change in (lambda out: out / 2, lambda out: out.clamp(max=1e4)):
        monkeypatch.setattr(file, "eager_attention_forward", lambda *a, f=change, **k: (f(function(*a, **k)[0]), None))
        assert check(model, stock) == set()
        assert opreg.patch(model).routed == {}


def test_a_cap_under_sdpa_is_dropped_as_transformers_drops_it(device):
    try:
        model, stock = pair("gemma2", device, attn_implementation="sdpa")
    except ValueError:
        pytest.skip("this transformers does not let Gemma 2 use SDPA")
    assert check(model, stock, **BATCHES["packed"]) == {PACKED}


def test_only_that_instance_changes_and_unpatch_undoes_it(device):
    stock = build("llama", "cpu")
    model, twin = (copy.deepcopy(stock, {id(stock.config): stock.config}).to(device) for _ in range(2))
    report, packed = opreg.patch(model), BATCHES["packed"]
    assert report.routed == {f"model.layers.{i}.self_attn": f"{PACKED}, {PAGED}" for i in range(2)}
    assert ["routed", "2", "x", "LlamaAttention"] in [line.split()[:4] for line in str(report).splitlines()]
    assert twin.config is model.config and check(twin, stock, **packed) == set()
    assert check(pickle.loads(pickle.dumps(model)), stock, **packed) == {PACKED}
    opreg.unpatch(model)
    assert check(model, stock, **packed) == set()


def test_attention_without_rotary_embedding(device):
    model, stock = pair("gpt2", device, scale_attn_by_inverse_layer_idx=True)
    report = opreg.patch(model)
    assert "transformer.h.0.attn" in report.routed.keys() - report.swapped.keys()
    with torch.no_grad():
        assert check(model.eval(), stock.eval()) == {PACKED}


def test_autocast(device):
    model, stock = pair("qwen3", device)  # whose norms leave q and k in float32, beside a v in bfloat16
    exact = run(stock, **BATCHES["packed"])["logits"]
    with torch.autocast(device.type, torch.bfloat16), watch() as seen:
        logits = run(model, **BATCHES["packed"])["logits"]
        generate(model)
    assert {PACKED, PAGED} <= dict(seen).keys()
    assert (logits.cpu() - exact).norm() < 0.03 * exact.norm()


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_compiled_model_takes_the_stock_path(family, device):
    model, stock = pair(family, device, num_hidden_layers=1)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    assert check(model, stock, **BATCHES["right"]) == set()


@pytest.mark.thorough
def test_triton(device):
    if not opreg.get_accelerator().status("triton").available:
        pytest.skip("needs Triton")
    model, stock = pair("gpt_oss", device, num_hidden_layers=1)
    with opreg.use_backend(f"{PACKED}=triton,{PAGED}=triton", strict=True):
        assert check(model, stock, **BATCHES["both"]) == {PACKED}
        assert check(model, stock, generate, **BATCHES["left"], max_new_tokens=2) == {PACKED, PAGED}


def test_only_gpu_kernels_are_worth_routing_to(device, monkeypatch):
    monkeypatch.undo()
    assert routing.has_kernels(device, torch.float32, 8, 8) == (device.type == "cuda")
    assert not any(routing.has_kernels(device, *heads) for heads in ((torch.float64, 8, 8), (torch.float16, 8, 512)))
    with opreg.use_backend("torch"):
        assert not routing.has_kernels(device, torch.float32, 8, 8)


def test_a_captured_forward(gpu):
    model, stock = pair("llama", gpu)
    for batch in (BATCHES["plain"], BATCHES["right"]):
        arguments, graph = moved(model.eval(), {"input_ids": IDS, "use_cache": False} | batch), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(**arguments)
            with torch.cuda.graph(graph):
                logits = model(**arguments).logits
            graph.replay()
            assert_close(logits.cpu(), stock(IDS, **batch).logits, "logits")


@pytest.mark.thorough(on_gpu=False)
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_family(family, device):
    def infer(model, **arguments):
        with torch.no_grad():
            output = model.eval()(**moved(model, {"input_ids": IDS} | arguments))
        weights = [x for x in output.get("attentions") or () if x is not None]
        return {"logits": output.logits, **dict(enumerate(weights))}

    try:
        stock = build_tiny(family)
        model = copy.deepcopy(stock).to(device)
    except Exception as error:
        pytest.skip(f"{family} cannot be built tiny: {error!r:.120}")
    report, ran = opreg.patch(model), []
    works = [(run, BATCHES[name]) for name in ("packed", "right", "left")] if device.type == "cpu" else []  # dropout
    works += [(infer, {}), (infer, {"output_attentions": True}), (infer, BATCHES["right"])]
    works += [(generate, BATCHES[name] | {"use_cache": True}) for name in ("plain", "left")]
    for work, arguments in works:
        if work is generate:  # which the auxiliary losses cannot follow
            model.config.output_router_logits = stock.config.output_router_logits = False
        try:
            if not all(x.isfinite().all() for x in work(copy.deepcopy(stock), **arguments).values()):
                continue
        except Exception:  # not every family takes every batch
            continue
        ran.append(check(model, stock, work, **arguments))
    if not ran:
        pytest.skip(f"{family} does not run unpatched")
    assert bool(report.routed) == any(ran)
