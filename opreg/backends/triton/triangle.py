"""The launches of the triangle multiplicative update's kernels."""

from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction
from triton.language import constexpr

from opreg.backends.triton.common import FLOAT32_PRECISION
from opreg.backends.triton.matmul import input_precision
from opreg.backends.triton.triangle_backward import project_in_backward, project_out_backward
from opreg.backends.triton.triangle_forward import project_in, project_out
from opreg.backends.triton.triangle_parameters import linear_gradients, position_sums
from opreg.backends.triton.triangle_tiles import Sizes
from opreg.kernels import Gpu, TensorSpec, TorchCall, ceil_div, ceil_pow2
from opreg.kernels.triton import Launch, register
from opreg.ops.triangle import triangle_backward, triangle_multiplicative_update
from opreg.ops.triangle_steps import Planes, Steps
from opreg.problems.triangle import Triangle

MAX_WIDTH = 256  # a tile holds whole rows, of x and of the sums
PROJECTIONS = {
    kernel.__name__: kernel for kernel in (project_in, project_out, project_in_backward, project_out_backward)
}


class Tile(NamedTuple):
    m: int  # positions
    n: int  # channels of a linear layer's result
    warps: int
    stages: int
    programs_per_sm: int = 1  # of a persistent kernel


# For half precision on Hopper, with C and D up to 128.
TILES = {
    "project_in": Tile(64, 128, 4, 3, 2),
    "project_out": Tile(64, 128, 4, 1, 2),
    "project_out_backward": Tile(64, 32, 4, 3),
    "project_in_backward": Tile(64, 32, 4, 3),
    "position_sums": Tile(128, 128, 8, 3),
}
# For all kernels elsewhere, by the most bytes in a row. These fit the smallest shared memory.
SMALL_TILES = {256: Tile(64, 32, 4, 1, 2), 512: Tile(32, 32, 4, 1, 2), 1024: Tile(16, 16, 4, 1, 2)}


def _add_splits(partials: Tensor, totals: Tensor) -> None:
    torch.sum(partials, 0, out=totals)


def _block(width: int) -> int:
    return max(ceil_pow2(width), 16)


class _Steps(Steps):
    def __init__(self, problem: Triangle, gpu: Gpu) -> None:
        super().__init__(problem, gpu)
        padded, precision = problem.padded, input_precision(problem.x, gpu)
        self.shared: dict[str, Any] = dict(
            self.tensors, sizes=Sizes(problem.x.shape[-2], padded, ceil_div(1 << 32, padded or 1), problem.positions),
            eps=problem.eps, C=self.width, D=self.hidden, BLOCK_C=_block(self.width), BLOCK_D=_block(self.hidden),
            PRECISION=FLOAT32_PRECISION.value if precision == "ieee" else precision, FOR_PARAMETERS=self.for_parameters,
        )  # fmt: skip

    def project(self, kernel: str, **own: TensorSpec | None) -> None:
        channels = 2 * self.hidden if kernel.startswith("project_in") else self.width
        tile = self._tile(kernel, channels)
        if self.problem.grad is None:
            blocks = self._splits(tile, channels) * ceil_div(channels, tile.n)
        else:
            blocks = self.problem.positions // tile.m
        self._launch(PROJECTIONS[kernel], tile, blocks, **own)

    def sum_positions(self, norm: str, layers: tuple[str, ...], d: Planes, z: Planes) -> None:
        heights = [self.height(layer) for layer in layers]
        height, width = sum(heights), self.height(norm)
        tile = self._tile("position_sums", height)
        splits = self._splits(tile, height)
        partials, totals, running = (
            TensorSpec(shape, torch.float32) for shape in ((splits, height, width + 1), (height, width + 1), (2, width))
        )
        self._launch(
            position_sums, tile, splits * ceil_div(height, tile.n), left=d[0], LEFT_START=d[1], right=z[0],
            RIGHT_START=z[1], partials=partials, HEIGHT=height, WIDTH=width, BLOCK_W=_block(width),
        )  # fmt: skip
        self.steps.append(TorchCall(_add_splits, (partials, totals)))
        wanted, tile = self.parameter_gradients, Tile(256, 16, 4, 1)
        for i, layer in enumerate(layers):
            of_norm = wanted if layer == layers[-1] else {}
            self._launch(
                linear_gradients, tile, ceil_div(width, tile.n), totals=totals, running=running,
                norm_weight=self.tensors[f"{norm}_weight"], norm_bias=self.tensors[f"{norm}_bias"],
                d_norm_weight=of_norm.get(f"{norm}_weight"), d_norm_bias=of_norm.get(f"{norm}_bias"),
                matrix=self.tensors[f"{layer}_weight"], d_matrix=wanted[f"{layer}_weight"],
                d_bias=wanted[f"{layer}_bias"], START=sum(heights[:i]), HEIGHT=heights[i], WIDTH=width,
            )  # fmt: skip

    def _tile(self, kernel: str, channels: int) -> Tile:
        size, widest = self.problem.x.element_size(), max(self.width, self.hidden)
        is_tuned = self.gpu.arch == 90 and size == 2 and widest <= 128 and self.width % 8 == self.hidden % 8 == 0
        small = next(tile for most, tile in SMALL_TILES.items() if widest * size <= most)
        tile = TILES[kernel] if is_tuned else small
        return tile._replace(n=min(tile.n, _block(channels)))

    def _splits(self, tile: Tile, channels: int) -> int:
        """How many programs of a persistent kernel divide the positions among them, for each `tile.n` channels."""
        resident = self.gpu.multiprocessors * tile.programs_per_sm
        return min(max(resident // ceil_div(channels, tile.n), 1), self.problem.positions // tile.m)

    def _launch(self, kernel: JITFunction, tile: Tile, blocks: int, **own: Any) -> None:
        known, wanted = dict(self.shared, BLOCK_M=tile.m, BLOCK_N=tile.n, **own), signature(kernel.fn).parameters
        constants = {name: known[name] for name in wanted if wanted[name].annotation is constexpr}
        arguments = {name: known[name] for name in wanted if name not in constants}
        self.steps.append(Launch(kernel, constants, blocks, arguments, tile.warps, tile.stages))


def why_not(problem: Triangle, gpu: Gpu) -> str | None:
    if 0 < gpu.arch < 80:
        return "Triton uses no tensor cores before sm_80"
    if max(problem.x.shape[-1], problem.hidden) > MAX_WIDTH:
        return f"the kernels take C and D up to {MAX_WIDTH}"
    return "the kernels number the pairs with 32 bits" if problem.positions >= 1 << 31 else None


def _why_slower(problem: Triangle, gpu: Gpu) -> str | None:
    if max(problem.x.shape[-1], problem.hidden) > 128:
        return "the kernels' tiles are too small for C or D above 128"
    is_training = problem.operands is not None
    return "cuBLAS has a quicker backward in float32" if is_training and problem.x.dtype == torch.float32 else None


register([triangle_multiplicative_update], _Steps.schedule, declines=why_not, slower=_why_slower)
register([triangle_backward], _Steps.schedule, declines=why_not)
