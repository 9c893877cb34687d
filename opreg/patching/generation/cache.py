"""A model's cache with room for more tokens, and with its lengths on the GPU, so that one graph serves many steps.

Each sequence is one page of `paged_attention`. The stock cache stays valid throughout: its layers become views of the
rows that they had, and `hand_back` widens those views.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from opreg import ops
from opreg.patching.bypass import unfused
from opreg.patching.guards import Refusal
from opreg.patching.layouts import Layout, Pages
from opreg.patching.placeholders import Placeholder

# A subclass may keep more than this file knows of, so only these very classes are taken.
_WITH_KEYS = (
    "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)  # fmt: skip
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")
CAPACITY_MULTIPLE = 64  # so that calls on similar lengths share the ops' plans


def _layers_with_keys(cache: Any) -> dict[int, Any]:
    return {i: layer for i, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None}


def checked_length(cache: Any, mask: Tensor | None) -> int:
    """The tokens whose keys a stock cache has seen. Raises Refusal for a cache that cannot be extended here."""
    if type(cache) is not cache_utils.DynamicCache:
        raise Refusal(f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Refusal("its cache is offloaded")
    for layer in cache.layers:
        name = type(layer).__name__
        if name not in _WITH_KEYS + _WITHOUT_KEYS or type(layer) is not getattr(cache_utils, name):
            raise Refusal(f"its cache has a {name}")
        if getattr(layer, "record_past", False):
            raise Refusal("its cache records past states")
    layers = _layers_with_keys(cache).values()
    for k, v in ((layer.keys, layer.values) for layer in layers):
        if not (k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and k.dtype == v.dtype and k.numel() * v.numel()):
            raise Refusal("its keys and values differ in dtype or in number")
    lengths = {layer.get_seq_length() for layer in layers}
    if lengths and len(lengths if mask is None else lengths | {mask.shape[1] - 1}) > 1:
        raise Refusal("the layers of its cache and its mask differ in length")
    return max(lengths, default=0)


def recurrent_states(cache: Any) -> list[Tensor]:
    """The tensors that linear attention and convolutions update in place."""
    found = []
    for layer in cache.layers:
        if type(layer).__name__.startswith("LinearAttention"):
            values = [x for value in vars(layer).values() for x in (value.values() if type(value) is dict else [value])]
            keys = getattr(layer, "keys", None), getattr(layer, "values", None)
            found += [x for x in values if isinstance(x, Tensor) and x is not keys[0] and x is not keys[1]]
    return found


class Paging(NamedTuple):
    """Which keys `paged_attention` hides."""

    windows: dict[int, int | None]  # by a layer's index
    padding: list[int]  # the tokens of left padding in each sequence, or nothing if there is no mask


class _Group(NamedTuple):
    """What the layers that hold as many keys share. A sliding layer holds fewer than the others."""

    capacity: int
    offset: int  # the position in the sequence of a page's first row
    slots: Tensor
    pages: Pages


class StepCache:
    """`for_model` is the cache that a captured forward gets. It has room for `room` more tokens.

    With `paging`, its layers return placeholders. Without, they return all their rows as a static cache does, and a
    mask must hide the unwritten ones.
    """

    def __init__(self, stock: Any, tokens: Tensor, positions: Tensor | None, room: int, paging: Paging | None) -> None:
        layers, batch, device = _layers_with_keys(stock), len(tokens), tokens.device
        length = next((layer.get_seq_length() for layer in layers.values()), 0)
        held = sorted({layer.keys.shape[2] for layer in layers.values()})
        capacities = [-(-(keys + room) // CAPACITY_MULTIPLE) * CAPACITY_MULTIPLE for keys in held]
        # All that grows by one with each step lies in one tensor, so that one kernel advances it.
        counts = [[length]]
        for keys, capacity in zip(held, capacities):
            counts += [[keys + 1] * batch, [b * capacity + keys for b in range(batch)]]
        self.counters = torch.tensor([count for part in counts for count in part], device=device)
        if positions is not None:
            self.counters = torch.cat((self.counters, positions.flatten()))
        seen, *parts = self.counters[: 1 + 2 * batch * len(held)].split([len(part) for part in counts])
        self.positions = None if positions is None else self.counters[-positions.numel() :].view(positions.shape)

        groups = {}
        for keys, capacity, lengths, slots in zip(held, capacities, parts[::2], parts[1::2]):
            starts = [max(first - (length - keys), 0) for first in paging.padding] if paging else []
            pages = Pages(lengths, torch.tensor(starts, device=device) if any(starts) else None, None)
            groups[keys] = _Group(capacity, length - keys, slots, pages)
        self.end = max((group.offset + group.capacity for group in groups.values()), default=0)

        self.for_model = copy.copy(stock)
        self.for_model.layers = [_compileable_copy(layer) for layer in stock.layers]
        self._layers = []
        for i, layer in layers.items():
            group = groups[layer.keys.shape[2]]
            layout = Layout(None, pages=group.pages, window=paging.windows.get(i)) if paging else None
            self._layers.append(_Layer(layer, self.for_model.layers[i], group, seen[0], layout))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around one forward, which must write each layer once."""
        try:
            yield
            if any(len(layer.writes) != 1 for layer in self._layers):
                raise Refusal("its forward does not write each layer of its cache once")
            self.counters.add_(1)
        finally:
            for layer in self._layers:
                layer.writes.clear()

    def hand_back(self, steps: int, compact: bool) -> None:
        """Give the stock cache the first `steps` new tokens. With `compact`, it keeps no spare rows alive."""
        while self._layers:  # one at a time, so that only one layer is ever held twice
            self._layers.pop().hand_back(steps, compact)


