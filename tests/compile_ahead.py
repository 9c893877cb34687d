"""Compiles the kernels that the ops' samples need, for GPUs that need not be here. Prints how many.

    python tests/compile_ahead.py cuda|triton|rocm [--brief | --thorough]

By default it compiles every kernel once for each target, and every CUDA variant for sm_90. `--brief` compiles one
variant of each kernel, for two of NVIDIA's targets and one of AMD's. `--thorough` compiles every variant, and
every kernel once for more of AMD's GPUs.
"""

import sys
from importlib import import_module

import torch

from opreg.accelerator import Gpu
from opreg.core import catalog
from opreg.core.call import Call
from opreg.dispatch.planning import as_fallback
from opreg.kernels import TorchCall
from opreg.kernels.replay import Replay
from opreg.testing import Cell
from opreg.testing.samples import record_of

GPUS = {75: Gpu(75, 40, 65536), 80: Gpu(80, 108, 166912), 90: Gpu(90, 132, 232448), 100: Gpu(100, 148, 232448)}
MORE_AMD = ["gfx90a", "gfx950", "gfx1100"]
GPUS |= {name: Gpu(0, 304, 65536, amd_arch=name) for name in ("gfx942", *MORE_AMD)}
TARGETS = {"cuda": ("cuda", [75, 80, 90, 100]), "triton": ("triton", [75, 80, 90, 100]), "rocm": ("triton", ["gfx942"])}
LEAST_SHARED_BYTES = {80: 99 << 10}  # sm_86 and sm_89 get the same code as sm_80


def spy(calls):
    """A backend that adds each new kind of call to `calls`, and passes it on to the fallback."""

    def prepare(call):
        calls.append(call)
        return as_fallback(call)

    return catalog.Planner(prepare, fills_outputs=False)


def sample_calls(thorough):
    """The forward and backward calls that the samples make."""
    calls = []
    for op in catalog.OPS.values():
        op.entry(None).register("spy")(spy(calls))
    for name in catalog.public_names():
        record = record_of(name)
        for i, sample in enumerate(["typical", *record.quick, *(record.thorough if thorough else ())]):
            cell = Cell(None, name, "spy", (torch.bfloat16, torch.float16, torch.float32)[i % 3], sample)
            cell.outcome(cell.op, cell.arguments())
            if catalog.find(name).saves_extras:  # its forward has another variant for inference
                with torch.no_grad():
                    cell.op(**cell.arguments())
    # These kernels are called by the GPU backends of token_logprobs, which the spy has replaced.
    for i, dtype in enumerate((torch.bfloat16, torch.float16, torch.float32)):
        chunk = torch.zeros(2, 8, dtype=dtype), torch.zeros(2, dtype=torch.int64), 7, 0, 7, 1.0, i * 5.0 or None, -100
        calls.append(Call(catalog.OPS["_slice_stats"], chunk))
        calls.append(Call(catalog.OPS["_slice_gradients"], (torch.zeros(3, 2), torch.zeros(4, 2), *chunk)))
    return calls


def triton_target(target):
    from triton.backends.compiler import GPUTarget

    if isinstance(target, int):
        return target
    return GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)  # Radeons have waves of 32


def compile_for(backend, variant, target):
    if backend == "cuda":
        return variant.compile(target)
    compiled = variant.compile(triton_target(target))
    assert compiled.metadata.shared <= LEAST_SHARED_BYTES.get(target, GPUS[target].shared_bytes), variant.constants
    return compiled.kernel


def launches(kernel, call, gpu):
    return [step for step in kernel.body.prepare.schedule(call.problem, gpu) if not isinstance(step, TorchCall)]


def main(name, thorough, brief):
    (backend, targets), done, calls = TARGETS[name], set(), sample_calls(thorough)
    if name != "rocm" and brief:
        targets = [80, 90]
    if name == "rocm":
        torch.version.hip = "7.0"  # which Triton's kernels read when they are first imported
        targets = [*targets, *MORE_AMD] if thorough else targets
    for call in calls:
        kernel = call.op.kernel(backend)
        for target in targets if kernel and isinstance(kernel.body.prepare, Replay) else ():
            module = import_module(call.op.kernel_modules[backend])
            if hasattr(module, "why_not") and module.why_not(call.problem, GPUS[target]):
                continue
            for launch in launches(kernel, call, GPUS[target]):
                # NVRTC is quick, so one target gets all of its variants.
                every_variant = (thorough and target not in MORE_AMD) or (
                    (backend, target) == ("cuda", 90) and not brief
                )
                key = launch.variant() if every_variant else (launch.kernel, launch.constants.get("PASS")), target
                if launch.blocks and key not in done:
                    assert compile_for(backend, launch.variant(), target).startswith(b"\x7fELF")
                    done.add(key)
    print(len(done))


if __name__ == "__main__":
    main(sys.argv[1], "--thorough" in sys.argv, "--brief" in sys.argv)
