"""Capturing and replaying a CUDA graph, through the driver.

`torch.cuda.CUDAGraph` marks the device's random generator as being captured. A draw in any other thread is then an
error, and after a failed capture so is every later draw. A decode step draws nothing, so it needs none of that.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from ctypes import byref, c_ulonglong, c_void_p

import torch
from torch import Tensor

from opreg import torch_private
from opreg.accelerator import get_accelerator, is_capturing
from opreg.kernels import driver
from opreg.patching.generation.constants import Constants, is_copy_from_host

STREAM_NON_BLOCKING = 1  # so other threads may use the default stream during a capture
CAPTURE_MODE_RELAXED = 2  # so any thread may allocate, and load a kernel. Waiting for the captured stream still fails
# A pool is kept for the next call, which then needs no cudaMalloc, unless it holds more than this.
MOST_IDLE_BYTES = 256 << 20

Replay = Callable[[], Tensor]

_idle: defaultdict[torch.device, list["Recorder"]] = defaultdict(list)
_capture_lock = threading.Lock()  # torch cannot free a memory pool during any capture


def obstacle(device: torch.device) -> str | None:
    """Why no graph can be captured on this device now, if so."""
    if not get_accelerator(device).is_nvidia:
        return "its input is not on an NVIDIA GPU"
    if torch_private.MISSING or torch.cuda.get_allocator_backend() != "native":
        return "this torch, or its allocator, lacks something that a capture needs"
    return "a capture is already under way" if is_capturing(device) else None


def _call(name: str, *args: object) -> None:
    if status := getattr(driver.library(), name)(*args):
        raise driver.failure(status, f"calling {name}")


def _destroy(executable: c_void_p, constants: Constants | None) -> None:
    """Free a graph. Being an argument has kept the constants that it reads alive."""
    driver.library().cuGraphExecDestroy(executable)


class Recorder:
    """A stream and a memory pool, which serve one call of `generate` at a time."""

    def __init__(self, device: torch.device) -> None:
        # torch hands out the same few streams to everybody, and another thread's work must not enter a capture.
        self._handle, self._index = c_void_p(), device.index
        _call("cuStreamCreate", byref(self._handle), STREAM_NON_BLOCKING)
        self._stream = torch.cuda.ExternalStream(self._handle.value, device)
        self._pool: torch.cuda.MemPool | None = None
        self._marked = torch.cuda.Event()

    def capture(self, work: Callable[[], Tensor]) -> Replay:
        """Record `work` without running it. The result runs it on the current stream, always into the same tensor."""
        try:
            return self._capture(work, None)
        except RuntimeError as error:
            if not is_copy_from_host(error):
                raise
        torch.clear_autocast_cache()  # it may hold casts that were recorded and will never run
        return self._capture(work, Constants(torch.cuda.current_stream()))  # which slows each torch call down

    def _capture(self, work: Callable[[], Tensor], constants: Constants | None) -> Replay:
        graph, executable = c_void_p(), c_void_p()
        try:
            with _capture_lock:
                self._pool = self._pool or torch.cuda.MemPool()
                with torch.cuda.stream(self._stream), torch.cuda.use_mem_pool(self._pool), constants or nullcontext():
                    try:
                        _call("cuStreamBeginCapture_v2", self._handle, CAPTURE_MODE_RELAXED)
                        output = work()
                    finally:
                        status = driver.library().cuStreamEndCapture(self._handle, byref(graph))
            if status:
                raise driver.failure(status, "ending a capture")
            _call("cuGraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0))
        finally:
            if graph:
                driver.library().cuGraphDestroy(graph)

        def replay() -> Tensor:
            _call("cuGraphLaunch", executable, c_void_p(torch_private.current_stream(self._index)))
            return output

        weakref.finalize(replay, _destroy, executable, constants).atexit = False
        return replay

    def mark(self) -> None:
        """Note the end of the work that `read` waits for."""
        self._marked.record()

    def read(self, tensor: Tensor) -> Tensor:
        """A copy on the CPU of a tensor that was written before the mark. Work that came after it runs on."""
        self._marked.synchronize()
        with torch.cuda.stream(self._stream):
            return tensor.cpu()

    def finish(self) -> None:
        """Wait for the last replay, after which another thread's graph may use the pool."""
        torch.cuda.current_stream().synchronize()
        if self._pool and sum(segment["total_size"] for segment in self._pool.snapshot()) > MOST_IDLE_BYTES:
            with _capture_lock:
                self._pool = None


@contextmanager
def recorder(device: torch.device) -> Iterator[Recorder]:
    """A recorder that nobody else is using. Inside the block, `device` is the current one."""
    with torch.cuda.device(device):
        try:
            taken = _idle[device].pop()
        except IndexError:
            taken = Recorder(device)
        try:
            yield taken
        finally:
            taken.finish()
            _idle[device].append(taken)
