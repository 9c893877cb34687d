"""Schedules kernels/norm_forward.cu and norm_backward.cu."""

import torch

from opreg.accelerator import Gpu
from opreg.backends.cuda.compiler import Slot
from opreg.backends.cuda.launcher import Launch, register
from opreg.backends.cuda.rows import Limits, Team, column_sums, fields, slots
from opreg.backends.schedule import ceil_div
from opreg.forms.norm import Norm, NormBackward
from opreg.ops.norm import FORWARD_OPS, norm_backward

FORWARD = Limits(elements=16, team=1024, most_elements=32, block=128)
FORWARD_THREADS = 1024  # that a multiprocessor should have registers for
BACKWARD = Limits(elements=16, team=512, most_elements=16, block=256)
BACKWARD_THREADS = 512
TWO_BLOCKS = 8192
# Clusters cannot use every multiprocessor, and one that had to wait its turn would double the time.
SHARE_FOR_CLUSTERS = 0.9


def forward(form: Norm, gpu: Gpu) -> list[Launch]:
    rows = form.rows()
    team = Team.of(rows, form.x.dtype, gpu, FORWARD)
    constants = slots(("X", "Residual", "Weight", "Bias", "Y", "Total"), rows, team.run) | team.constants()
    constants |= {"CENTERED": form.centered, "RESIDENT": max(1, FORWARD_THREADS // (team.threads * team.rows))}
    early = not team.streamed and team.runs <= 4 and team.threads * team.runs <= 2048
    constants |= {"OFFSET": form.weight_offset != 0, "EARLY": early}
    blocks = ceil_div(rows.count, team.rows) * team.cluster if rows.width else 0
    floats = 1 / max(rows.width, 1), form.eps, form.weight_offset
    threads = team.threads, team.rows
    return [
        Launch("norm_forward", constants, blocks, threads, rows.tensors, fields(rows), floats, cluster=team.cluster)
    ]


def backward(form: NormBackward, gpu: Gpu) -> list[Launch]:
    rows, (d_weight, d_bias) = form.rows(), form.outputs[2:]
    team = Team.of(
        rows,
        form.grad.dtype,
        gpu,
        BACKWARD._replace(team=256) if gpu.arch >= 90 and rows.width <= TWO_BLOCKS else BACKWARD,
    )
    resident = max(1, BACKWARD_THREADS // (team.threads * team.rows))
    at_once = gpu.multiprocessors * resident * (SHARE_FOR_CLUSTERS if team.cluster > 2 else 1) // team.cluster
    # As few blocks as finish in the same number of turns, since each leaves a row of partial sums.
    turns = ceil_div(rows.count, max(1, int(at_once)) * team.rows)
    parts = ceil_div(rows.count, max(1, turns) * team.rows) if rows.width else 0
    partials = form.partial_sums(parts)

    constants = slots(("X", "GradSum", "Grad", "Weight", "Dx", "DResidual"), rows, team.run) | team.constants()
    constants |= {
        "CENTERED": form.centered,
        "WeightSums": Slot(d_weight and torch.float32),
        "BiasSums": Slot(d_bias and torch.float32),
    }
    constants |= {"RESIDENT": resident, "OFFSET": form.weight_offset != 0}
    live, integers = (partials, *rows.tensors), (*fields(rows), parts)
    floats = 1 / max(rows.width, 1), form.eps, form.weight_offset
    threads = team.threads, team.rows
    launch = Launch(
        "norm_backward", constants, parts * team.cluster, threads, live, integers, floats, cluster=team.cluster
    )
    return [launch, column_sums(partials, d_weight, d_bias)] if partials else [launch]


register(FORWARD_OPS, forward)
register([norm_backward], backward)
