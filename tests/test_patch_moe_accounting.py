"""Which experts and routers `patch` swaps, and what it does when they change afterwards."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from test_patch import MOE, make_ids, ops_run, transformers
from test_patch_families import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, assert_close
from test_patch_fused_loss import Tagged
from test_patch_moe import assert_same_step, build_mixture, pair, parts, some
from torch import nn
from transformers.integrations import moe

import opreg
from opreg.patching.classes import stock_class
from opreg.patching.moe import interface

pytestmark = pytest.mark.usefixtures("recent_transformers")
ROUTE, EXPERTS = {"moe_route"}, {"moe_experts"}


def doubled(self, *args):
    return 2 * moe.batched_mm_experts_forward(self, *args)


def gate_of(function):
    """Give one module's class this `_apply_gate`, as a function of the two halves."""
    return lambda experts, patch: patch.setattr(
        stock_class(experts), "_apply_gate", lambda self, both: function(*both.chunk(2, -1))
    )


def choose(name):
    def change(experts, patch):
        patch.setitem(moe.ExpertsInterface._global_mapping, "doubled", doubled)
        experts.config._experts_implementation = name

    return change


def set_to(name, value):
    return lambda module, patch: setattr(module, name, value)


def replace_implementations(experts, patch):
    for name in ("auto", "grouped_mm"):
        patch.setitem(moe.ExpertsInterface._global_mapping, name, doubled)


def replace_a_helper(experts, patch, helper=moe._grouped_linear):
    experts.config._experts_implementation = "grouped_mm"
    patch.setattr(moe, "_grouped_linear", lambda *args, **kwargs: 2 * helper(*args, **kwargs))


def hook_the_activation(experts, patch):
    experts.act_fn.register_forward_hook(lambda module, args, y: 2 * y)


# For each change: the family, the change, and a part of the reason that the report then gives.
EXPERT_CHANGES = {
    "late clamp": ("mixtral", gate_of(lambda g, u: F.silu(g).clamp(max=20) * u.clamp(-20, 20)), "after its activation"),
    "two limits": ("mixtral", gate_of(lambda g, u: F.silu(g.clamp(max=2e4)) * u.clamp(-1e4, 1e4)), "one limit"),
    "swapped clamps": ("mixtral", gate_of(lambda g, u: F.silu(g.clamp(-2e4, 2e4)) * u.clamp(max=2e4)), "not SiLU"),
    "alpha": ("gpt_oss", set_to("alpha", 1.7), "alpha 1.702"),
    "exact GELU": ("mixtral", set_to("act_fn", nn.GELU()), "not SiLU, tanh GELU"),
    "distant clamp": ("mixtral", gate_of(lambda g, u: F.silu(g) * u.clamp(max=1e4)), "one limit"),
    "swapped halves": ("mixtral", gate_of(lambda g, u: F.silu(u) * g), "its gate"),
    "hook": ("mixtral", hook_the_activation, "activation is hooked"),
    "eager": ("mixtral", choose("eager"), "experts_implementation is 'eager'"),
    "registered": ("mixtral", choose("doubled"), "experts_implementation is 'doubled'"),
    "replaced": ("mixtral", replace_implementations, "other than transformers' usual"),
    "helper": ("mixtral", replace_a_helper, "`_grouped_linear` has been replaced"),
}


@pytest.mark.parametrize("name", EXPERT_CHANGES)
def test_changed_experts_run_their_own_code(name, device, monkeypatch):
    family, change, reason = EXPERT_CHANGES[name]
    model, stock = pair(family, device)
    for each in (stock, model):
        change(parts(each)[1], monkeypatch)
    assert_same_step(model, stock, make_ids(device), ROUTE)
    left = opreg.patch(model).left["model.layers.0.mlp.experts"]
    assert reason in left, left


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt_oss", set_to("limit", 0.05)),
        ("mixtral", gate_of(lambda g, u: F.silu(g.clamp(max=0.05)) * u.clamp(-0.05, 0.05))),
    ],
)
def test_a_new_limit_runs_the_stock_code_until_it_is_patched_again(family, change, device, monkeypatch):
    models = pair(family, device)
    for model in models:
        change(parts(model)[1], monkeypatch)
    assert_same_step(*models, make_ids(device), ROUTE)
    opreg.patch(models[0])
    assert_same_step(*models, make_ids(device))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_tanh_gelu_under_each_portable_implementation(implementation, device):
    model, stock = pair("mixtral", device, hidden_act="gelu_new")
    for each in (model, stock):
        each.set_experts_implementation(implementation)
    assert_same_step(model, stock, make_ids(device))
    assert "gelu_new" not in opreg.patch(model).swapped.values()


