"""Patched mixtures of experts, against stock ones: training, sharding, LoRA, compiling and generating."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from generating import EVERYTHING, LEFT, check, generate, patched_copy
from test_patch import MOE, build, make_ids, ops_run, step
from test_patch_families import assert_close
from test_patch_fused_loss import HALF, two_steps, with_fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import opreg
from opreg.dispatch.hooks import watch
from opreg.patching import decode_ops
from opreg.testing.ranks import WORLD, run_on_ranks

pytestmark = pytest.mark.usefixtures("recent_transformers")
EIGHT = {"num_experts_per_tok": 2, "num_local_experts": 8, "num_hidden_layers": 1}
LATENT = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
MIXTURES = {
    "mixtral": EIGHT,
    "qwen3_moe": EIGHT | {"moe_intermediate_size": 16, "norm_topk_prob": True},
    "olmoe": EIGHT | {"num_key_value_heads": 4},
    "deepseek_v3": EIGHT | LATENT | {
        "num_key_value_heads": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 0,
        "n_group": 4, "topk_group": 2,
    },
    "gpt_oss": EIGHT,
}  # fmt: skip


def some(*quick):
    """All five families, of which a plain run on a CPU takes these."""
    slow = pytest.mark.thorough
    return pytest.mark.parametrize("family", [f if f in quick else pytest.param(f, marks=slow) for f in MIXTURES])


def build_mixture(family, device=None, **options):
    model = build(family, device, **MIXTURES.get(family, EIGHT) | options)
    for name, buffer in model.named_buffers():
        if "bias" in name:
            buffer += (0.1 * torch.randn(buffer.shape)).to(buffer.device)
    return model


def pair(family, device=None, **options):
    """A patched model and a stock one."""
    stock = build_mixture(family, device, **options)
    return patched_copy(stock), stock


def parts(model):
    """The router and the experts of the first layer."""
    block = model.model.layers[0].mlp
    return block.router if hasattr(block, "router") else block.gate, block.experts


def assert_same_step(model, stock, ids, ops=MOE, **options):
    """One training step agrees, and of the two ops it runs exactly `ops`."""
    actual = []
    assert ops_run(lambda: actual.extend(step(model, ids, **options))) & MOE == ops
    loss, gradients = step(stock, ids, **options)
    for index, (mine, theirs) in enumerate(zip([actual[0], *actual[1]], [loss, *gradients], strict=True)):
        assert_close(mine, theirs, f"result {index}")


@some(*MIXTURES)
def test_a_family_trains_with_its_auxiliary_loss(family, device):
    model, stock = pair(family, device, router_aux_loss_coef=0.5)
    ids = make_ids(device)
    assert_same_step(model, stock, ids, output_router_logits=True)
    actual, expected = (m(ids, labels=ids, output_router_logits=True) for m in (model, stock))
    assert actual.keys() == expected.keys()
    if "aux_loss" in expected:  # DeepSeek-V3 balances with a bias instead
        assert_close(actual.aux_loss, expected.aux_loss, "aux_loss")
        assert_close(torch.stack(actual.router_logits), torch.stack(expected.router_logits), "router_logits")


@some("gpt_oss")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant, device):
    models = pair(family, device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*models, make_ids(device), output_router_logits=True, use_cache=False)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


@some("qwen3_moe")
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("aim", ["dense layers", "experts and router"])
def test_lora(family, aim, patch_first, device):
    model, stock = build_mixture(family, device), build_mixture(family, device)
    options = {"target_modules": ["o_proj", "q_proj", "q_b_proj"]}
    if aim != "dense layers":
        router = "router" if family == "gpt_oss" else "gate"
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj", f"{router}.weight"]
    if patch_first:
        opreg.patch(model)
    model, stock = with_lora(model, **options), with_lora(stock, **options)
    if not patch_first:
        opreg.patch(model)
    for _ in range(2):  # PEFT changes the experts' class for each call, and changes it back
        assert_same_step(model, stock, make_ids(device))


def compare_sharded(family, options):
    def sharded(model):
        return with_fully_shard(model, "root", **options)

    first, stock = pair(family, "cpu", output_router_logits=True)
    opreg.patch(last := sharded(copy.deepcopy(stock)))
    losses, gradients = two_steps(sharded(stock))
    for model in (sharded(first), last):
        with watch() as seen:
            actual = two_steps(model)
        assert {op for op, _ in seen} >= MOE
        if options:  # rounding may change a token's experts, so only the losses are close
            torch.testing.assert_close(actual[0], losses, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
            assert [x.dtype for x in actual[1]] == [x.dtype for x in gradients]
        else:
            for mine, theirs in zip([*actual[0], *actual[1]], [*losses, *gradients], strict=True):
                assert_close(mine, theirs, family)


@pytest.mark.xdist_group("ranks")
@pytest.mark.thorough(on_gpu=False)
@pytest.mark.parametrize("options", [{}, {"mp_policy": HALF}], ids=["float32", "mixed"])
@pytest.mark.parametrize("family", MIXTURES)
def test_fsdp2(family, options):
    assert run_on_ranks(compare_sharded, family, options) == [None] * WORLD


@some()
def test_torch_compile_has_one_graph(family, device):
    model, stock = pair(family, device)
    ids = make_ids(device)
    torch.compiler.reset()
    model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    for mine, theirs in zip(step(model, ids)[1], step(stock, ids)[1], strict=True):
        assert_close(mine, theirs, family)


def test_copies_are_patched_and_others_are_not(device):
    stock, ids = build_mixture("deepseek_v3", device), make_ids(device)
    model = type(stock)(stock.config).to(device)
    model.load_state_dict(stock.state_dict())
    opreg.patch(model)
    assert model.config is stock.config and not ops_run(step, stock, ids)
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(same, stock, ids)
    opreg.unpatch(model)
    assert [type(part) for part in parts(model)] == [type(part) for part in parts(stock)]


@some("qwen3_moe")
def test_generate_runs_from_the_graph(family, device, said, decode_kernels):
    model, stock = (m.eval() for m in pair(family, device))
    for batch in ({}, LEFT):
        check(model, stock, **batch)
        message = said()
        assert "replays" in message and "without a graph" not in message, message


@some("gpt_oss")
def test_a_graph_in_half_precision(family, device, said, decode_kernels):
    # Each token gets all experts, so that rounding cannot change its choice.
    model = pair(family, device, num_experts_per_tok=8, topk_group=4)[0].eval().bfloat16()
    replayed = generate(model, **EVERYTHING).logits[1]
    assert "replays" in said()
    eager = generate(model, **EVERYTHING, disable_compile=True).logits[1]
    assert (replayed - eager).norm() < 4 * torch.finfo(torch.bfloat16).eps * eager.norm()


class Launches(TorchDispatchMode):
    """Counts torch's operators that write memory."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.counts[op.name()] += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"])
