"""What a graph cannot hold runs the stock loop, with its results, and the log says why."""

import pytest
import torch
from generating import PAGED, STOCK, assert_same, check, generate, meddle_with, pair, patched_copy
from test_patch import transformers
from torch import nn

from opreg.accelerator import is_capturing
from opreg.patching.placeholders import Placeholder

pytestmark = pytest.mark.usefixtures("said")

calls = []


def count(self, x):
    self.count += 1
    return x.roll(self.count, 2)


def remember(self, x):
    self.history.append(x)
    return x.roll(len(self.history), 2)


def noted(x):
    calls.append(None)
    return x


class CountsInAGlobal(nn.Module):
    def forward(self, x):
        return noted(x)


def assert_falls_back(models, said, reason, **options):
    """The stock loop makes the stock draws, so even sampled tokens are equal."""
    assert_same(*(generate(model, **{"do_sample": True, "max_new_tokens": 4} | options) for model in models))
    assert STOCK in (message := said()) and reason in message


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beams"),
        ({"use_cache": False}, "no cache"),
        ({"disable_compile": True}, "disable_compile"),
        ({"max_new_tokens": 3}, "too few tokens"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "hidden states"),
    ],
)
def test_settings(options, reason, device, said):
    models = pair(device)
    assert_falls_back(models, said, reason, **options)
    generate(models[0], max_new_tokens=4)
    assert said().endswith(PAGED)


def test_a_cache_of_another_class(device, said):
    class Mine(transformers.DynamicCache):
        pass

    assert_same(*(generate(model, past_key_values=Mine()) for model in pair(device)))
    assert "its cache is a Mine" in said()


def test_a_static_cache(device, said, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "get_compiled_call", lambda self, config: self.__call__)
    assert_falls_back(pair(device), said, "static", cache_implementation="static")


def test_a_loop_of_the_models_own(device, said):
    def sample(self, *args, **kwargs):
        return transformers.GenerationMixin._sample(self, *args, **kwargs).flip(0)

    stock = pair(device)[1]
    stock.__class__ = type("Own", (type(stock),), {"_sample": sample})
    assert_falls_back((patched_copy(stock), stock), said, "not the one that opreg knows")


def test_an_input_that_the_loop_advances(device, said, monkeypatch):
    def update(self, outputs, kwargs, stock=transformers.GenerationMixin._update_model_kwargs_for_generation, **more):
        return stock(self, outputs, kwargs, **more) | {"cu_seq_lens_q": kwargs["cu_seq_lens_q"] + 1}

    models = pair(device)
    check(*models, cu_seq_lens_q=torch.zeros(3, 9))
    assert said().endswith(PAGED)
    monkeypatch.setattr(transformers.GenerationMixin, "_update_model_kwargs_for_generation", update)
    assert_falls_back(models, said, "`cu_seq_lens_q` may change", cu_seq_lens_q=torch.zeros(3, 9))


def test_a_new_hook(device, said):
    models = pair(device)
    check(*models)
    hooks = [model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: -y) for model in models]
    assert_falls_back(models, said, "model.layers.1.mlp has a forward hook")
    for hook in hooks:
        hook.remove()
    with nn.modules.module.register_module_forward_pre_hook(lambda *args: None):
        assert_falls_back(models, said, "global forward hook")


def test_offloading(device, said):
    accelerate = pytest.importorskip("accelerate")
    models = pair(device)
    accelerate.cpu_offload(models[0].model.layers[1], device)
    assert_falls_back(models, said, "model.layers.1 is offloaded")


def test_dynamic_rope(device, said):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
    models = pair(device, rope_parameters=rope, max_position_embeddings=10)
    for _ in range(2):
        assert_falls_back(models, said, "waits for the GPU")


def test_inputs_that_depend_on_the_length(device, said):
    models = pair(device, "phi3", original_max_position_embeddings=12)
    generate(models[0], max_new_tokens=4)
    assert said().endswith(PAGED)
    assert_falls_back(models, said, "depends on the length", max_new_tokens=5)


@pytest.mark.parametrize(
    ("meddle", "reason"),
    [
        (count, "Python state of Meddler"),
        (remember, "Python state of Meddler"),
        (lambda self, x: x / x.abs().max().item(), "waits for the GPU"),
    ],
)
def test_a_users_module(meddle, reason, device, said):
    assert_falls_back(meddle_with(pair(device), meddle), said, reason)


def test_a_module_that_writes_to_a_global(device, said):
    model, _ = pair(device)
    model.model.norm = CountsInAGlobal()
    calls.clear()
    generate(model)
    assert len(calls) == 8 and "Python state of noted" in said()


def test_a_users_module_without_state_is_captured(device, said):
    check(*meddle_with(pair(device), lambda self, x: x.tanh()))
    assert said().endswith(PAGED)


def test_a_replay_that_differs_from_the_forward(device, said):
    def differ(self, x):
        return -x if is_capturing(device) or torch._C._len_torch_dispatch_stack() else x

    assert_falls_back(meddle_with(pair(device), differ), said, "other logits")


def test_constants_from_the_host(gpu, said):
    def scale(self, x):
        return x * torch.tensor(2.0, device=gpu).add_(1) + torch.arange(x.shape[2]).to(x.device, x.dtype).cos()

    check(*meddle_with(pair(gpu), scale))
    assert said().endswith(PAGED)


def test_a_registered_attention_function(device, said, monkeypatch):
    def attend(module, query, key, *args, **kwargs):
        return registry["sdpa"](module, query * key.shape[2], key, *args, **kwargs)

    registry, models = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, pair(device)
    monkeypatch.setitem(registry, "mine", attend)
    for model in models:
        model.config._attn_implementation = "mine"
    assert_falls_back(models, said, "its attention is mine")


def test_dropout(device, said):
    models = [model.train() for model in pair(device, "gpt2", resid_pdrop=0.5)]
    assert_falls_back(models, said, "captur")


@pytest.mark.parametrize(
    "read", [lambda cache: int(cache.get_seq_length()), lambda cache: cache.layers[0].keys.shape[2] + 0]
)
def test_a_length_is_never_frozen(read, device, said):
    models = pair(device)
    for model in models:

        class Layer(type(model.model.layers[1])):
            def forward(self, x, **kwargs):
                cache = kwargs.get("cache") or kwargs["past_key_values"]
                return super().forward(x.roll(read(cache), 2), **kwargs)

        model.model.layers[1].__class__ = Layer
    assert_falls_back(models, said, "")


def test_a_placeholder_tells_only_what_does_not_grow():
    keys = Placeholder.of(torch.zeros(2, 3, 4, 5), "cache", 2)
    assert (keys.shape[1], keys.size(-1), keys.ndim, keys.dtype) == (3, 5, 4, torch.float32)
    assert keys.to(keys.device).contiguous() is keys
    for use in (lambda: range(keys.size(2)), lambda: keys.shape[2] == 4, keys.numel, keys.half, lambda: 2 * keys):
        with pytest.raises(BaseException, match=r"on the host|outside a routed attention"):
            use()