def quantised(experts):
    experts.down_proj = nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn))


def subclassed(experts):
    experts.down_proj = nn.Parameter(experts.down_proj.detach().as_subclass(Tagged))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (quantised, "quantised to torch.float8_e4m3fn"),
        (subclassed, "is a Tagged"),
        (lambda experts: setattr(experts, "scale", nn.Parameter(torch.ones(1))), "also has `scale`"),
        (lambda experts: setattr(experts, "has_gate", False), "no gate"),
        (lambda experts: setattr(experts, "forward", lambda *args: None), "replaced its forward"),
    ],
)
def test_other_experts_are_left(change, reason):
    change(parts(model := build_mixture("mixtral"))[1])
    assert reason in opreg.patch(model).left["model.layers.0.mlp.experts"]


def test_a_weight_of_another_class_reaches_the_stock_code(device):
    subclassed(parts(model := pair("mixtral", device)[0])[1])
    assert ops_run(model.model.layers[0].mlp, torch.randn(1, 3, 32, device=device)) == ROUTE


def test_the_experts_of_one_rank_skip_the_others_indices(device):
    """transformers' expert parallelism leaves a rank some experts, and marks all others with their number."""
    x, weights = torch.randn(3, 32, device=device), torch.tensor([[0.5, 0], [0, 0], [0.25, 0.75]], device=device)
    indices, layers = (
        torch.tensor([[1, 4], [4, 4], [3, 0]], device=device),
        [parts(m)[1] for m in pair("mixtral", device)],
    )
    for experts in layers:
        experts.gate_up_proj, experts.down_proj = (
            nn.Parameter(w[:4]) for w in (experts.gate_up_proj, experts.down_proj)
        )
        experts.num_experts, experts._is_expert_parallel = 4, True
    assert ops_run(layers[0], x, top_k_weights=weights, top_k_index=indices) == EXPERTS
    assert_close(*[experts(x, indices, weights) for experts in layers], "the result")


@some("deepseek_v3", "qwen3_moe")
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True), (torch.bfloat16, True)]
)
def test_half_precision_keeps_dtypes_and_meanings(family, dtype, autocast, tokens, device):
    (router, experts), (stock_router, stock_experts) = (parts(m.to(dtype)) for m in pair(family, device))
    x, eps = torch.randn(tokens, 32).to(device, dtype), torch.finfo(torch.bfloat16).eps
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        actual, expected = router(x), stock_router(x)
        assert ops_run(router, x) | ops_run(experts, x, actual[2], actual[1]) == MOE
        ours, theirs = (layer(x, actual[2], actual[1]) for layer in (experts, stock_experts))
    assert [(y.dtype, y.shape) for y in (*actual, ours)] == [(y.dtype, y.shape) for y in (*expected, theirs)]
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1].sort().values, expected[1].sort().values, rtol=2 * eps, atol=0)
    assert (ours - theirs).norm() < 4 * eps * theirs.norm()


def test_ties_go_to_the_lower_index(device):
    router = parts(pair("qwen3_moe", device)[0])[0]
    assert router(torch.zeros(1, 32, device=device))[2].tolist() == [[0, 1]]


@pytest.mark.parametrize(("name", "value"), [("top_k", 3), ("routed_scaling_factor", 2.0), ("topk_group", 1)])
def test_a_changed_router_runs_its_own_code_until_it_is_patched_again(name, value, device):
    models = pair("deepseek_v3", device)
    for model in models:
        setattr(parts(model)[0], name, value)
    assert_same_step(*models, make_ids(device), EXPERTS)
    opreg.patch(models[0])
    assert_same_step(*models, make_ids(device))


class Router(nn.Module):
    """A plain router, with places for a subclass to differ."""

    def __init__(self):
        super().__init__()
        self.weight, self.balance = nn.Parameter(torch.randn(8, 32)), nn.Buffer(torch.rand(8))

    def project(self, x):
        return F.linear(x, self.weight)

    def keys(self, scores):
        return scores + self.balance

    def share(self, weights):
        return weights / weights.sum(-1, keepdim=True)

    def forward(self, x):
        logits = self.project(x)
        scores = logits.sigmoid()
        indices = self.keys(scores).topk(2).indices
        return indices, self.share(scores.gather(1, indices)) / 4, logits


