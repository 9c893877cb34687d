"""Hardware that few machines have: MIG slices, several GPUs and AMD's GPUs. Most of it is mocked."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opreg
from opreg import accelerator, torch_private
from opreg.accelerator import Accelerator, Gpu
from opreg.core import catalog
from opreg.core.call import Call
from opreg.kernels import cuda, driver, nvrtc, replay
from tests.compile_ahead import spy

H100 = Gpu(90, 132, 232448)
# Rows for which an H100 has clusters of 2, 4 and 8 blocks, in each kernel that has clusters.
WIDTHS = (8192, 16384, 32768, 65536, 131072, 262144)
ROW_OPS = {
    "rms_norm": lambda x: (x, x[0]),
    "softmax": lambda x: (x,),
    "cross_entropy": lambda x: (x, torch.arange(len(x), device=x.device)),
}


@pytest.fixture
def nvidia(gpu):
    if not opreg.get_accelerator().is_nvidia:
        pytest.skip("needs an NVIDIA GPU")
    return gpu


@pytest.fixture
def fresh_plans():
    """No plan that was made for a pretended machine outlives its test."""
    catalog.forget_plans()
    cuda.gpu_of.cache_clear()
    yield
    catalog.forget_plans()
    cuda.gpu_of.cache_clear()


def check_against_float64(name, x, backend):
    """Runs the op twice, since the second call takes the stored plan, and compares its result and gradient."""

    def outcome(x, backend):
        x = x.detach().requires_grad_()
        y = opreg.get_op(name, backend=backend)(*ROW_OPS[name](x))
        incoming = torch.linspace(1, 2, y.numel(), dtype=y.dtype, device=y.device).view_as(y)
        return y, *torch.autograd.grad(y, x, incoming)

    expected = outcome(x.double(), "torch")
    for _ in range(2):
        for got, wanted in zip(outcome(x, backend), expected, strict=True):
            assert got.device == x.device
            assert (got - wanted).abs().max() <= 1e-5 * wanted.abs().max()


# MIG slices and small cards


@pytest.fixture(scope="module")
def wide_calls():
    """Forward and backward calls on wide rows, for the cuda backend."""
    calls, ops = [], [op for op in catalog.OPS.values() if op.family in ("norm", "softmax", "loss")]
    for op in ops:
        op.entry(None).register("wide")(spy(calls))
    for name, arguments in ROW_OPS.items():
        for width in WIDTHS:
            x = torch.zeros(2, width, dtype=torch.bfloat16, requires_grad=True)
            opreg.get_op(name, backend="wide")(*arguments(x)).sum().backward()
    for width in WIDTHS:  # with a bias, softmax keeps its rows in registers
        x = torch.zeros(2, width, dtype=torch.bfloat16, requires_grad=True)
        opreg.get_op("softmax", backend="wide")(x, bias=x[0]).sum().backward()
    for op in ops:
        op.entry(None).unregister("wide")
    return calls


@pytest.mark.parametrize(("limit", "largest"), [(8, 8), (7, 4), (4, 4), (3, 2), (1, 1)])
def test_every_kernel_keeps_its_clusters_within_the_limit(wide_calls, limit, largest):
    clusters = {}
    for call in wide_calls:
        for launch in call.op.kernel("cuda").body.prepare.schedule(call.problem, H100._replace(cluster_limit=limit)):
            clusters[launch.kernel] = max(launch.cluster, clusters.get(launch.kernel, 1))
    clustered = {"norm_forward", "norm_backward", "softmax_forward", "softmax_backward", "loss_forward"}
    clustered |= {"softmax_staged_forward", "softmax_staged_backward"} if largest > 1 else set()
    assert {clusters[kernel] for kernel in clustered} == {largest} == {max(clusters.values())}


@pytest.mark.parametrize(("arch", "answer", "largest"), [(90, 8, 8), (90, 16, 8), (120, 6, 4), (90, 0, 1), (89, 8, 1)])
def test_the_cluster_limit_comes_from_the_driver(arch, answer, largest, fresh_plans, monkeypatch, tmp_path):
    bindings = pytest.importorskip("cuda.bindings.driver")
    if not (status := accelerator.probe_nvrtc()).available or arch // 10 * 10 not in nvrtc.supported_archs():
        pytest.skip(status.reason or f"this NVRTC does not know sm_{arch}")
    questions = []

    def load_function(cubin, name, device, shared_bytes):
        assert cubin.startswith(b"\x7fELF") and f".text.{name}\0".encode() in cubin
        assert (device, shared_bytes) == (1, H100.shared_bytes)
        return ctypes.c_void_p.from_param(2**40)

    # A C function, so that the arguments are converted as they are for the driver.
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_void_p, ctypes.c_void_p)
    def occupancy(size, function, address):
        config = bindings.CUlaunchConfig(_ptr=address)
        shape = config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ
        questions.append((function, shape, config.sharedMemBytes, int(config.hStream), config.numAttrs))
        size[0] = answer
        return 0

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cuda, "get_accelerator", lambda device: SimpleNamespace(gpu=H100._replace(arch=arch)))
    monkeypatch.setattr(driver, "load_function", load_function)
    monkeypatch.setattr(driver, "library", lambda: SimpleNamespace(cuOccupancyMaxPotentialClusterSize=occupancy))
    for name in ROW_OPS:
        assert catalog.find(name).kernel("cuda").body.prepare.gpu_of(torch.device("cuda", 1)).max_cluster == largest
    assert questions == ([(2**40, (8, 1, 1, 1024, 1, 1), H100.shared_bytes, 0, 0)] if arch >= 90 else [])


def test_a_whole_gpu_has_clusters_of_eight_even_if_first_asked_during_a_capture(nvidia, fresh_plans):
    facts = opreg.get_accelerator(nvidia).gpu
    if facts.arch < 90 or facts.multiprocessors < 100:
        pytest.skip("needs a large GPU, Hopper or later")
    x, graph = torch.randn(2, 131072, device=nvidia), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = opreg.get_op("softmax", backend="cuda")(x)
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1), rtol=1e-5, atol=0)
    assert cuda.gpu_of(x.device) == facts and facts.max_cluster == 8


@pytest.mark.parametrize("limit", [1, 2, 4])
@pytest.mark.parametrize("name", ROW_OPS)
def test_wide_rows_are_right_with_small_clusters(name, limit, nvidia, fresh_plans, monkeypatch):
    ask = driver.max_cluster_size
    monkeypatch.setattr(driver, "max_cluster_size", lambda *args: min(limit, ask(*args)))
    for width in (8192, 32768, 131072):
        check_against_float64(name, torch.randn(3, width, device=nvidia), "cuda")


# Several GPUs


def test_devices_can_appear_and_vanish_until_cuda_starts(monkeypatch):
    second = Accelerator(torch.device("cuda", 1))
    for count in (1, 2, 0, 2):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        assert ("no device cuda:1" in second.status("triton").reason) == (count < 2)
        assert (opreg.get_accelerator().device.type == "cuda") == (count > 0)


def test_hiding_the_gpus_after_listing_the_backends_leaves_the_cpu(nvidia, python):
    code = """
        import os, opreg
        assert opreg.get_accelerator().backends()["cuda"].available
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(opreg.get_accelerator().device, opreg.get_accelerator("cuda:0").status("cuda").reason)
    """
    assert python(code) == "cpu there is no device cuda:0\n"


@pytest.fixture
def two_gpus(monkeypatch, fresh_plans):
    """Pretends that there are two GPUs, and only keeps track of which one is current."""
    machine = SimpleNamespace(current=0, switches=0)

    class Switch(torch.cuda.device):
        def __enter__(self):
            self.before, machine.current = machine.current, self.idx
            machine.switches += 1

        def __exit__(self, *error):
            machine.current = self.before

    monkeypatch.setattr(replay, "gpu_count", lambda: 2)
    monkeypatch.setattr(torch_private, "current_device", lambda: machine.current)
    monkeypatch.setattr(torch.cuda, "device", Switch)
    return machine


def test_is_capturing_asks_the_given_device(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: two_gpus.current == 1)
    for two_gpus.current in (0, 1):
        assert accelerator.is_capturing(torch.device("cuda", 1))
        assert not accelerator.is_capturing(torch.device("cuda", 0))
        assert not accelerator.is_capturing(torch.device("cpu"))


def test_a_plan_loads_allocates_and_launches_on_its_tensors_device(two_gpus, monkeypatch):
    events = []

    def note(event):
        events.append((event, two_gpus.current))

    def allocate(shape, strides, dtype):
        note("allocate")
        return torch.empty_strided(shape, strides, dtype=dtype)

    def emit(code, device, values):
        note("load")
        code.add("$note('launch')", note=note)

    monkeypatch.setattr(torch_private, "empty_strided_cuda", allocate)
    op = catalog.find("gelu_new")
    call = Call(op, op.positional(torch.zeros(4, 8)))
    call.device = torch.device("cuda", 1)
    launch = SimpleNamespace(blocks=1, emit=emit)
    run = replay.Replay(lambda problem, gpu: [launch], gpu_of=lambda device: H100)(call)
    assert (events, two_gpus.current) == ([("load", 1)], 0)

    for current, switches in ((0, 1), (1, 0)):
        events.clear()
        two_gpus.current, two_gpus.switches = current, 0
        assert run(*call.args).shape == (4, 8)
        assert events == [("allocate", 1), ("launch", 1)]
        assert (two_gpus.current, two_gpus.switches) == (current, switches)


@pytest.mark.parametrize("kernel", ["cuda", "triton"])
def test_real_kernels_run_when_another_gpu_seems_current(kernel, nvidia, two_gpus):
    two_gpus.current = other = nvidia.index + 1
    x = torch.randn(3, 1000, device=nvidia)
    check_against_float64("rms_norm", x, kernel)
    two_gpus.switches = 0
    check_against_float64("rms_norm", x, kernel)
    assert two_gpus.switches >= 4 and two_gpus.current == other  # two forwards and two backwards


@pytest.mark.parametrize("name", ROW_OPS)
def test_tensors_on_a_second_gpu(name, backend, gpu):
    if accelerator.gpu_count() < 2:
        pytest.skip("needs two GPUs")
    for current, index in ((0, 1), (1, 1), (1, 0), (0, 0)):
        with torch.cuda.device(current):
            check_against_float64(name, torch.randn(3, 1000, device=f"cuda:{index}"), backend)
            assert torch.cuda.current_device() == current


# AMD


def test_an_amd_gpu_is_named_without_its_features(monkeypatch):
    facts = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304, shared_memory_per_block=99)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    assert Accelerator(torch.device("cuda", 0)).gpu == Gpu(0, 304, 99, amd_arch="gfx942")


def test_tf32_is_asked_only_of_gpus_that_take_it_and_a_failed_build_says_why(python):
    pytest.importorskip("triton")
    code = """
        import functools, torch
        torch.version.hip = "7.0"
        from compile_ahead import GPUS, catalog, compile_for, triton_target
        from opreg.core.call import Call
        from opreg.kernels import triton
        from opreg.backends.triton import matmul
        from opreg.errors import BrokenBackendError

        op, a = catalog.find("matmul"), torch.zeros(16, 16)
        problem = Call(op, op.positional(a, a)).problem
        matmul.allows_tf32 = lambda x: True
        launches = {target: matmul.schedule(problem, gpu)[0] for target, gpu in GPUS.items()}
        for target in ("gfx90a", "gfx942", "gfx950", "gfx1100"):
            assert compile_for("triton", launches[target].variant(), target).startswith(b"\\x7fELF")
        print([target for target, launch in launches.items() if launch.constants["PRECISION"] == "tf32"])

        triton.Variant.compile = functools.partialmethod(triton.Variant.compile, triton_target("gfx90a"))
        try:
            triton._load(launches["gfx942"].variant(), 0)
        except BrokenBackendError as error:
            print(error)
    """
    tests = str(Path(__file__).parent)
    with_tf32, error = python(code, PYTHONPATH=tests, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="").splitlines()
    assert with_tf32 == "[75, 80, 90, 100, 'gfx942']"
    assert "could not build matmul_tiles" in error and "input_precision must be one of" in error
    assert "def " not in error
