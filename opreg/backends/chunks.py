"""`linear_cross_entropy` for any backend: torch's matmul, and the backend's own loss on a chunk of tokens at a time.

A chunk's logits are overwritten by their gradient, which goes straight into the gradients of x and the weight. So the
forward leaves the backward nothing but to scale those, and three products do what would otherwise take four. Only
`reduction="none"` must wait for each row's incoming gradient, and works the logits out again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opreg.backends.schedule import ceil_div
from opreg.backends.torch import cast, widen
from opreg.backends.torch.loss import count, for_each_label
from opreg.contract import arithmetic_dtype
from opreg.forms.loss import Options

# Each chunk reads and writes all of the weight's gradient. With as many tokens as x is wide, that costs little, and the
# logits take the memory of one weight.
FEWEST_LOGITS = 1 << 22
MOST_TOKENS = 4096
# Most probabilities are too small for float16, so their gradients are worked out this much larger.
MAGNIFIED = 2.0**10


def _chunk_tokens(tokens: int, classes: int, width: int) -> int:
    most = max(min(width, MOST_TOKENS), ceil_div(FEWEST_LOGITS, classes))
    return ceil_div(ceil_div(tokens, ceil_div(tokens, most)), 8) * 8 if tokens else 1


def _add_product(sums: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """On a GPU, without rounding the product to half precision."""
    if a.is_cuda and a.dtype != sums.dtype:
        torch.addmm(sums, a, b, sums.dtype, beta=0 if first else 1, out=sums)
    elif a.dtype == torch.bfloat16:  # widening would take a CPU longer than the product
        (sums.copy_ if first else sums.add_)(a @ b)
    else:
        torch.addmm(sums, widen(a), widen(b), beta=0 if first else 1, out=sums)


@dataclass(frozen=True)
class InChunks:
    """The three ops of `linear_cross_entropy`, from one backend's two for `cross_entropy` and its `scaled`."""

    losses: Callable[..., Any]
    gradients: Callable[..., Any]
    scaled: Callable[..., Tensor]

    def inference(self, *args: Any) -> Tensor:
        return self.training(*args, (False,) * 3)[0]

    def training(self, x: Tensor, weight: Tensor, labels: Tensor, bias: Any, *rest: Any) -> Any:
        options = Options(*rest[:-1])
        needs = [needed and options.reduction != "none" for needed in rest[-1]]
        losses, *early = self._visit(x, weight, labels, bias, options, needs, None)
        if options.reduction == "none":
            return losses, *early
        total = losses.sum()
        return total / count(labels, options.ignore_index) if options.reduction == "mean" else total, *early

    def backward(
        self, grad: Tensor, early: Any, needs: Any, x: Tensor, weight: Tensor, labels: Tensor, bias: Any, *rest: Any
    ) -> Any:
        options = Options(*rest)
        if options.reduction == "none":
            grad, weights = _split_off_size(grad)
            _, *early = self._visit(x, weight, labels, bias, options, needs, weights)
        factor = for_each_label(grad, labels, options) / MAGNIFIED
        return tuple(
            self.scaled(sums, factor, like.dtype) if needed else None
            for needed, sums, like in zip(needs, early, (x, weight, bias))
        )

    def _visit(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Any,
        options: Options,
        needs: Sequence[bool],
        weights: Any,
    ) -> tuple[Any, ...]:
        """Each row's loss, and MAGNIFIED times the gradients of their sum, or of their sum with `weights`."""
        tokens, (classes, width), dtype = labels.numel(), weight.shape, arithmetic_dtype(x)
        rows, flat_labels, step = (
            x.reshape(tokens, width),
            labels.reshape(tokens),
            _chunk_tokens(tokens, classes, width),
        )
        by_row = options._replace(reduction="none")
        factors = x.new_full((tokens,), MAGNIFIED, dtype=dtype) if weights is None else weights.flatten() * MAGNIFIED
        allocate = x.new_empty if tokens else x.new_zeros
        losses, dx, d_weight, d_bias = (
            allocate(shape, dtype=dtype) if needed else None
            for needed, shape in zip((True, *needs), ((tokens,), rows.shape, weight.shape, (classes,)))
        )
        buffer = x.new_empty(min(step, tokens), ceil_div(classes, 8) * 8)  # rows that cuBLAS's quick kernels can take
        for start in range(0, tokens, step):
            chunk = slice(start, start + step)
            logits = buffer[: tokens - start, :classes]
            if bias is None:
                torch.mm(rows[chunk], weight.T, out=logits)
            else:
                torch.addmm(cast(bias, x.dtype), rows[chunk], weight.T, out=logits)
            losses[chunk], statistics, _ = self.losses(logits, flat_labels[chunk], *by_row)  # type: ignore[index]
            if any(needs):
                self.gradients(factors[chunk], statistics, None, logits, logits, flat_labels[chunk], *by_row)
            if dx is not None:
                _add_product(dx[chunk], logits, weight, first=True)
            if d_weight is not None:
                _add_product(d_weight, logits.T, rows[chunk], first=start == 0)
            if d_bias is not None:
                sums = logits.sum(0, dtype=dtype)
                d_bias = sums if start == 0 else d_bias + sums
        return losses.view(labels.shape), None if dx is None else dx.view(x.shape), d_weight, d_bias  # type: ignore[union-attr]


def _split_off_size(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The largest entry, and the entries as fractions of it: those cannot overflow in float16."""
    largest = grad.abs().amax().clamp(min=torch.finfo(grad.dtype).tiny) if grad.numel() else grad.new_ones(())
    return largest, grad / largest