def without_autocast(self, x):
    with torch.autocast("cuda", enabled=False):
        return F.linear(x, self.weight)


def zeros_outside_groups(self, scores):
    keys = (scores + self.balance).view(-1, 4, 2)
    worth = keys.topk(2).values.sum(-1)
    kept = torch.zeros_like(worth).scatter(1, worth.topk(2).indices, 1).bool()
    return keys.masked_fill(~kept.unsqueeze(-1), 0).view(-1, 8)


def drifting(self, scores):
    return scores + self.balance.add_(0.5)


ODD_ROUTERS = {
    "scaled input": ("project", lambda self, x: F.linear(2 * x, self.weight), "`mul` before its linear"),
    "rounded input": ("project", lambda self, x: F.linear(x.half().float(), self.weight), "half"),
    "no autocast": ("project", without_autocast, "switches autocast"),
    "distant cap": ("project", lambda self, x: F.linear(x, self.weight).clamp(max=1e4), "`clamp`"),
    "noise": ("keys", lambda self, s: s + self.balance + 0 * torch.rand_like(s), "`rand_like`"),
    "training": ("keys", lambda self, s: s + self.balance + 0 if self.training else s + self.balance, "training mode"),
    "unused bias": ("keys", lambda self, s: s, "not those of moe_route"),
    "drifting bias": ("keys", drifting, "overwrites its bias"),
    "zeros for a mask": ("keys", zeros_outside_groups, "not those of moe_route"),
    "epsilon": ("share", lambda self, w: w / (w.sum(-1, keepdim=True) + 1e-6), "not those of moe_route"),
    "no gradient": ("share", lambda self, w: w / w.sum(-1, keepdim=True).detach(), "`detach`"),
}


@pytest.mark.parametrize("name", ODD_ROUTERS)
def test_a_router_that_does_more_is_left(name):
    method, function, reason = ODD_ROUTERS[name]
    assert reason in opreg.patch(type("OddRouter", (Router,), {method: function})()).left[""]


@pytest.mark.parametrize(("family", "is_swapped"), [("deepseek_v2", True), ("mistral4", False)])
def test_without_a_bias_a_group_is_worth_its_best_expert(family, is_swapped):
    """Mistral 4 adds up the best two."""
    name = {"deepseek_v2": "DeepseekV2", "mistral4": "Mistral4"}[family] + "TopkRouter"
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    sizes = {"n_routed_experts": 32, "n_group": 8, "topk_group": 7, "num_experts_per_tok": 1}
    config = transformers.AutoConfig.for_model(family, topk_method="group_limited_greedy", **sizes)
    assert bool(opreg.patch(getattr(modeling, name)(config)).swapped) == is_swapped


def test_a_users_router_is_swapped(device):
    stock, x = Router().to(device), torch.randn(5, 32, device=device)
    router = copy.deepcopy(stock)
    assert opreg.patch(router).swapped == {"": "moe_route"}
    assert ops_run(router, x=x) == ROUTE
    torch.testing.assert_close(router(x), stock(x))


def test_a_router_that_is_handed_its_bias(device):
    assert_same_step(*pair("minimax_m2", device), make_ids(device))


# The experts' reasons that any family may have.
KNOWN = ("no gate", "after its activation", "normalises each", "`gate_softcap`")


@pytest.mark.thorough(on_gpu=False)
def test_every_family_at_its_real_size():
    """With `-s`, this prints how many families are swapped, and why the others are not."""
    verdicts = Counter()
    for family, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        try:
            cls = getattr(transformers, name)
            if not cls._can_set_experts_implementation():
                continue
            with torch.device("meta"):
                model = cls(cls.config_class())
        except Exception:  # its default config is incomplete
            continue
        for block in [m for m in model.modules() if any(map(interface.is_used_by, m.children()))][:1]:
            report = opreg.patch(block)
            experts = next(name for name, child in block.named_children() if interface.is_used_by(child))
            reason = report.left.get(experts)
            assert experts in report.swapped or any(known in reason for known in KNOWN), (family, reason)
            verdicts[reason or "experts swapped"] += 1
            verdicts["router swapped" if "moe_route" in report.swapped.values() else "router left"] += 1
    print(verdicts)
    assert verdicts["router swapped"] > verdicts["router left"]
