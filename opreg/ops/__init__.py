"""The built-in ops, typed for editors and mypy. `opreg.ops.rotary_emb` is `opreg.get_op("rotary_emb")`."""

from opreg.ops.rotary import rotary_emb, rotary_emb_qk

__all__ = ["rotary_emb", "rotary_emb_qk"]
