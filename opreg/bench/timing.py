"""Clocks. Every result is in microseconds for one call."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from statistics import median

import torch

Work = Callable[[], object]

ROUNDS = 7
CALLS = 2000
ROUND_SECONDS = (0.01, 0.05)  # on a CPU and on a GPU: slow work makes fewer calls
GRAPH_REPLAYS = 9


def wall_times(
    works: Mapping[str, Sequence[Work]], device: torch.device, between: Work | None = None
) -> dict[str, float]:
    """Back-to-back calls and one synchronisation, as the median of rounds.

    Contenders take turns within each round, so that a drifting clock moves them all alike. A round repeats a
    contender's calls to fill its time. With a `between` it runs that first, and repeats only a lone call.
    """
    finish = torch.get_device_module(device).synchronize

    def timed(calls: Sequence[Work]) -> float:
        finish()
        start = time.perf_counter()
        for call in calls:
            call()
        finish()
        return (time.perf_counter() - start) / len(calls)

    batches = dict(works)
    for name, calls in works.items():
        timed(calls)
        if between is None or len(calls) == 1:
            count = min(CALLS, int(ROUND_SECONDS[device.type == "cuda"] / timed([*calls] * 3)))
            batches[name] = [*calls] * max(1, count // len(calls))
    rounds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, calls in batches.items():
            if between:
                between()
            elif device.type == "cpu":  # or the contender before would decide what this one finds in the cache
                calls[0]()
            rounds[name].append(timed(calls))
    return {name: 1e6 * median(seconds) for name, seconds in rounds.items()}


class _Recorder:
    """One stream and one memory pool for all graphs. Freeing a pool would disturb the timing that follows it."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def capture(self, calls: Sequence[Work]) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than the timing.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool)
        try:
            outputs = [call() for call in calls]  # all alive at once, so that each has memory of its own
        finally:
            graph.capture_end()
        del outputs
        self._latest = graph
        return graph


_recorder = cache(_Recorder)


def device_time(calls: Sequence[Work]) -> float:
    """The median replay of one CUDA graph of all `calls`. Each has its own inputs and outputs, to defeat the L2."""
    recorder = _recorder()
    recorder.stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(recorder.stream):
        calls[0]()
        graph = recorder.capture(calls)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(GRAPH_REPLAYS + 1)]
        graph.replay()
        graph.replay()
        for event in events:
            event.record()
            graph.replay()
    recorder.stream.synchronize()
    return 1e3 * median(start.elapsed_time(end) for start, end in pairwise(events)) / len(calls)


def eager_time(call: Work) -> tuple[float, int]:
    """The median µs of calls that are long enough to hide their launches, and the peak MiB that one allocates."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(GRAPH_REPLAYS + 1)]
    for event in events:
        event.record()
        call()
    torch.cuda.synchronize()
    peak = (torch.cuda.max_memory_allocated() - before) >> 20
    return 1e3 * median(start.elapsed_time(end) for start, end in pairwise(events)), peak
