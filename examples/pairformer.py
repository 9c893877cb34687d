"""One block of AlphaFold 3's Pairformer on opreg ops, without its dropout.

    python examples/pairformer.py

It takes a few training steps. `z` is the pair representation, [B, N, N, 128], and `s` the single one, [B, N, 384].
benchmarks/pairformer.py times the block.
"""

import torch
from torch import Tensor, nn

import opreg
from opreg import ops
from opreg.nn import LayerNorm


class TriangleUpdate(nn.Module):
    """Its parameters have the names of the op's arguments, with a dot for the last underscore."""

    def __init__(self, width: int, direction: str) -> None:
        super().__init__()
        self.direction = direction
        self.norm_in, self.norm_out = LayerNorm(width), LayerNorm(width)
        self.p_in, self.g_in = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.p_out, self.g_out = (nn.Linear(width, width, bias=False) for _ in range(2))

    def arguments(self) -> dict[str, Tensor]:
        return {name.replace(".", "_"): parameter for name, parameter in self.named_parameters()}

    def forward(self, z: Tensor, pair_mask: Tensor) -> Tensor:
        return ops.triangle_multiplicative_update(z, self.direction, pair_mask, **self.arguments())


class GatedAttention(nn.Module):
    """Attention along the last dimension but one, with a bias from the normalised pair representation.

    If `transposed`, it attends along the columns of the pairs. The op takes any strides, so that needs no copy.
    """

    def __init__(self, width: int, pair_width: int, heads: int, transposed: bool = False, biased: bool = False) -> None:
        super().__init__()
        self.heads, self.transposed = heads, transposed
        self.qkv_and_gate = nn.Linear(width, 4 * width, bias=False)  # one product, so that x is read once
        self.query_bias = nn.Parameter(torch.zeros(width)) if biased else None
        self.bias, self.out = nn.Linear(pair_width, heads, bias=False), nn.Linear(width, width, bias=False)

    def project(self, x: Tensor) -> list[Tensor]:
        """q, k, v and the gate, each of x's shape."""
        q, *others = self.qkv_and_gate(x).chunk(4, -1)
        return [q if self.query_bias is None else q + self.query_bias.to(q.dtype), *others]

    def split_heads(self, x: Tensor) -> Tensor:
        """A view as [..., heads, N, D]. The result of attention gets its memory order."""
        return x.unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def turned(self, pairs: Tensor) -> Tensor:
        return pairs.transpose(1, 2) if self.transposed else pairs

    def forward(self, x: Tensor, pairs: Tensor, key_mask: Tensor) -> Tensor:
        *qkv, gate = self.project(x)
        bias = self.turned(self.bias(pairs)).movedim(-1, 1)
        bias = bias[:, None] if x.ndim == 4 else bias  # all rows of a triangle attention share it
        values = ops.attention(*[self.split_heads(self.turned(y)) for y in qkv], key_mask[..., None, None, :], bias)
        return self.out(ops.sigmoid_and_mul(gate, self.turned(values.transpose(-2, -3).flatten(-2))))


class Transition(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 8 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.silu_and_mul(self.up(x)))


def add_and_norm(x: Tensor, residual: Tensor, norm: LayerNorm) -> tuple[Tensor, Tensor]:
    return ops.add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)


class Block(nn.Module):
    def __init__(self, single: int = 384, pair: int = 128, single_heads: int = 16, pair_heads: int = 4) -> None:
        super().__init__()
        self.outgoing, self.incoming = TriangleUpdate(pair, "outgoing"), TriangleUpdate(pair, "incoming")
        self.starting, self.ending = (GatedAttention(pair, pair, pair_heads, turn) for turn in (False, True))
        self.attention = GatedAttention(single, pair, single_heads, biased=True)
        self.pair_transition, self.single_transition = Transition(pair), Transition(single)
        self.starting_norm, self.ending_norm, self.pair_norm, self.bias_norm = (LayerNorm(pair) for _ in range(4))
        self.attention_norm, self.single_norm = LayerNorm(single), LayerNorm(single)

    def forward(self, s: Tensor, z: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`mask` is [B, N], and True for the tokens that are not padding."""
        pair_mask = mask[:, :, None] & mask[:, None, :]
        z = z + self.outgoing(z, pair_mask)
        n, z = add_and_norm(self.incoming(z, pair_mask), z, self.starting_norm)
        n, z = add_and_norm(self.starting(n, n, pair_mask), z, self.ending_norm)
        n, z = add_and_norm(self.ending(n, n, pair_mask), z, self.pair_norm)
        pairs, z = add_and_norm(self.pair_transition(n), z, self.bias_norm)
        n, s = add_and_norm(self.attention(self.attention_norm(s), pairs, mask), s, self.single_norm)
        return s + self.single_transition(n), z


def main() -> None:
    torch.manual_seed(0)
    device, tokens = opreg.get_accelerator().device, 48
    block = Block().to(device)
    optimizer = torch.optim.Adam(block.parameters(), 1e-3)
    s, z = torch.randn(1, tokens, 384, device=device), torch.randn(1, tokens, tokens, 128, device=device)
    mask = torch.arange(tokens, device=device)[None] < tokens - 5
    for step in range(5):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = sum(y.float().square().mean() for y in block(s, z, mask))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
