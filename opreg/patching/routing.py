"""Deciding, at each call of a patched attention, between opreg's ops and the function that transformers chose.

The decision depends only on the call and on the module's mode, so activation checkpointing recomputes on the same path.
"""

from collections.abc import Callable, Collection
from functools import lru_cache, partial
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from opreg import ops, torch_private
from opreg.accelerator import is_capturing
from opreg.core import preference
from opreg.core.call import PLAIN
from opreg.core.spec import autocast_dtype
from opreg.patching import layouts, masks
from opreg.patching.bypass import unfused
from opreg.patching.hooks import has_global_hooks
from opreg.patching.placeholders import Placeholder, layout_for
from opreg.registry import get_op

REGISTRY, EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
SDPA_FILE = "transformers.integrations.sdpa_attention"
UNDERSTOOD = frozenset({"attention_mask", "dropout", "scaling", "softcap", "s_aux", "is_causal", "output_attentions"})
# Keywords that reach an attention function, but mean nothing to the two that we stand in for: the mask says it all.
IGNORED = frozenset({
    "sliding_window", "position_ids", "position_embeddings", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k",
    "max_length_q", "max_length_k", "seq_idx", "use_cache", "cache", "past_key_values", "output_hidden_states",
    "output_router_logits", "return_dict", "logits_to_keep", "labels", "shift_labels", "num_items_in_batch",
    "tokenizer",
})  # fmt: skip

Route = tuple[str, bool, bool]  # an implementation's name, whether the call has a soft cap, and whether it has sinks
Attention = Callable[..., tuple[Tensor, Tensor | None]]


class Router:
    """Takes the place of transformers' registry of attention functions, in the forward of a patched module."""

    def __init__(self, scope: dict[str, Any], routes: Collection[Route]) -> None:
        self.scope, self.routes = scope, routes

    def get_interface(self, implementation: str, default: Attention) -> Attention:
        stock = self.scope[REGISTRY].get_interface(implementation, default)
        # A compiled graph cannot branch on a mask's values, and it repeats its shapes.
        return stock if torch.compiler.is_compiling() else partial(self._call, implementation, stock)

    def _call(self, implementation: str, stock: Attention, /, *args: Any, **kwargs: Any) -> Any:
        is_usual_call = len(args) + ("attention_mask" in kwargs) == 5
        can_route = is_usual_call and (torch_private.is_eager() or isinstance(args[2], Placeholder))
        if can_route and self._is_known(implementation, stock):
            result = unfused(_route, implementation, self.routes, partial(stock, *args, **kwargs), *args, **kwargs)
            if result is not None:
                return result
        return stock(*args, **kwargs)

    def _is_known(self, implementation: str, stock: Attention) -> bool:
        """Whether `stock` is a function that `patch` examined, and nobody has chosen another kernel under it."""
        if implementation != "sdpa":
            return stock is self.scope.get(EAGER)
        return (
            getattr(stock, "__globals__", {}).get("__name__") == SDPA_FILE
            and type(F.scaled_dot_product_attention) is BuiltinFunctionType  # context parallelism replaces it
            and torch.backends.cuda.flash_sdp_enabled()
        )


