"""The steps of a triangle update on a GPU: a backend's fused kernels, around batched products of planes.

With C = D, the forward moves nine tensors of x's size through memory, three in each of its steps. The backward works
the projections out again. For the parameters' gradients, its two kernels leave planes in `work`:

| From channel | After `project_out_backward` | After `project_in_backward` |
|---|---|---|
| 0 | The gradient of g_out's result | The same |
| C | The normalised sums, then the gradient of p_out's result | The gradient of p_in's result, then of g_in's |

With z a norm's normalised rows and d the gradient of a linear layer that reads it, two sums over the positions give all
their parameters' gradients: G = dᵀ · z, and the sum t of d. The layer's bias has the gradient t, and its matrix W has
G · weight + t ⊗ bias. The norm's weight has the column sums of W * G, and its bias t · W.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import Any

from torch import Tensor

from opreg.backends.torch.triangle_products import scale_into_float16, sum_triangles, sum_triangles_backward
from opreg.kernels import WIDEST_ACCESS, Gpu, TensorSpec, TorchCall
from opreg.kernels.replay import Launch
from opreg.problems.triangle import LAYERS, PARAMETERS, Triangle

Planes = tuple[TensorSpec, int]  # a workspace, and the first of the channels that are meant


def _copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source)


class Steps(ABC):
    """Collects the steps of one call. A backend adds its kernels, which find their tensors by name in `tensors`."""

    def __init__(self, problem: Triangle, gpu: Gpu) -> None:
        self.problem = problem = problem if problem.operands is not None else problem.for_training(())
        self.gpu, self.steps = gpu, list[Launch]()
        self.width, self.hidden = int(problem.x.shape[-1]), int(problem.hidden)
        self.for_parameters = problem.grad is not None and any(problem.outputs[1:])
        self.parameter_gradients = dict(zip(PARAMETERS, problem.outputs[1:]))
        given = dict(zip(PARAMETERS, [part for layer in LAYERS for part in getattr(problem, layer)]))
        given |= dict(x=problem.x, grad=problem.grad, operands=problem.operands, sums=problem.sums)
        self.tensors: dict[str, Any] = {name: self._dense(tensor) for name, tensor in given.items()}
        self.tensors["mask"] = self._dense(problem.mask, tuple(problem.x.shape[:-1]))

    @abstractmethod
    def project(self, kernel: str, **own: TensorSpec | None) -> None:
        """Add `project_in`, `project_out`, or the backward of either. `own` has the tensors that only it takes."""

    @abstractmethod
    def sum_positions(self, norm: str, layers: tuple[str, ...], d: Planes, z: Planes) -> None:
        """Add the kernels that give the gradients of a norm's parameters, and of the layers that read it."""

    @classmethod
    def schedule(cls, problem: Triangle, gpu: Gpu) -> list[Launch]:
        self = cls(problem, gpu)
        self._forward() if problem.grad is None else self._backward()
        return self.steps

    def height(self, layer: str) -> int:
        return int(self.tensors[f"{layer}_weight"].shape[0])

    def _dense(self, x: Tensor | TensorSpec | None, shape: tuple[int, ...] | None = None) -> Tensor | TensorSpec | None:
        """`x`, or a copy of it if it is strided, misaligned, or yet to be broadcast to `shape`."""
        if not isinstance(x, Tensor):
            return x
        shape = shape or tuple(x.shape)
        if x.is_contiguous() and x.numel() == prod(shape) and x.data_ptr() % WIDEST_ACCESS == 0:
            return x
        copy = TensorSpec(shape, x.dtype)
        self.steps.append(TorchCall(_copy, (x, copy)))
        return copy

    def _on_planes(self, function: Callable[..., None], *tensors: TensorSpec, options: tuple[object, ...] = ()) -> None:
        self.steps.append(TorchCall(function, tensors, options, self.problem.positions))

    def _forward(self) -> None:
        self.project("project_in")
        options = (self.problem.is_outgoing,)
        self._on_planes(sum_triangles, self.tensors["operands"], self.tensors["sums"], options=options)
        self.project("project_out", y=self.problem.outputs[0])

    def _backward(self) -> None:
        problem, width, hidden = self.problem, self.width, self.hidden
        work = problem.planes(width + (max(4 * hidden, width + hidden) if self.for_parameters else 2 * hidden))
        spare = problem.planes(max(width, hidden))  # for the gradient of the sums, and later for the normalised x
        d_sums, d_operands, factor = spare, None, None
        if problem.sum_dtype != problem.x.dtype:
            d_sums, d_operands = (problem.planes(count, problem.sum_dtype) for count in (hidden, 2 * hidden))
            factor = TensorSpec((), problem.sum_dtype)

        self.project("project_out_backward", work=work, d_sums=d_sums)
        if self.for_parameters:
            self.sum_positions("norm_out", ("p_out",), (work, width + hidden), (work, width))
        if factor:
            self._on_planes(scale_into_float16, d_sums, spare, factor)
        options = 0 if d_operands else width, problem.is_outgoing
        self._on_planes(sum_triangles_backward, spare, self.tensors["operands"], d_operands or work, options=options)
        dx = problem.outputs[0]
        self.project("project_in_backward", work=work, d_operands=d_operands, factor=factor, dx=dx, normalized_x=spare)
        if self.for_parameters:
            self.sum_positions("norm_in", ("g_out", "p_in", "g_in"), (work, 0), (spare, 0))
