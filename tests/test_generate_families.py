"""Every family of causal language models generates as it does unpatched, from a graph wherever one can be had."""

from contextlib import suppress

import pytest
import torch
from generating import EVERYTHING, LEFT, PAGED, check, generate, patched_copy, said  # noqa: F401
from test_patch_families import FIELDS, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, build_tiny

# Windows and chunks end among the new tokens, so that one of the wrong size or kind changes the logits.
SHORT = {"sliding_window": 12, "attention_chunk_size": 12, "window_size": 12, "attention_window_size": 12}


@pytest.mark.thorough(on_gpu=False)
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_family(family, device, said, monkeypatch):
    for name, value in (SHORT | {"use_cache": True, "output_router_logits": False, "eos_token_id": None}).items():
        monkeypatch.setitem(FIELDS, name, value)
    try:
        stock = build_tiny(family).to(device).eval()
    except Exception as error:
        pytest.skip(f"{family} cannot be built tiny: {error!r:.120}")
    with suppress(ValueError):  # a model without experts
        stock.set_experts_implementation("batched_mm")
    model = patched_copy(stock)
    for batch in ({}, LEFT):
        try:
            assert torch.stack(generate(stock, **EVERYTHING, **batch).logits).isfinite().all()
        except Exception as error:
            pytest.skip(f"{family} does not generate unpatched: {error!r:.120}")
        try:
            check(model, stock, **batch)
        finally:
            import opreg
            print(family, bool(opreg.patch(model).routed), said()[:250], file=open(__import__("os").environ.get("LOGS", "/tmp") + "/gen_fam.txt", "a"))
