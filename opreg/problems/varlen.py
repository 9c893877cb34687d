"""What packed and paged attention share: many sequences in one tensor, and the options of their scores."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.problem import Problem
from opreg.problems.attention import scale_of

MAX_LENGTH = 1 << 30  # kernels count a sequence's tokens in int32


class Rule(NamedTuple):
    """A condition on the values in an index tensor, as in "OP: NAME must EXPECTED"."""

    name: str
    expected: str
    values: Tensor
    broken: Tensor  # for each value


@dataclass(frozen=True, eq=False, repr=False)
class Indexed(Problem):
    """A call with index tensors whose values must keep to `rules`."""

    op: str

    def rules(self) -> list[Rule]:
        raise NotImplementedError

    def rules_in_doubt(self) -> list[Rule]:
        """`rules`, less any that a quicker look at the values shows to hold."""
        return self.rules()

    def check_values(self) -> None:
        for name, expected, values, broken in self.rules_in_doubt():
            if broken.any():
                at = broken.nonzero()[0].tolist()
                raise Expect(self.op).value(name, expected, f"{name}{at} is {values[tuple(at)].item()}")


class Scoring(NamedTuple):
    """How q·k becomes a score, and which keys a query sees."""

    scale: float
    causal: bool
    window: int | None
    softcap: float | None

    def reach(self) -> tuple[int, int]:
        """How many keys a query sees before its own position, and how many after it."""
        before = MAX_LENGTH if self.window is None else min(self.window - 1, MAX_LENGTH)
        return before, 0 if self.causal else before


@dataclass(frozen=True, eq=False, repr=False)
class Varlen(Indexed):
    """Attention of the queries `[T, H, D]` of many sequences. The last two dimensions of k and v are `[Hkv, D]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: Tensor | None  # None if each sequence has one query
    sinks: Tensor | None
    scoring: Scoring

    def breaks_inductor(self) -> bool:
        return True  # a traced fallback cannot read the lengths, so it scores every query against every key

    @property
    def sequences(self) -> int:
        raise NotImplementedError

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        raise NotImplementedError

    @property
    def group(self) -> int:
        """The query heads that share one key head (GQA)."""
        return self.q.shape[1] // max(self.k.shape[-2], 1) or 1


def boundary_rules(name: str, boundaries: Tensor, tokens: int) -> list[Rule]:
    return [
        Rule(name, "lie between 0 and the number of tokens", boundaries, (boundaries < 0) | (boundaries > tokens)),
        Rule(name, "never decrease", boundaries, boundaries.diff(prepend=boundaries[:1]) < 0),
    ]


def check_rank(expect: Expect, name: str, x: Tensor, *dims: str) -> None:
    if x.ndim != len(dims):
        raise expect.value(name, f"be [{', '.join(dims)}]", f"is {list(x.shape)}")


def check_heads(expect: Expect, q: Tensor, name: str, k: Tensor) -> None:
    heads, kv_heads = q.shape[1], k.shape[-2]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise expect.value(
            name, f"have a number of heads that divides q's {heads}", f"is {list(k.shape)}. Tokens come before heads"
        )
    expect.shape(name, k, (*k.shape[:-1], q.shape[-1]))


def check_positive(expect: Expect, name: str, value: float, cure: str = "") -> float:
    """`value` as a float."""
    expect.number(name, value)
    if not 0 < value < math.inf:
        raise expect.value(name, "be positive and finite", f"is {value}{cure}")
    return 1.0 * value


def check_scoring(
    expect: Expect, q: Tensor, scale: float | None, causal: bool, window: int | None, softcap: float | None
) -> Scoring:
    expect.flag("causal", causal)
    if scale is not None:
        expect.number("scale", scale)
    if window is not None:
        expect.integer("window", window)
        if window < 1:
            raise expect.value("window", "be at least 1", f"is {window}. Pass None for no window")
    if softcap is not None:
        softcap = check_positive(expect, "softcap", softcap, ". Pass None for no cap")
    return Scoring(1.0 * scale_of(q, scale), causal, window, softcap)
