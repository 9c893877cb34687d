"""A patched model's `generate` replays a CUDA graph, and gives the stock results."""

import pytest
from generating import LEFT, MASKED, PAGED, check, pair, said  # noqa: F401
from test_patch_attention import BATCHES, MODELS


@pytest.mark.parametrize("family", MODELS)
def test_greedy_tokens_logits_and_cache(family, device, said):
    models = pair(device, family, **({"experts_implementation": "batched_mm"} if family == "gpt_oss" else {}))
    for batch in ({}, LEFT):
        check(*models, **batch)
        assert said().endswith(PAGED)
    check(*models, **BATCHES["hole"])
    assert MASKED in said()
