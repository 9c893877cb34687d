"""What is particular to `sample`: its distribution, and the ways that its kernels take. The matrix covers the rest."""

import itertools

import pytest
import torch

import opreg
from opreg.accelerator import Gpu
from opreg.backends.cuda import sampling as cuda_sampling
from opreg.problems import sampling as problems
from opreg.testing.samples import Make
from opreg.testing.samples.sampling import peaked

fallback = opreg.get_op("sample", backend="torch")

# As temperature, top_k, top_p and min_p. A shortlist serves a k of up to 256, and a radix select any larger one.
OPTIONS = [
    (0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0, 1, 0.05), (1, 50, 0.9, 0), (1.5, 0, 0.9, 0), (1, 3000, 0.95, 1e-3),
    (1, 1, 1, 0), (2, 256, 0.9, 0), (2, 257, 1, 0), (0.5, 0, 0.5, 0.01), (1, 0, 0, 0), (1, 0, 0.9999, 0), (1, 0, 1, 1),
    (1e30, 0, 0.5, 0),
]  # fmt: skip
# Each size of cluster, rows off a 16-byte boundary, and more vectors than a thread has maxima for.
SIZES = {
    1000: torch.float16, 9001: torch.float32, 20_000: torch.bfloat16, 50_257: torch.bfloat16, 262_144: torch.float32,
    1_100_003: torch.float16,
}  # fmt: skip
ROWS = {
    "peaked": lambda make, shape: peaked(make, *shape),
    "flat": lambda make, shape: make.normal(*shape),
    "negative": lambda make, shape: make.normal(*shape) - 50,
    "ties": lambda make, shape: (2 * make.normal(*shape)).round(),
    "signed-zeros": lambda make, shape: 0 * make.normal(*shape),
    "sorted": lambda make, shape: 3 * make.normal(*shape).sort(descending=True).values,
    "few-allowed": lambda make, shape: make.normal(*shape).where(make.uniform(*shape) < 9 / shape[1], -torch.inf),
    "nan": lambda make, shape: make.normal(*shape).log(),
    "infinite": lambda make, shape: make.normal(*shape).where(make.uniform(*shape) > 3 / shape[1], torch.inf),
}


def mixed_batch(make, rows, classes, options=OPTIONS):
    temperature, top_k, top_p, min_p = (torch.tensor(column, device=make.device) for column in zip(*options))
    logits, uniform = ROWS[rows](make, (len(options), classes)), make.uniform(len(options), dtype=torch.float32)
    return dict(logits=logits, uniform=uniform, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)


@pytest.fixture
def kernel(backend):
    if backend == "torch":
        pytest.skip("the kernels are held against the fallback")
    return opreg.get_op("sample", backend=backend)


@pytest.mark.parametrize(
    "backend", ["cuda", pytest.param("triton", marks=pytest.mark.thorough), "torch"], indirect=True
)
def test_sample_has_the_distribution_of_transformers_filters(backend, device):
    transformers = pytest.importorskip("transformers")
    logits = 2 * torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    draws = 100 if backend == "triton" and device.type == "cpu" else 4000  # the interpreter is slow
    filters = [
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.1),
    ]
    expected = transformers.LogitsProcessorList(filters)(None, logits).softmax(1)[0]
    evenly = (torch.arange(draws, device=device) + 0.5) / draws
    drawn = opreg.get_op("sample", backend=backend)(
        logits.to(device).expand(draws, -1), evenly, temperature=1.3, top_k=20, top_p=0.9, min_p=0.1
    )
    found = drawn.cpu().bincount(minlength=50) / draws
    assert torch.equal(found > 0, expected > 0) and (found - expected).abs().max() < 1.1 / draws


def test_sample_inverts_a_long_tail_to_the_precision_of_its_uniforms(backend, device):
    make, draws = Make(device, torch.float32), 2000 if device.type == "cuda" else 6
    logits = 2 * make.normal(1, 128_256)
    logits[0, 70_000] = 20  # each of the others has about 2^-29 of its probability, and together they have 0.2%
    cumulative = torch.cat((logits.new_zeros(1), logits[0].double().softmax(0).cumsum(0)))
    uniform = make.uniform(draws) * cumulative[70_000].float()
    drawn = opreg.get_op("sample", backend=backend)(logits.expand(draws, -1), uniform)
    assert (cumulative[drawn] - 2**-24 <= uniform).all() and (uniform < cumulative[drawn + 1] + 2**-24).all()
    assert drawn.unique().numel() > draws // 2