def test_a_decode_step_has_three_ops_and_no_casts(family, device, decode_kernels, monkeypatch):
    model = pair(family, device)[0].eval().bfloat16()
    block, x = model.model.layers[0].mlp, torch.randn(1, 1, 32, device=device).bfloat16()
    results = {
        "fused_linear": x.new_zeros(1, 8),
        "moe_route": (torch.ones(1, 2, device=device), torch.zeros(1, 2, dtype=torch.int64, device=device)),
        "moe_experts": x[0],
    }
    called = []
    for name, result in results.items():
        monkeypatch.setattr(opreg.ops, name, lambda *args, n=name, y=result, **kwargs: called.append(n) or y)
    with torch.no_grad(), Launches() as launches, decode_ops.decode_ops([*model.modules()], 1):
        block(x)
    assert called == [*results] and not launches.counts


@some(*MIXTURES)
def test_a_decode_step_keeps_the_routers_results(family, device, decode_kernels):
    model = pair(family, device)[0].eval().bfloat16()
    router, x = parts(model)[0], torch.eye(32, device=device)[:3].bfloat16()  # whose logits are exact in any kernel
    with torch.no_grad():
        with decode_ops.decode_ops([*model.modules()], 3):
            fused = [result.clone() for result in router(x)]
        torch.testing.assert_close(fused, [*router(x)], rtol=0, atol=0)
