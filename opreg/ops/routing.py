"""Routing tokens to experts."""

from torch import Tensor

from opreg.backends.torch import routing as fallback
from opreg.backends.torch.cpu import for_cpu
from opreg.core.call import Call
from opreg.core.problem import Gradient, Gradients, Grads, On
from opreg.ops.common import gpu_modules
from opreg.problems import routing as problems
from opreg.registry import define
from opreg.sharding import rowwise

_KERNELS = gpu_modules("routing")


@define("_moe_route_backward", check=problems.moe_route_backward, kernel_modules=_KERNELS)
def moe_route_backward(
    grad: Tensor, logits: Tensor, experts: Tensor, score: str, normalize: bool, scale: float
) -> Tensor:
    return fallback.moe_route_backward(grad, logits, experts, score, normalize, scale)


def _gradient(
    on: On, grads: Grads, logits: Tensor, output: Tensor, score: str, normalize: bool, scale: float
) -> Gradients:
    return (on(moe_route_backward)(grads[0], logits, output, score, normalize, scale),)


@define(
    "moe_route",
    check=problems.moe_route,
    gradient=Gradient(("logits",), _gradient),
    sharding=rowwise,
    batch_invariant=True,
    beats_inductor=lambda problem, recording: True,  # the fallback sorts
    kernel_modules=_KERNELS,
)
def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The weights and the indices of each token's best experts, both `[T, top_k]`, for a mixture of experts.

    The indices are int64 and distinct, best first, with ties going to the lower index. Without a bias, experts rank as
    their logits do, even where the scores would round to the same number. With one, they rank by score + bias, computed
    in float64 and rounded to float32. The weights are the unbiased scores, in float32 (float64 for float64 logits), and
    are differentiable in `logits`.

    A logit of -inf has a score of 0, and a token with no other gets weights of 0. A logit of +inf makes a softmax NaN.
    NaN ranks first, so that it shows in the weights. In the ranking, NaN and +inf tie with the largest finite number,
    and -inf with the lowest.

    Args:
        logits: `[T, E]`, for T tokens and E experts. The cuda backend takes up to 512 experts in up to 32 groups, and a
            `top_k` of up to 32. Triton's takes up to 4,096 experts.
        top_k: the number of experts that each token gets.
        score: `"softmax"` over all experts, or `"sigmoid"`.
        normalize: divides a token's weights by their sum. With softmax, that is a softmax of the chosen logits.
        bias: `[E]`, added to the scores for choosing only. It has no gradient.
        groups: divides the experts into this many equal runs. A group is worth its best score, or with a bias the sum
            of its best two.
        top_groups: only the experts of this many best groups are eligible. Give it together with `groups`.
        scale: multiplies the weights, after `normalize`.

    Example:
        >>> opreg.ops.moe_route(torch.tensor([[0.1, 0.6, 0.1, 0.2]]).log(), 2)
        (tensor([[0.7500, 0.2500]]), tensor([[1, 3]]))
    """
    return fallback.moe_route(logits, top_k, score, normalize, bias, groups, top_groups, scale)


def _has_bare_sigmoids(call: Call) -> bool:
    """Autograd would take their derivative from 1 - y, which cancels. The op's own backward does not."""
    return call.argument("score") == "sigmoid" and not call.argument("normalize")


moe_route.register("torch")(for_cpu(lambda call: fallback.moe_route, _has_bare_sigmoids))
