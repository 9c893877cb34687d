"""A patched model's `generate` replays a CUDA graph, and gives the stock results."""

import copy
import itertools
import pickle

import pytest
import torch
from generating import (
    EVERYTHING,
    FAMILIES,
    IDS,
    LEFT,
    MASKED,
    PAGED,
    STOCK,
    assert_same,
    cache_of,
    check,
    generate,
    pair,
    patched_copy,
)
from test_patch import perturb, transformers
from test_patch_attention import BATCHES

import opreg
from opreg.patching.generation import cache, steps

pytestmark = pytest.mark.usefixtures("said")

SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 12, "top_p": 0.8, "min_p": 0.3}


def stop_tokens(stock, **options):
    """Tokens at which the rows stop at different steps, and all before the eighth."""
    tokens = generate(stock, **options)[:, IDS.shape[1] :]
    return [tokens[row, step].item() for row, step in enumerate((0, 2, 4))]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_logits_and_cache(family, device, said):
    models = pair(device, family)
    check(*models, **LEFT)
    assert said().endswith(PAGED)
    stopped = check(*models, eos_token_id=stop_tokens(models[1]))
    assert stopped.sequences.shape[1] < IDS.shape[1] + 8 and said().endswith(PAGED)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_mask_with_a_hole(family, device, said):
    check(*pair(device, family), **BATCHES["hole"])
    assert MASKED in said()


def test_attention_that_is_not_routed(device, said):
    check(*pair(device, attn_implementation="eager"), **LEFT)
    assert MASKED in said()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_the_tokens(mode, device, said):
    model, stock = pair(device)
    embeddings = {"input_ids": None, "inputs_embeds": stock.model.embed_tokens(IDS.to(device)).detach()}
    with mode():
        for options in ({"eos_token_id": stop_tokens(stock)}, embeddings, {"input_ids": IDS[:1, :1]}):
            assert_same(generate(model, **options), generate(stock, **options))
            assert said().endswith(PAGED)


def test_processors(device, said):
    models = pair(device)
    stops = stop_tokens(models[1])
    options = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 3, "suppress_tokens": [5, 6]}
    check(*models, **options, eos_token_id=stops, forced_eos_token_id=stops[0], renormalize_logits=True)
    assert said().endswith(PAGED)


@pytest.mark.parametrize("options", [{"min_new_tokens": 4}, {"min_length": 12, "repetition_penalty": 1.2}])
def test_banned_tokens(options, device, said):
    model, stock = pair(device)
    stops = stop_tokens(stock)
    for more in ({"eos_token_id": stops}, {"eos_token_id": stops[2], "suppress_tokens": [stops[1], 1000]}):
        assert_same(generate(model, **options, **more), generate(stock, **options, **more))
        assert said().endswith(PAGED)


def test_a_ban_ends_at_its_length(device):
    model, stock = pair(device)
    for least in (3, 4):
        options = {"sequence_bias": [[[7], 1e3]], "eos_token_id": 7, "min_new_tokens": least}
        assert generate(model, **options).shape == generate(stock, **options).shape == (3, IDS.shape[1] + least + 1)


def test_a_tokenizer_for_stop_strings_does_not_stop_the_routing(device, said):
    check(*pair(device), tokenizer="which generate passes on to every layer")
    assert said().endswith(PAGED)


def test_with_fused_linear_layers(device, said, monkeypatch):
    monkeypatch.setattr("opreg.patching.decode_ops.has_kernel", lambda weight, batch: True)
    for family in ("llama", "gemma2", "gpt2"):
        with opreg.trace() as ran:
            check(*pair(device, family), **LEFT)
        assert said().endswith(PAGED) and "fused_linear" in dict(ran.counts.keys())


class Witness:
    """A processor, a criterion and a streamer, which notes all that it is given."""

    def __init__(self):
        self.seen = []

    def process(self, input_ids, scores):
        self.seen += [input_ids.clone(), scores]
        return scores.roll(len(self.seen), 1)

    def stop(self, input_ids, scores):
        self.seen += [input_ids.clone(), len(scores)]
        return torch.arange(len(input_ids), device=input_ids.device) * 2 + IDS.shape[1] + 2 == input_ids.shape[1]

    def put(self, tokens):
        self.seen += [tokens, tokens.device.type]

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("eos", [None, 98])
def test_users_code_sees_the_stock_steps_and_no_more(eos, device, said):
    def run(model):
        witness = Witness()
        code = {"logits_processor": [witness.process], "stopping_criteria": [witness.stop], "streamer": witness}
        return generate(model, **code, **EVERYTHING, eos_token_id=eos).sequences, witness.seen

    assert_same(*map(run, pair(device)))
    assert said().endswith(PAGED)


def test_sampling_has_the_stock_distribution(device, said):
    model, stock = pair(device)
    rows, prompt = 2000, IDS[:1, :1]
    first = {
        "logits_processor": [lambda ids, scores: scores.index_fill(1, ids[0, :1], 1e3 if ids.shape[1] == 1 else 0)]
    }
    expected = generate(stock, input_ids=prompt, **SAMPLED, **first, **EVERYTHING).scores[1][0].softmax(0)
    tokens = generate(model, input_ids=prompt, **SAMPLED, **first, num_return_sequences=rows, max_new_tokens=4)
    assert said().endswith(PAGED)
    shares = tokens[:, 2].bincount(minlength=len(expected)) / rows
    assert 2 < expected.count_nonzero() < SAMPLED["top_k"]
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / rows).sqrt()).all()


