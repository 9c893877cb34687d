"""`moe_route` against the routers of transformers, and its fallback's two forms. The matrix covers the rest."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from opreg import ops
from opreg.backends.torch import routing as fallback
from opreg.core import catalog
from opreg.testing.samples import Make, record_of

# By family: the router's class, the number of experts, top_k and the op's options.
ROUTERS = {
    "mixtral": ("MixtralTopKRouter", 8, 2, {}),
    "qwen3_moe": ("Qwen3MoeTopKRouter", 128, 8, {}),
    "olmoe": ("OlmoeTopKRouter", 64, 8, {"normalize": False}),
    "deepseek_v3": ("DeepseekV3TopkRouter", 256, 8, {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
    "gpt_oss": ("GptOssTopKRouter", 32, 4, {}),
}
SAMPLES = {**record_of("moe_route").quick, **record_of("moe_route").thorough}


@pytest.mark.parametrize("family", ROUTERS)
def test_routes_as_transformers_does(family, device, recent_transformers):
    name, experts, top_k, options = ROUTERS[family]
    config = SimpleNamespace(
        hidden_size=16, num_experts=experts, num_local_experts=experts, num_experts_per_tok=top_k,
        norm_topk_prob=options.get("normalize", True), n_group=options.get("groups"),
        topk_group=options.get("top_groups"), routed_scaling_factor=options.get("scale"),
    )  # fmt: skip
    router = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    torch.manual_seed(0)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.3)
    logits, *theirs = router.to(device)(torch.randn(32, 16).to(device))
    ours = ops.moe_route(logits, top_k, bias=getattr(router, "e_score_correction_bias", None), **options)
    incoming = torch.randn(32, experts).to(device)

    def outcome(weights, chosen):
        """In order of expert, since DeepSeek's router leaves its choice unsorted."""
        dense = torch.zeros_like(logits).scatter(1, chosen, weights)
        return chosen.sort().values, dense, *torch.autograd.grad(dense, logits, incoming)

    torch.testing.assert_close(outcome(*ours), outcome(*theirs))


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_form_for_a_cpu_routes_as_the_traced_one_does(sample):
    args = catalog.find("moe_route").positional(**SAMPLES[sample](Make(torch.device("cpu"), torch.float32)))
    traced = make_fx(lambda: fallback.moe_route(*args))()
    torch.testing.assert_close(fallback.moe_route(*args), traced(), equal_nan=True)


@pytest.mark.parametrize("top_k", [1, 7, 300])
def test_ties_go_to_the_lower_index_whatever_their_sign(device, top_k):
    values = torch.tensor([-2.0, -1.0, -1e-30, -0.0, 0.0, 1e-30, 1.0])
    drawn = torch.randint(7, (7, 300), generator=torch.Generator().manual_seed(0))
    logits = values[drawn.minimum(torch.arange(7)[:, None])]  # each value is the largest of one row
    expected = logits.argsort(descending=True, stable=True)[:, :top_k]
    assert torch.equal(ops.moe_route(logits.to(device), top_k)[1].cpu(), expected)


def test_a_saturated_sigmoid_keeps_its_gradient(device):
    logits = torch.tensor([[20.0, 0.0]], device=device, requires_grad=True)
    ops.moe_route(logits, 1, score="sigmoid", normalize=False)[0].sum().backward()
    torch.testing.assert_close(logits.grad[0, 0], (-logits.detach()[0, 0]).exp(), rtol=1e-5, atol=0)