@pytest.mark.parametrize("rows", ROWS)
def test_sample_kernels_draw_the_fallbacks_token(rows, kernel, device):
    on_gpu = device.type == "cuda"
    for classes, dtype in SIZES.items() if on_gpu else [(5001, torch.bfloat16)]:
        arguments = mixed_batch(Make(device, dtype), rows, classes, OPTIONS if on_gpu else OPTIONS[:6])
        assert torch.equal(kernel(**arguments), fallback(**arguments)), (classes, dtype)


@pytest.mark.parametrize("rows", ["peaked", "flat"])
def test_sample_draws_the_same_token_in_a_batch_of_any_size(rows, kernel, gpu):
    arguments = mixed_batch(Make(gpu, torch.bfloat16), rows, 151_936, OPTIONS * 20)
    expected = fallback(**arguments)
    for count in (1, 14, 20, 60, 300):
        assert torch.equal(kernel(**{name: x[:count] for name, x in arguments.items()}), expected[:count])


def test_sample_treats_a_number_as_a_tensor_of_it(backend, device):
    op, arguments = opreg.get_op("sample", backend=backend), mixed_batch(Make(device, torch.float32), "flat", 300)
    for row, (token, options) in enumerate(zip(op(**arguments), OPTIONS)):
        numbers = dict(zip(("temperature", "top_k", "top_p", "min_p"), options))
        assert op(arguments["logits"][row, None], arguments["uniform"][row, None], **numbers) == token


@pytest.mark.parametrize(
    "name, outside, nearest",
    [("temperature", -1.0, 0.0), ("top_k", -5, 0), ("top_k", 1 << 40, 0), ("top_p", -1.0, 0.0), ("top_p", 2.0, 1.0),
     ("min_p", -1.0, 0.0), ("min_p", 2.0, 1.0), ("uniform", -1.0, 0.0), ("uniform", 2.0, 1.0)],
)  # fmt: skip
def test_sample_holds_a_tensors_value_to_its_range(name, outside, nearest, backend, device):
    op, make = opreg.get_op("sample", backend=backend), Make(device, torch.float32)
    arguments = {"logits": make.normal(3, 300), "uniform": make.uniform(3)}
    drawn = [op(**arguments | {name: torch.full((3,), value, device=device)}) for value in (outside, nearest)]
    assert torch.equal(*drawn)


@pytest.mark.parametrize("preference", ["auto", "torch"])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}], ids=["plain", "p", "k-and-p"])
def test_a_real_vocabulary_compiles(preference, options, device):
    make = Make(device, torch.bfloat16)
    logits, uniform = peaked(make, 32, 32_001), make.uniform(32, dtype=torch.float32)
    torch.compiler.reset()
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    with opreg.use_backend(preference):
        tokens = torch.compile(opreg.ops.sample, fullgraph=True, backend=compiler)(logits, uniform, **options)
    assert torch.equal(tokens, fallback(logits, uniform, **options))


def test_sample_compiles_only_for_a_new_size_of_cluster():
    variants = set()
    for rows, classes, options in itertools.product((1, 9, 20, 50, 300), (32_000, 128_256, 262_144), OPTIONS):
        logits = torch.empty(1, classes, dtype=torch.bfloat16).expand(rows, -1)
        problem = problems.sample(logits, torch.empty(rows), *options)
        variants |= {launch.variant() for launch in cuda_sampling.schedule(problem, Gpu(90, 132, 232448))}
    assert len(variants) <= 4


def test_sample_takes_a_smaller_cluster_on_a_card_with_little_shared_memory():
    problem = problems.sample(torch.empty(1, 128_256), torch.empty(1), 1.0, 0, 1.0, 0.0)
    for gpu in (Gpu(120, 170, 99 << 10), Gpu(75, 40, 64 << 10)):
        assert all(launch.shared_bytes < gpu.shared_bytes for launch in cuda_sampling.schedule(problem, gpu))
