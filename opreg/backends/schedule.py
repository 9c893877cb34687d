"""What the two GPU backends share: from a list of launches to a function that replays them.

A kernel's host code is a *schedule*: a pure function from a call's form and the GPU's facts to launches. It runs
once for each kind of call. What runs on every call is generated from it, and only allocates, reads pointers and
launches.
"""

from collections.abc import Callable, Iterable, Sequence
from math import gcd
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from opreg import torch_private
from opreg.accelerator import Gpu, get_accelerator, gpu_count
from opreg.catalog import BUILT_IN, Planner, Run
from opreg.contract import Blank
from opreg.dispatch.call import PLAIN, Call, picker
from opreg.dispatch.code import Code, variable

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WIDEST_ACCESS = 16  # bytes
MAX_ALIGNMENTS = 16  # variants that one plan keeps


class Argument(NamedTuple):
    """One of the op's free integers, read on every call."""

    name: str


# What changes from call to call. A blank is allocated afresh, and None is a null pointer.
Live = Tensor | Blank | Argument | int | None


class Launch(Protocol):
    """One kernel launch. A kernel takes its live arguments first, then its integers, then its floats."""

    @property
    def blocks(self) -> int: ...

    @property
    def live(self) -> Sequence[Live]: ...

    def emit(self, code: Code, device: torch.device, values: Sequence[str]) -> None:
        """Compile and load the kernel, and add the lines that launch it with the live `values`."""


Schedule = Callable[[Any, Gpu], Sequence[Launch]]


class Replay(NamedTuple):
    """A planner's `prepare`, made from a schedule."""

    schedule: Schedule
    by_pointer: bool = True  # Triton's interpreter takes tensors

    def __call__(self, call: Call) -> Run:
        device = call.device
        if device.type != "cuda" or gpu_count() == 1:
            return self._generate(call)
        with torch.cuda.device(device):
            run = self._generate(call)

        def on_device(*args: Any) -> Any:
            if torch_private.current_device() == device.index:
                return run(*args)
            with torch.cuda.device(device):
                return run(*args)

        return on_device

    def _generate(self, call: Call) -> Run:
        launches = [launch for launch in self.schedule(call.form, get_accelerator(call.device).gpu) if launch.blocks]
        code = Code(len(call.args))
        names: dict[int, str] = {}  # id of a tensor or blank -> the variable that holds it
        values: dict[int, str] = {}  # and what a launch is given for it
        moved = []
        for i, (path, tensor) in enumerate(zip(call.paths, call.tensors)):
            if id(tensor) not in names:
                names[id(tensor)] = variable(path)
                values[id(tensor)] = f"p{i}" if self.by_pointer else variable(path)
                moved.append(f"(p{i} := {variable(path)}.data_ptr()) & 15 != {tensor.data_ptr() & 15}")
        code.add(f"if {' or '.join(moved)}: return $realigned($args)", realigned=_Realigned(self, call))

        def allocate(blank: Blank) -> None:
            name = names[id(blank)] = f"n{len(names)}"
            values[id(blank)] = f"{name}.data_ptr()" if self.by_pointer else name
            empty = torch_private.empty_strided_cuda if self.by_pointer else _allocator(call.device)
            code.add(
                f"{name} = $empty($shape, $strides, $dtype)",
                empty=empty,
                shape=blank.shape,
                strides=blank.stride(),
                dtype=blank.dtype,
            )

        def value(item: Live) -> str:
            if isinstance(item, Argument):
                return f"a{call.op.parameters.index(item.name)}"
            return values.get(id(item)) or str(item)

        for item in (*call.form.outputs, *[item for launch in launches for item in launch.live]):
            if type(item) is Blank and id(item) not in names:
                allocate(item)
        for launch in launches:
            launch.emit(code, call.device, [value(item) for item in launch.live])
        code.add(f"return {', '.join([names.get(id(output), 'None') for output in call.form.outputs])}")
        return code.build("launch")


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class _Realigned:
    """Serves calls that match a plan but for the alignment of their pointers, which a schedule may rely on."""

    def __init__(self, replay: Replay, call: Call) -> None:
        self._replay, self._op, self._paths = replay, call.op, call.paths
        self._runs: dict[tuple[int, ...], Run] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple([tensor.data_ptr() & 15 for tensor in picker(self._paths)(args)])
        run = self._runs.get(key)
        if run is None:
            if len(self._runs) >= MAX_ALIGNMENTS:
                self._runs.clear()
            run = self._runs[key] = self._replay(Call(self._op, args))
        return run(*args)


def _uncovered(call: Call) -> str | None:
    for tensor in call.tensors:
        if tensor.dtype not in DTYPES and (tensor.is_floating_point() or tensor.is_complex()):
            return f"{call.name_of(tensor)} is {tensor.dtype}, and kernels take float16, bfloat16 and float32"
    return None


def register(backend: str, ops: Iterable[Any], replay: Replay, **rules: Callable[[Call], str | None]) -> None:
    """Add one schedule to ops that share a form. `rules` are a planner's `slower`."""
    for op in ops:
        op.register(backend, priority=BUILT_IN[backend])(Planner(replay, _uncovered, **rules))


def access_width(x: Tensor | Blank, strides: Sequence[int]) -> int:
    """How many of a row's elements one aligned access can cover. `strides` ends with the step along a row."""
    if strides[-1] != 1:
        return 1
    item = x.dtype.itemsize
    address = x.data_ptr() if type(x) in PLAIN else 0  # type: ignore[union-attr]
    return gcd(WIDEST_ACCESS // item, address // item, *strides[:-1])


def is_packed(x: Tensor | Blank, strides: Sequence[int], count: int) -> bool:
    """Whether runs of `count` elements, at multiples of `count` along a row, can move in the widest accesses."""
    return strides[-1] == 1 and access_width(x, strides) >= min(count, WIDEST_ACCESS // x.dtype.itemsize)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
