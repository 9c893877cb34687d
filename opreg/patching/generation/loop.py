"""The decode loop, which keeps the GPU one forward ahead of the host.

The host reads a step's tokens while the next forward runs, and has until the end of that to queue the next draw. So
the GPU never waits, although processors, criteria and streamers are ordinary Python. They see exactly the steps that
they would in the stock loop: when the last sequence finishes, only a forward has been run in vain.
"""

from typing import Any

import torch
from torch import Tensor

from opreg.patching.generation.choice import Chooser
from opreg.patching.generation.steps import Steps
from opreg.patching.generation.stopping import Stopping


def decode(steps: Steps, chooser: Chooser, stopping: Stopping, streamer: Any, input_ids: Tensor) -> Tensor:
    """The whole sequences. `input_ids` ends with the first new token."""
    recorder, pieces, length = steps.recorder, [input_ids], input_ids.shape[1]
    logits = steps.run(input_ids[:, -1:])
    while True:
        tokens = stopping.padded(chooser.choose(pieces[0], length, logits))
        column, length = tokens[:, None], length + 1
        pieces.append(column)
        if chooser.reads_ids or stopping.reads_ids:
            pieces = [torch.cat(pieces, 1)]
        verdicts = stopping.ask_others(pieces[0], chooser.scores)
        recorder.mark()

        is_ahead, goes_on = steps.can_run_ahead and stopping.may_go_on(length), False
        if is_ahead:
            logits = steps.run(column)
        try:
            on_host = recorder.read(tokens)
            is_last = stopping.all_finished(length, on_host, None if verdicts is None else recorder.read(verdicts))
            if streamer is not None:
                streamer.put(on_host)
            goes_on = not is_last
        finally:
            if is_ahead and not goes_on:
                steps.take_back()
        if not goes_on:
            return torch.cat(pieces, 1)
        if not is_ahead:
            logits = steps.run(column)
