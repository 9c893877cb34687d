"""From a kernel's source and constants to a cubin, through NVRTC and a disk cache."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opreg.accelerator import probe_nvrtc
from opreg.errors import BrokenBackendError

SOURCES = Path(__file__).parent / "kernels"
MAX_CACHED_FILES = 4096
# Without fmad the compiler fuses no multiply and add on its own, so all variants of a kernel round alike.
OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")

_TYPES = {
    None: "Absent",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
}


class Variant(NamedTuple):
    """The kernel `name` in kernels/`name`.cu, with its compile-time constants."""

    name: str
    constants: tuple[tuple[str, Any], ...]  # a dtype, slot or string names a type; ints and bools are constexpr
    argument_bytes: int

    def source(self) -> str:
        lines = ['#include "common.cuh"', *[_declaration(name, value) for name, value in self.constants]]
        lines.append(f'#include "{self.name}.cu"')
        lines.append(f'static_assert(sizeof(Args) == {self.argument_bytes}, "the host packs other arguments");')
        return "\n".join(lines)


class Slot(NamedTuple):
    """A constant that describes one operand (common.cuh). Its dtype is None if the operand is absent."""

    dtype: torch.dtype | None
    packed: bool = True


def _declaration(name: str, value: Any) -> str:
    if isinstance(value, Slot):
        return f"using {name} = Slot<{_TYPES[value.dtype]}, {str(value.packed).lower()}>;"
    if isinstance(value, (torch.dtype, str)):
        return f"using {name} = {_TYPES[value] if isinstance(value, torch.dtype) else f'struct {value}'};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


@cache
def _files() -> dict[bytes, bytes]:
    return {file.name.encode(): file.read_bytes() for file in sorted(SOURCES.glob("*.cu*"))}


def compile_cubin(variant: Variant, arch: int) -> bytes:
    """Compile without the cache. This needs no GPU."""
    if not (status := probe_nvrtc()).available:
        raise BrokenBackendError(str(status))
    from cuda.bindings import nvrtc

    target = "90a" if arch == 90 else arch  # with wgmma
    files, options = _files(), [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{target}")]
    if tuple(nvrtc.nvrtcVersion()[1:]) >= (12, 9):
        options.append(b"--no-cache")  # NVRTC's own cache would start the driver
    source = variant.source().encode()
    _, program = nvrtc.nvrtcCreateProgram(source, b"variant.cu", len(files), list(files.values()), list(files))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BrokenBackendError(
                f"NVRTC could not compile {variant.name} for sm_{arch}: {log[:-1].decode(errors='replace').strip()} "
                "(use a torch wheel whose CUDA version supports this GPU)"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opreg" / "cuda"


def cubin(variant: Variant, arch: int) -> bytes:
    """The variant's cubin, from the disk cache if a sound copy is there.

    An entry is a checksum and then the cubin. The checksum covers the entry's key too, so a truncated file and one
    made for anything else are both rebuilt. Entries appear by rename, so processes share the folder without locks.
    """
    key = hashlib.sha256(repr((variant.source(), arch, OPTIONS, torch.version.cuda)).encode())
    for text in _files().values():
        key.update(text)
    path = cache_folder() / f"{variant.name}-{key.hexdigest()[:32]}.cubin"

    def checksum(binary: bytes) -> bytes:
        return hashlib.sha256(key.digest() + binary).digest()

    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == checksum(entry[32:]):
            return entry[32:]
    binary = compile_cubin(variant, arch)
    with suppress(OSError):  # a folder that cannot be written costs only time
        _store(path, checksum(binary) + binary)
    return binary


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(entry)
    os.replace(file.name, path)
    # Every upgrade leaves its entries behind, so the oldest half goes when there are too many.
    if len(os.listdir(path.parent)) > MAX_CACHED_FILES:
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[: MAX_CACHED_FILES // 2]:
            old.unlink(missing_ok=True)