def _route(
    implementation: str, routes: Collection[Route], run_stock: Attention, module: nn.Module, query: Tensor,
    key: Tensor, value: Tensor, /, attention_mask: Tensor | None = None, *, dropout: float = 0.0,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None,
    is_causal: bool | None = None, output_attentions: bool = False, **others: object,
) -> tuple[Tensor, Tensor | None] | None:  # fmt: skip
    """The result of an attention function, or None for a call that is left to the stock one."""
    mask, is_sdpa = attention_mask, implementation == "sdpa"
    if (implementation, softcap is not None, s_aux is not None) not in routes or dropout or output_attentions:
        return None
    if not (others.keys() <= IGNORED or all(x is None or name in IGNORED for name, x in others.items())):
        return None
    layout = None
    if isinstance(key, Placeholder) and isinstance(value, Placeholder):
        if (layout := layout_for(key, value, mask, others.get("sliding_window"))) is None:
            return None
        key, value = key.hidden, value.hidden
    if not (_is_batch(query, key, value) and (type(scaling) in (float, int) or (is_sdpa and scaling is None))):
        return None
    if is_sdpa:
        softcap = None  # there is a route with a cap only where transformers' SDPA function drops the cap
    elif not _suits_eager(module, softcap, s_aux):
        return None
    dtype = _common_dtype(query, key, value)
    if dtype is None or not has_kernels(query.device, dtype, query.shape[3], value.shape[3]):
        return None

    (batch, _, queries, _), keys = query.shape, key.shape[2]
    needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, s_aux))
    trains = needs_grad or (module.training and queries > 1)  # reentrant checkpointing first runs without gradients
    if layout:  # a decode step of `generate`
        if queries != 1 or key.dtype != dtype:
            return None
    elif mask is None:
        # On a repeated shape SDPA is the fastest, and training without padding usually repeats its shape.
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if not is_sdpa or trains or not is_causal or keys < queries:
            return None
        if 1 < queries < keys:  # the first tokens of a static cache
            key, value, keys = key[:, :, :queries], value[:, :, :queries], queries
        layout = masks.causal_layout(query, keys)
    elif not _is_usual_mask(mask, (batch, 1, queries, keys), is_sdpa):
        return None
    elif is_sdpa and queries == 1 and hasattr(key, "_dynamo_static_input_type"):
        return None  # decoding with a static cache repeats its shape too, and is what users capture in a graph
    elif is_capturing(query.device):
        # The mask cannot be read now. The warm-up ran our ops, and cuDNN cannot start up during a capture.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return run_stock()
    else:
        layout = masks.layout_of(mask, module)
    # For a query that sees no key, eager attention without sinks averages all values, and a loss may depend on that.
    if layout is None or (trains and layout.has_empty_rows and not is_sdpa and s_aux is None):
        return None
    if not query.dtype == key.dtype == value.dtype == dtype:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return layouts.attend(layout, query, key, value, needs_grad, scaling, softcap, s_aux), None


def _is_batch(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether these are ordinary `[B, H, S, D]` tensors that are not empty, and that fit without broadcasting."""
    if not (type(query) is type(key) is type(value) is Tensor and query.ndim == key.ndim == value.ndim == 4):
        return False
    q, k, v = query.shape, key.shape, value.shape
    return all(q + k + v) and q[0] == k[0] and q[3] == k[3] and k[:3] == v[:3] and q[1] % k[1] == 0


def _is_usual_mask(mask: Tensor, shape: tuple[int, ...], is_sdpa: bool) -> bool:
    """Whether the mask has the form that transformers gives it for this implementation."""
    is_constant = type(mask) is Tensor and mask.shape == shape and not mask.requires_grad
    return is_constant and (mask.dtype == torch.bool if is_sdpa else mask.is_floating_point())


def _suits_eager(module: nn.Module, softcap: object, sinks: object) -> bool:
    """Whether the cap and the sinks are those that eager attention would use, and nobody may want its weights."""
    # transformers' own hooks collect the weights only with `output_attentions`.
    owners = [getattr(hook, "__module__", None) or "" for hook in module._forward_hooks.values()]
    return (
        (softcap is None or (isinstance(softcap, (float, int)) and softcap > 0))
        and (sinks is None or type(sinks) in PLAIN)
        and sinks is getattr(module, "sinks", None)
        and all(owner.startswith("transformers.") for owner in owners)
        and not (has_global_hooks() or getattr(module.config, "output_attentions", False))
    )


def _common_dtype(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype | None:
    """The dtype that the stock function would multiply in, or None if it would refuse these tensors."""
    dtypes, lowered = {query.dtype, key.dtype, value.dtype}, autocast_dtype(query)
    if lowered and torch.float64 not in dtypes:
        return lowered
    return query.dtype if len(dtypes) == 1 else None


def has_kernels(device: torch.device, dtype: torch.dtype, head_dim: int, head_dim_v: int) -> bool:
    """Whether the ops would run such heads on GPU kernels. Their torch backends are slower than the stock functions."""
    return device.type == "cuda" and _ask_backends(device, dtype, head_dim, head_dim_v, preference.current())


@lru_cache(maxsize=64)
def _ask_backends(device: torch.device, dtype: torch.dtype, head_dim: int, head_dim_v: int, asked_for: str) -> bool:
    """`asked_for` only keys the cache: the answer follows `use_backend`."""
    q, v = (torch.empty(1, 1, size, dtype=dtype, device=device) for size in (head_dim, head_dim_v))
    indices = torch.empty(2, dtype=torch.int32, device=device)
    explanations = (
        get_op("packed_attention", "triton").explain(q, q, v, indices),  # which the backward needs
        ops.packed_attention.explain(q, q, v, indices),
        ops.paged_attention.explain(q, q[None], v[None], indices[:1]),
    )
    return all(explanation.backend not in (None, "torch") for explanation in explanations)
