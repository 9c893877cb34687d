"""Schedules kernels/softmax_forward.cu and softmax_backward.cu."""

import torch

from opreg.accelerator import Gpu
from opreg.backends.cuda.compiler import Slot
from opreg.backends.cuda.launcher import Launch, divider, register
from opreg.backends.cuda.rows import Limits, Team, column_sums, fields, slots
from opreg.backends.schedule import ceil_div, ceil_pow2
from opreg.contract import Blank
from opreg.forms.rows import Rows
from opreg.forms.softmax import Softmax, SoftmaxBackward
from opreg.ops.softmax import softmax, softmax_backward

# Widths vary from call to call here, so teams come in few sizes.
USUAL = Limits(elements=16, team=256, most_elements=32, block=128, sizes=2)
WIDE = (512, 1024)  # larger teams, for rows that a cluster of the usual ones cannot hold
THREADS = 1024  # that a multiprocessor should have registers for
SUM_BLOCKS_PER_MULTIPROCESSOR = 8
SUM_BLOCK = 128
AHEAD = True


def _team(rows: Rows, dtype: torch.dtype, gpu: Gpu) -> Team:
    """Small blocks in a cluster overlap one another's loads and arithmetic, which one large block cannot."""
    teams = (Team.of(rows, dtype, gpu, USUAL._replace(team=threads)) for threads in (USUAL.team, *WIDE))
    return next((team for team in teams if not team.streamed), None) or Team.of(
        rows, dtype, gpu, USUAL._replace(team=1024)
    )


def forward(form: Softmax, gpu: Gpu) -> list[Launch]:
    rows = form.rows()
    team = _team(rows, form.x.dtype, gpu)
    constants = slots(("X", "Mask", "Bias0", "Bias1", "Y"), rows, team.run) | team.constants()
    constants |= {"CAUSAL": form.causal, "RESIDENT": max(1, THREADS // (team.threads * team.rows))}
    blocks = ceil_div(rows.count, team.rows) * team.cluster if rows.width else 0
    integers, threads = (*fields(rows), rows.width - form.queries + 1), (team.threads, team.rows)
    return [
        Launch(
            "softmax_forward", constants, blocks, threads, rows.tensors, integers, (form.scale,), cluster=team.cluster
        )
    ]


def backward(form: SoftmaxBackward, gpu: Gpu) -> list[Launch]:
    rows, d_bias, groups = form.rows(), form.outputs[1], form.groups
    team = _team(rows, form.y.dtype, gpu)
    group_rows, sums = rows.count // max(groups, 1), None
    parts = ceil_div(group_rows, team.rows)
    if groups:
        if team.cluster == 1 and not team.streamed:
            team = team._replace(
                rows=max(ceil_div(32, team.threads), min(SUM_BLOCK // team.threads, ceil_pow2(group_rows)))
            )
        parts = min(
            ceil_div(group_rows, team.rows),
            ceil_div(gpu.multiprocessors * SUM_BLOCKS_PER_MULTIPROCESSOR, groups * team.cluster),
        )
        direct = parts == 1 and not team.streamed
        sums = d_bias if direct else Blank((parts, groups * rows.width), torch.float32)

    constants = slots(("Y", "Grad", "Dx", "DScores"), rows, team.run) | team.constants()
    resident = THREADS // (2 if groups and team.runs * team.run > 16 else 1) // (team.threads * team.rows)
    constants |= {"Sums": Slot(sums and sums.dtype), "RESIDENT": max(1, resident), "AHEAD": AHEAD}
    blocks = parts * max(groups, 1) * team.cluster if rows.width else 0
    integers, threads = (*fields(rows), divider(groups), group_rows, parts), (team.threads, team.rows)
    live = (sums, *rows.tensors)
    launch = Launch("softmax_backward", constants, blocks, threads, live, integers, (form.scale,), cluster=team.cluster)
    return [launch] if sums is None or sums is d_bias else [launch, column_sums(sums, d_bias, None)]


register([softmax], forward)
register([softmax_backward], backward)
