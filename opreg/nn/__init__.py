"""Modules built on the ops."""

from opreg.nn.norm import LayerNorm, RMSNorm
from opreg.nn.rotary import RotaryEmbedding

__all__ = ["LayerNorm", "RMSNorm", "RotaryEmbedding"]
