"""The launches of the triangle multiplicative update's Hopper kernels, kernels/triangle_*.cu."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.backends.cuda.rows import Vector, column_sums, optional, source, type_name, unmet
from opreg.kernels import Gpu, TensorSpec, ceil_div
from opreg.kernels.cuda import Constant, Launch, fast_divmod, register
from opreg.ops.triangle import triangle_backward, triangle_multiplicative_update
from opreg.ops.triangle_steps import Planes, Steps
from opreg.problems.triangle import PARAMETERS, Triangle

BLOCK_M, PANEL_BYTES = 64, 8192  # as in triangle_panels.cuh
MAX_WIDTH = 128  # the matrices stay in shared memory
MATRICES = ("p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight")
FOR_FLOAT16 = ("d_operands", "factor")  # the steps' tensors that these kernels never need


class Block(NamedTuple):
    warpgroups: int  # registers limit them
    slots: int  # panels in each warpgroup's stream, which fill the shared memory that the matrices leave


BLOCKS = {
    "project_in": Block(3, 4),
    "project_out": Block(2, 8),
    "project_out_backward": Block(2, 8),
    "project_in_backward": Block(2, 4),
}
SUMS_ROWS, SUMS_SLOTS, SUMS_BLOCKS_PER_SM = 64, 3, 3  # of triangle_position_sums.cu
GRADIENT_THREADS = 8, 128  # of triangle_linear_gradients.cu, along the columns and the rows


def _operand_types(tensors: Mapping[str, Tensor | TensorSpec | None]) -> dict[str, Constant]:
    """The `OperandType` of each tensor, under its name in camel case."""
    return {type_name(name): optional(x) for name, x in tensors.items()}


class _Steps(Steps):
    def project(self, kernel: str, **own: TensorSpec | None) -> None:
        problem, block, shared_bytes = self.problem, BLOCKS[kernel], self.gpu.shared_bytes
        vectors = {name: self.tensors[name] for name in (*PARAMETERS, "mask") if name not in MATRICES}
        constants = _operand_types(vectors) | dict(C=self.width, D=self.hidden, SHARED_BYTES=shared_bytes)
        constants |= dict(WARPGROUPS=block.warpgroups, SLOTS=block.slots)
        constants |= dict(FOR_PARAMETERS=self.for_parameters, FOR_X=own.get("dx") is not None)
        inputs = {name: self.tensors[name] for name in ("x", "grad", "operands", "sums", *MATRICES)}
        inputs |= {name: Vector(x, 1) for name, x in vectors.items()}
        inputs |= dict(n=problem.x.shape[-2], padded=fast_divmod(problem.padded))
        inputs |= dict(positions=problem.positions, eps=problem.eps)
        arguments = {"inputs": inputs} | {name: x for name, x in own.items() if name not in FOR_FLOAT16}
        blocks = min(ceil_div(problem.positions // BLOCK_M, block.warpgroups), self.gpu.multiprocessors)
        self._launch(kernel, constants, blocks, 128 * block.warpgroups, arguments, shared_bytes)

    def sum_positions(self, norm: str, layers: tuple[str, ...], d: Planes, z: Planes) -> None:
        height, width, positions = sum(map(self.height, layers)), self.height(norm), self.problem.positions
        groups = ceil_div(height, SUMS_ROWS)
        splits = min(max(self.gpu.multiprocessors * SUMS_BLOCKS_PER_SM // groups, 1), positions // BLOCK_M)
        partials, products, totals = (
            TensorSpec(shape, torch.float32) for shape in ((splits, height * (width + 1)), (height, width), (height,))
        )
        constants = dict(HEIGHT=height, WIDTH=width, ROWS=SUMS_ROWS, SLOTS=SUMS_SLOTS, D_START=d[1], Z_START=z[1])
        arguments = dict(d=d[0], z=z[0], partials=partials, positions=positions)
        shared_bytes = SUMS_SLOTS * (SUMS_ROWS // 64 + ceil_div(width, 64)) * PANEL_BYTES
        self._launch("position_sums", constants, splits * groups, 128, arguments, shared_bytes)
        self.steps.append(column_sums(partials, products, totals))
        self._linear_gradients(norm, layers, products, totals)

    def _linear_gradients(self, norm: str, layers: tuple[str, ...], products: TensorSpec, totals: TensorSpec) -> None:
        wanted, width = self.parameter_gradients, self.height(norm)
        vectors = {f"norm_{part}": self.tensors[f"{norm}_{part}"] for part in ("weight", "bias")}
        results = {f"d_norm_{part}": wanted[f"{norm}_{part}"] for part in ("weight", "bias")}
        constants = _operand_types(vectors | results) | {"WIDTH": width}
        arguments: dict[str, object] = {"products": products, "totals": totals}
        arguments |= {name: Vector(x, 1) for name, x in vectors.items()} | results
        for name, layer in zip_longest(("first", "second", "third"), layers):
            matrix, d_bias = f"{layer}_weight", wanted.get(f"{layer}_bias")
            constants |= _operand_types({f"{name}_bias": d_bias})
            fields = dict(matrix=self.tensors.get(matrix), d_matrix=wanted.get(matrix), d_bias=d_bias)
            arguments[name] = fields | {"height": self.height(layer) if layer else 0}
        self._launch("linear_gradients", constants, width // GRADIENT_THREADS[0], GRADIENT_THREADS, arguments)

    def _launch(self, kernel: str, *rest: Any) -> None:
        self.steps.append(Launch(source(f"triangle_{kernel}"), *rest)._replace(pdl=True))


def why_not(problem: Triangle, gpu: Gpu) -> str | None:
    widths = problem.x.shape[-1], problem.hidden
    needs = {
        "a Hopper GPU": gpu.arch == 90,
        "bfloat16": problem.x.dtype == torch.bfloat16,
        f"C and D that are multiples of 8 up to {MAX_WIDTH}": all(n % 8 == 0 and n <= MAX_WIDTH for n in widths),
        "fewer than 2^31 pairs": problem.positions < 1 << 31,
    }
    return unmet(needs)


register([triangle_multiplicative_update, triangle_backward], _Steps.schedule, declines=why_not)
