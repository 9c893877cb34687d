"""The arguments of a decode step's forward, and whether it is known how they change from one step to the next."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin

from opreg.patching.guards import Refusal, is_literal

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_STEPPED = ("input_ids", "position_ids", "attention_mask")
# The stock loop extends each of these with the value that it has in the first decode step.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


class Inputs(NamedTuple):
    """The arguments of the first decode step. Each later one has a position more, and its mask another 1."""

    input_ids: Tensor
    position_ids: Tensor | None
    attention_mask: Tensor | None
    cache_name: str
    cache: Any
    constants: dict[str, Any]


def read_inputs(
    model: Any, input_ids: Tensor, kwargs: dict[str, Any], prepared: dict[str, Any], max_length: int
) -> Inputs:
    """`prepared` is what the model's `prepare_inputs_for_generation` made of `input_ids` and `kwargs`."""
    if _overrides(model, "_update_model_kwargs_for_generation"):
        raise Refusal("it has its own way to update its inputs")
    cache_name = next((name for name in _CACHE_NAMES if prepared.get(name) is not None), None)
    if cache_name is None:
        raise Refusal("it has no cache")
    tokens, positions, mask = (prepared.get(name) for name in _STEPPED)
    constants = {name: value for name, value in prepared.items() if name not in (*_STEPPED, cache_name)}
    if others := [name for name, value in constants.items() if not (is_literal(value) or name in _TOKEN_TYPES)]:
        following = model._update_model_kwargs_for_generation({}, dict(kwargs))
        for name in others:
            if not constants[name] is kwargs.get(name) is following.get(name):
                raise Refusal(f"its input `{name}` may change from step to step")
    if not (isinstance(tokens, Tensor) and tokens.shape == (len(input_ids), 1)):
        raise Refusal("it does not take one token a step")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise Refusal("its cache is static, or its mask is not one of padding")
    if _overrides(model, "prepare_inputs_for_generation"):
        _check_override(model, input_ids, kwargs, prepared, max_length)
    return Inputs(tokens, positions, mask, cache_name, prepared[cache_name], constants)


def _overrides(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name)


def _check_override(
    model: Any, input_ids: Tensor, kwargs: dict[str, Any], prepared: dict[str, Any], max_length: int
) -> None:
    """A graph skips a model's own `prepare_inputs_for_generation`, so that must not change the tokens or positions.

    Nor may it depend on the length, as Phi-3's does: it drops the cache where its rotary embedding changes.
    """
    for name, given in (("input_ids", input_ids), ("position_ids", kwargs.get("position_ids"))):
        if prepared.get(name) is not None and (given is None or not _same(prepared[name], given[..., -1:])):
            raise Refusal(f"it makes its own `{name}`")
    try:
        last = model.prepare_inputs_for_generation(input_ids[:, -1:].expand(-1, max_length - 1), **kwargs)
    except Exception as error:
        raise Refusal("the inputs of its last step cannot be foreseen") from error
    for name in prepared.keys() | last.keys():
        if not _same(prepared.get(name), last.get(name)):
            raise Refusal(f"its input `{name}` depends on the length")


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b)
    return a is b or (is_literal(a) and is_literal(b) and a == b)