@pytest.mark.parametrize("options", [SAMPLED, SAMPLED | {"typical_p": 0.9}, {"do_sample": True, "top_k": 0}])
def test_sampling_repeats_and_draws_from_the_scores(options, device, said):
    model, _ = pair(device)
    tokens, output = generate(model, **options), generate(model, **options, **EVERYTHING)
    assert_same(tokens, output.sequences)
    assert torch.stack(output.scores, 1).gather(2, tokens[:, IDS.shape[1] :, None]).isfinite().all()
    assert not torch.equal(model.generate(IDS.to(device), max_new_tokens=8, **options), tokens)
    assert STOCK not in said()


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_continuing_from_a_returned_cache(family, device, said):
    def converse(model):
        output = generate(model, **EVERYTHING, max_new_tokens=4)
        ids = torch.cat((output.sequences, IDS[:, :2].to(device)), 1)
        return generate(
            model, **EVERYTHING, input_ids=ids, attention_mask=torch.ones_like(ids), past_key_values=cache_of(output)
        )

    assert_same(*map(converse, pair(device, family)))
    assert said().count(PAGED) == 2


def test_a_cache_that_is_passed_in_and_knows_no_window(device, said):
    def fill(model):
        given = transformers.DynamicCache()
        return generate(model, past_key_values=given, eos_token_id=stops), given

    models = pair(device, "mistral")
    stops = stop_tokens(models[1])
    assert_same(*map(fill, models))
    assert said().endswith(PAGED)


def test_memory_follows_the_tokens(device, monkeypatch):
    (model, stock), rows = pair(device), []
    with_room = cache._with_room
    monkeypatch.setattr(cache, "_with_room", lambda x, size, zeroed: rows.append(size) or with_room(x, size, zeroed))
    monkeypatch.setattr(steps, "LEAST_ROOM", 256)
    output = generate(model, **EVERYTHING, max_new_tokens=10**9, eos_token_id=stop_tokens(stock))
    assert max(rows) == 320
    assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in cache_of(output).layers)


def test_less_room_where_memory_is_short(device, monkeypatch):
    def with_room(x, capacity, zeroed, stock=cache._with_room):
        if capacity > x.shape[2] + 2 and next(calls) % 4 == 3:
            raise torch.OutOfMemoryError
        return stock(x, capacity, zeroed)

    calls = itertools.count()
    monkeypatch.setattr(cache, "CAPACITY_MULTIPLE", 1)
    monkeypatch.setattr(cache, "_with_room", with_room)
    check(*pair(device, "gemma2"))
    assert next(calls) > 8


def test_the_last_position_of_a_table(device):
    def at_the_end(input_ids, scores):
        return torch.full((len(input_ids),), input_ids.shape[1] > 12, device=input_ids.device)

    check(*pair(device, "gpt2", n_positions=12), stopping_criteria=[at_the_end])


def test_changes_take_effect_at_the_next_call(device, said):
    models = pair(device)
    before = check(*models)
    for model in models:
        model.model.layers[0].mlp.up_proj.weight.data = -model.model.layers[0].mlp.up_proj.weight.data
        model.model.layers[1].self_attn.scaling = 2.0
    assert not torch.equal(check(*models).sequences, before.sequences)
    assert said().count(PAGED) == 2


def test_adapters(device, said):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj", "down_proj"])
    stock = peft.get_peft_model(pair(device)[1], config)
    stock.add_adapter("other", config)
    models, seen = (patched_copy(perturb(stock).eval()), stock), set()
    for name in ("default", "other"):
        for model in models:
            model.set_adapter(name)
        seen.add(str(check(*models).sequences))
    with models[0].disable_adapter(), models[1].disable_adapter():
        seen.add(str(check(*models).sequences))
    assert len(seen) == said().count(PAGED) == 3


@pytest.mark.parametrize("mixed", [False, True])
def test_half_precision(mixed, device, said):
    model, stock = pair(device)
    expected = generate(stock, **EVERYTHING, **LEFT)
    forced = {
        "logits_processor": [lambda ids, scores: scores.scatter(1, expected.sequences[:, ids.shape[1], None], 99)]
    }
    with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
        actual = generate(model if mixed else model.bfloat16(), **EVERYTHING, **LEFT, **forced)
    logits, exact = torch.stack(actual.logits), torch.stack(expected.logits)
    assert (logits - exact).norm() < 0.03 * exact.norm()
    assert "replays" in said()


@pytest.mark.parametrize("has_loss", [True, False])
def test_copies_keep_the_graph_and_unpatch_removes_it(has_loss, device, said):
    stock = pair(device)[1]
    if not has_loss:
        stock.loss_function = print
    model, expected = patched_copy(stock), generate(stock, max_new_tokens=4)
    assert said() == ""
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(generate(twin, max_new_tokens=4), expected)
        assert said().endswith(PAGED)
    opreg.unpatch(model)
    assert type(model) is type(stock)
