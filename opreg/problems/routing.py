"""Checks a call that routes tokens to experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opreg.core.checks import Expect
from opreg.core.problem import Problem
from opreg.core.spec import TensorSpec, arithmetic_dtype

SCORES = ("softmax", "sigmoid")


@dataclass(frozen=True, eq=False, repr=False)
class Weighting(Problem):
    """What the forward and the backward share: how the chosen experts' weights follow from the logits."""

    logits: Tensor
    top_k: int
    score: str
    normalize: bool
    scale: float


@dataclass(frozen=True, eq=False, repr=False)
class Routing(Weighting):
    """`outputs` has the weights and the experts. If every expert is eligible, there is one group."""

    bias: Tensor | None
    groups: int
    top_groups: int


@dataclass(frozen=True, eq=False, repr=False)
class RoutingBackward(Weighting):
    """`grad` is the weights' gradient, and `outputs` has the logits'."""

    grad: Tensor
    experts: Tensor


def _check_count(expect: Expect, name: str, value: int, most: int, meaning: str) -> None:
    expect.integer(name, value)
    if not 1 <= value <= most:
        raise expect.value(name, f"be from 1 to {most}, the number of {meaning}", f"is {value}")


def _groups(expect: Expect, experts: int, groups: int | None, top_groups: int | None) -> tuple[int, int]:
    if groups is None and top_groups is None:
        return 1, 1
    if groups is None or top_groups is None:
        raise expect.value("groups and top_groups", "be given together", f"are {groups} and {top_groups}")
    _check_count(expect, "groups", groups, experts, "experts")
    if experts % groups:
        raise expect.value("groups", f"divide the {experts} experts evenly", f"is {groups}")
    _check_count(expect, "top_groups", top_groups, groups, "groups")
    return (1, 1) if top_groups == groups else (groups, top_groups)


def moe_route(
    logits: Tensor, top_k: int, score: str, normalize: bool, bias: Tensor | None, groups: int | None,
    top_groups: int | None, scale: float,
) -> Routing:  # fmt: skip
    expect = Expect("moe_route")
    expect.logits(logits, "tokens", "expert", "For a batch of sequences, pass logits.flatten(0, -2)")
    tokens, experts = logits.shape
    expect.choice("score", score, SCORES)
    expect.flag("normalize", normalize)
    expect.vector("bias", bias, experts)
    expect.number("scale", scale)
    groups, top_groups = _groups(expect, experts, groups, top_groups)
    if bias is not None and groups > 1 and groups == experts:
        rule = "have at least two experts each, since with a bias a group is worth its best two"
        raise expect.value("groups", rule, f"there are {groups} for {experts} experts")
    _check_count(expect, "top_k", top_k, experts // groups * top_groups, "eligible experts")
    outputs = TensorSpec((tokens, top_k), arithmetic_dtype(logits)), TensorSpec((tokens, top_k), torch.int64)
    return Routing(outputs, logits, top_k, score, normalize, scale, bias, groups, top_groups)


def moe_route_backward(
    grad: Tensor, logits: Tensor, experts: Tensor, score: str, normalize: bool, scale: float
) -> RoutingBackward:
    outputs = (TensorSpec(tuple(logits.shape), logits.dtype),)
    return RoutingBackward(outputs, logits, experts.shape[1], score, normalize, scale, grad, experts)
