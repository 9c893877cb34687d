"""Loading cubins, and launching them with as little Python as possible."""

import ctypes
import struct
import threading
from array import array
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from opreg import torch_private
from opreg.accelerator import get_accelerator
from opreg.backends import schedule
from opreg.backends.cuda.compiler import Variant, cubin
from opreg.backends.schedule import Live, Replay, Schedule
from opreg.dispatch.code import Code
from opreg.errors import BrokenBackendError

# The driver's CUlaunchConfig, on either side of its stream: grid, block and shared bytes; then its attributes.
_BEFORE_STREAM = struct.Struct("7I4x")
_AFTER_STREAM = struct.Struct("PI4x")
_CONFIG_BYTES = _BEFORE_STREAM.size + 8 + _AFTER_STREAM.size
_MAX_ARGUMENT_BYTES = 4096
_DEFAULT_SHARED_LIMIT = 48 * 1024

# One `pack_into` writes the whole config and all arguments, so a plan owns no driver objects.
_LAUNCH = """\
buffer, config, parameters = $staging.views
$pack(buffer, 0, $before, $stream($device), $after, {}, $fixed)
if status := $launch(config, $function, parameters, 0)[0]: raise $failure(status, "launching a kernel")"""


class Launch(NamedTuple):
    """A launch of the kernel in kernels/`kernel`.cu, whose struct `Args` holds `live`, `integers` and `floats`."""

    kernel: str
    constants: dict[str, Any]
    blocks: int
    threads: tuple[int, int]
    live: Sequence[Live]
    integers: Sequence[int]
    floats: Sequence[float] = ()
    shared_bytes: int = 0
    cluster: int = 1  # blocks that run together and can read each other's shared memory
    early: bool = True  # start while the stream's previous kernel drains; the kernel must `await_inputs()`

    def _fixed(self) -> bytes:
        floats = array("f", self.floats).tobytes()
        return array("q", self.integers).tobytes() + floats + bytes(-len(floats) % 8)

    def variant(self) -> Variant:
        size = 8 * (len(self.live) + len(self.integers) + (len(self.floats) + 1) // 2)
        return Variant(self.kernel, tuple(self.constants.items()), size)

    def emit(self, code: Code, device: torch.device, values: Sequence[str]) -> None:
        arch, index, fixed = get_accelerator(device).gpu.arch, device.index, self._fixed()
        code.add(
            _LAUNCH.format(", ".join(values).replace("None", "0")),
            staging=_staging(index),
            pack=_packer(len(values), len(fixed)),
            before=_BEFORE_STREAM.pack(self.blocks, 1, 1, *self.threads, 1, self.shared_bytes),
            stream=torch_private.current_stream,
            device=index,
            after=_attributes(self.early and arch >= 90, self.cluster),
            fixed=fixed,
            launch=driver.cuLaunchKernelEx,
            function=_load(self.variant(), index, arch, self.shared_bytes > _DEFAULT_SHARED_LIMIT),
            failure=_failure,
        )


def register(ops: Iterable[Any], plan: Schedule, **rules: Any) -> None:
    schedule.register("cuda", ops, Replay(plan), **rules)


def divider(size: int) -> tuple[int, int, int]:
    """The fields of a `Divider` (common.cuh), which divides by `size` with a multiply and a shift."""
    size = max(size, 1)
    shift = (size - 1).bit_length()
    return size, -(-(1 << 63 + shift) // size) - (1 << 64), shift


class _Staging(threading.local):
    """Where a thread assembles its launches on one device. The driver reads it with the GIL released."""

    def __init__(self, device: int) -> None:
        # A thread that has made no CUDA call yet, such as autograd's, has no current context.
        if not int(_checked("finding the context", *driver.cuCtxGetCurrent())):
            context = _checked("finding the context", *driver.cuDevicePrimaryCtxRetain(device))
            _checked("setting the context", *driver.cuCtxSetCurrent(context))
        buffer = bytearray(_CONFIG_BYTES + _MAX_ARGUMENT_BYTES)
        self._pinned = ctypes.c_char.from_buffer(buffer)
        address = ctypes.addressof(self._pinned)
        self._parameters = ctypes.c_void_p(address + _CONFIG_BYTES)
        self.views = buffer, driver.CUlaunchConfig(_ptr=address), ctypes.addressof(self._parameters)


_staging = cache(_Staging)


@cache
def _packer(live: int, fixed_bytes: int) -> Any:
    return struct.Struct(f"{_BEFORE_STREAM.size}sn{_AFTER_STREAM.size}s{live}n{fixed_bytes}s").pack_into


_attribute_arrays: list[Any] = []  # plans hold only their addresses


@cache
def _attributes(early: bool, cluster: int) -> bytes:
    """The end of a config: a pointer to an array of CUlaunchAttribute, and its length."""
    ids = driver.CUlaunchAttributeID
    entries = []
    if early:
        entries.append((ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    if cluster > 1:
        entries.append((ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster, 1, 1))
    memory = ctypes.create_string_buffer(b"".join(struct.pack("I4x3I52x", *entry) for entry in entries))
    _attribute_arrays.append(memory)
    return _AFTER_STREAM.pack(ctypes.addressof(memory), len(entries))


# Never evicted, because a captured graph may hold the function. Constants come in few classes, which bounds this.
@cache
def _load(variant: Variant, device: int, arch: int, large_shared: bool) -> Any:
    binary = cubin(variant, arch)
    _ = _staging(device).views  # makes the context current in this thread
    status, module = driver.cuModuleLoadData(binary)
    if status and status != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise BrokenBackendError(f"{_failure(status, f'loading {variant.name}')} (the driver may be too old)")
    module = _checked(f"loading {variant.name}", status, module)
    function = _checked(f"finding {variant.name}", *driver.cuModuleGetFunction(module, variant.name.encode()))
    if large_shared:
        limit = get_accelerator(device).gpu.shared_bytes - 1024  # the rest is for static shared memory
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked("raising the shared memory limit", *driver.cuFuncSetAttribute(function, attribute, limit))
    return function


def _checked(doing: str, status: Any, result: Any = None) -> Any:
    if status:
        raise _failure(status, doing)
    return result


def _failure(status: Any, doing: str) -> RuntimeError:
    return RuntimeError(f"CUDA error {doing}: {status.name}: {driver.cuGetErrorString(status)[1].decode()}")
