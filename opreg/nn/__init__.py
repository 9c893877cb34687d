"""Modules built on the ops."""

from opreg.nn.rotary import RotaryEmbedding

__all__ = ["RotaryEmbedding"]
