"""Schedules kernels/route_forward.cu and route_backward.cu."""

from opreg.backends.cuda.rows import Vector, optional, source, unmet
from opreg.kernels import Gpu, ceil_div, ceil_pow2
from opreg.kernels.cuda import Constant, Launch, register
from opreg.ops.routing import moe_route, moe_route_backward
from opreg.problems.routing import Routing, RoutingBackward, Weighting

WARP_SIZE, THREADS = 32, 128
FEW_EXPERTS, FEW_EXPERTS_PER_LANE = 32, 8
MAX_EXPERTS = 512  # which keeps a lane's keys in its registers, however the groups divide the warp


def why_not(problem: Weighting, gpu: Gpu) -> str | None:
    groups = problem.groups if isinstance(problem, Routing) else 1
    needs = {
        f"at most {MAX_EXPERTS} experts": problem.logits.shape[1] <= MAX_EXPERTS,
        f"a top_k of at most {WARP_SIZE}": problem.top_k <= WARP_SIZE,
        f"at most {WARP_SIZE} groups": groups <= WARP_SIZE,
    }
    return unmet(needs)


def _token_lanes(problem: Weighting, groups: int = 1) -> int:
    """The lanes that share a token. A whole warp reduces in one instruction, but few experts leave most of it idle."""
    experts = problem.logits.shape[1]
    if experts > FEW_EXPERTS:
        return WARP_SIZE
    return int(ceil_pow2(max(ceil_div(experts, FEW_EXPERTS_PER_LANE), problem.top_k, groups)))


def _launch(
    kernel: str, problem: Weighting, token_lanes: int, arguments: dict[str, object], **constants: Constant
) -> list[Launch]:
    logits, (tokens, width) = problem.logits, problem.logits.shape
    constants.update(T=logits.dtype, THREADS=THREADS, TOKEN_LANES=token_lanes)
    constants.update(SIGMOID=problem.score == "sigmoid", NORMALIZE=problem.normalize)
    rows = dict(data=logits, tokens=tokens, width=width, strides=logits.stride())
    arguments = {"logits": rows, **arguments, "top_k": problem.top_k, "scale": 1.0 * problem.scale}
    return [Launch(source(kernel), constants, ceil_div(tokens, THREADS // token_lanes), THREADS, arguments, pdl=True)]


def forward(problem: Routing, gpu: Gpu) -> list[Launch]:
    (weights, experts), bias, groups = problem.outputs, problem.bias, int(problem.groups)
    token_lanes = _token_lanes(problem, groups)
    size, lanes = problem.logits.shape[1] // groups, token_lanes // ceil_pow2(groups)
    arguments = dict(
        bias=Vector.of(bias), weights=weights, experts=experts, group_size=size, top_groups=problem.top_groups
    )
    tiling = dict(GROUPS=groups, LANES=lanes, PER_LANE=ceil_div(size, lanes))
    return _launch("route_forward", problem, token_lanes, arguments, Bias=optional(bias), **tiling)


def backward(problem: RoutingBackward, gpu: Gpu) -> list[Launch]:
    grad, experts = (dict(data=x, strides=x.stride()) for x in (problem.grad, problem.experts))
    arguments: dict[str, object] = dict(grad=grad, experts=experts, d_logits=problem.outputs[0])
    return _launch("route_backward", problem, _token_lanes(problem), arguments)


register([moe_route], forward, declines=why_not)
register([moe_route_backward], backward, declines=why_not)