class _Layer:
    def __init__(self, stock: Any, for_model: Any, group: _Group, seen: Tensor, layout: Layout | None) -> None:
        self._stock, self._held = stock, stock.keys.shape[2]
        self._buffers = [_with_room(x, group.capacity, zeroed=layout is None) for x in (stock.keys, stock.values)]
        stock.keys, stock.values = (x[:, :, : self._held] for x in self._buffers)
        given = self._buffers if layout is None else [Placeholder.of(x, "cache", 2, layout) for x in self._buffers]
        pages, writes = [x.transpose(1, 2) for x in self._buffers], []

        def write(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if keys.shape[2] != 1:
                raise Refusal("it caches more than one token a step")
            writes.append(True)
            k, v = keys.squeeze(2), values.squeeze(2)
            if not k.dtype == v.dtype == pages[0].dtype:  # autocast
                k, v = k.to(pages[0].dtype), v.to(pages[0].dtype)
            ops.write_kv_cache(k, v, pages[0], pages[1], group.slots)
            return given[0], given[1]

        self.for_model, self.writes = for_model, writes
        vars(self.for_model).pop("cumulative_length", None)  # on the host, where it would not advance
        vars(self.for_model).update(
            keys=given[0], values=given[1],
            update=lambda key_states, value_states, *args, **kwargs: unfused(write, key_states, value_states),
            get_seq_length=lambda: seen + len(writes),
            get_mask_sizes=lambda *args: (group.capacity, group.offset),
        )  # fmt: skip

    def hand_back(self, steps: int, compact: bool) -> None:
        stock, end = self._stock, self._held + steps
        start = max(end - stock.sliding_window + 1, 0) if stock.is_sliding else 0
        kept = [x[:, :, start:end] for x in self._buffers]
        stock.keys, stock.values = (x.clone(memory_format=torch.contiguous_format) if compact else x for x in kept)
        if stock.is_sliding:
            stock.cumulative_length += steps
        vars(self.for_model).clear()


def _compileable_copy(layer: Any) -> Any:
    """A layer of the class that the model expects, which shares any recurrent states with the stock one.

    Unless all layers are compileable, transformers takes a single query to see every row, and builds no mask.
    """
    twin = copy.copy(layer)
    vars(twin)["is_compileable"] = True
    return twin


def _with_room(x: Tensor, capacity: int, zeroed: bool) -> Tensor:
    """A longer copy. Under a mask, the spare rows must be finite, because their weight of zero would not hide NaN."""
    buffer = (x.new_zeros if zeroed else x.new_empty)((*x.shape[:2], capacity, x.shape[3]))
    buffer[:, :, : x.shape[2]] = x
    return buffer
