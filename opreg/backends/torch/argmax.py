"""A row's maximum and its place. On a CPU, torch's `max` compares one element at a time, and `amax` a vector."""

import torch
from torch import Tensor

from opreg.backends.torch.cpu import is_eager_on_cpu

RUN = 128  # the elements of a row that `first_largest` reduces to one
FEWEST_ELEMENTS = 1 << 16  # with fewer, the further calls cost more than they save


def first_largest(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x.max(-1, keepdim=True)`. `amax` finds the first run that holds the largest value, and only that is searched."""
    width = x.shape[-1]
    if not (is_eager_on_cpu(x) and x.numel() >= FEWEST_ELEMENTS and width >= 8 * RUN):
        return x.max(-1, keepdim=True)
    whole = width // RUN * RUN
    run = x[..., :whole].unflatten(-1, (-1, RUN)).amax(-1).argmax(-1, keepdim=True)
    in_run, left_over = torch.arange(RUN, device="cpu") + run * RUN, torch.arange(whole, width, device="cpu")
    places = torch.cat((in_run, left_over.expand(*x.shape[:-1], -1)), -1)
    largest, place = x.gather(-1, places).max(-1, keepdim=True)
    return largest, places.gather(-1, place)
