"""Packed and paged attention: bad indices, graphs that outlive their lengths, and the forms of the fallback."""

import gc
from functools import partial
from pathlib import Path

import pytest
import torch

import opreg
from opreg.accelerator import triton_interprets
from opreg.backends.torch import varlen
from opreg.core.catalog import find
from opreg.problems.varlen import Indexed
from opreg.testing import Cell, assert_close
from opreg.testing.compare import assert_same_bits
from opreg.testing.memory import peak_bytes
from opreg.testing.samples import Make, map_tensors, packed, paged, record_of, tensors_in
from opreg.testing.samples.varlen import boundaries, indices
from opreg.testing.values import values

PACKED, PAGED, WRITE = "packed_attention", "paged_attention", "write_kv_cache"
FAR = 2**32 + 1  # which is a good index in its low 32 bits


def get(name, backend):
    if not find(name).has_kernel(backend):
        pytest.skip(f"{name} has no {backend} kernel")
    return opreg.get_op(name, backend)


def good_call(name, make, **changes):
    """Two sequences in 6 tokens, and a cache of 4 pages of 8 rows."""
    q, k, v = make.normal(6, 4, 64), make.normal(6, 2, 64), make.normal(6, 2, 64)
    caches = {"k_cache": make.normal(4, 8, 2, 64), "v_cache": make.normal(4, 8, 2, 64)}
    tensors, lists = {
        PACKED: ({"q": q, "k": k, "v": v}, {"cu_seqlens": [0, 2, 6], "cu_seqlens_k": [0, 3, 6]}),
        PAGED: (
            {"q": q, **caches},
            {"cu_seqlens": [0, 2, 6], "lengths": [9, 4], "starts": [0, 0], "block_table": [[3, 1], [0, -1]]},
        ),
        WRITE: ({"k": k, "v": v, **caches}, {"slots": [0, 31, -1, 8, 9, 10]}),
    }[name]
    return tensors | {key: indices(make, value, torch.int64) for key, value in (lists | changes).items()}


BAD = [
    (PACKED, "cu_seqlens", [0, 2, 7], "lie between 0 and the number of tokens, but cu_seqlens[2] is 7"),
    (PACKED, "cu_seqlens", [-900, 2, 6], "cu_seqlens[0] is -900"),
    (PACKED, "cu_seqlens", [0, 5, 3], "never decrease, but cu_seqlens[2] is 3"),
    (PACKED, "cu_seqlens_k", [0, FAR, 6], f"cu_seqlens_k[1] is {FAR}"),
    (PAGED, "cu_seqlens", [0, 900, 6], "cu_seqlens[1] is 900"),
    (PAGED, "lengths", [17, 4], "lengths[0] is 17"),
    (PAGED, "lengths", [9, -1], "lengths[1] is -1"),
    (PAGED, "lengths", [9, 9], "block_table[1, 1] is -1"),
    (PAGED, "starts", [0, -3], "starts must not be negative"),
    (PAGED, "block_table", [[3, 4], [0, 0]], "name a page of the cache wherever keys are read"),
    (PAGED, "block_table", [[FAR, 1], [0, 0]], f"block_table[0, 0] is {FAR}"),
    (WRITE, "slots", [0, 32, 1, 2, 3, 4], "slots[1] is 32"),
    (WRITE, "slots", [0, FAR, 5, 2, 3, 4], f"slots[1] is {FAR}"),
]
each_bad_call = pytest.mark.parametrize(("name", "key", "bad", "message"), BAD, ids=[row[3] for row in BAD])


@each_bad_call
def test_a_bad_index_is_an_error_on_a_cpu_and_nothing_is_written(name, key, bad, message):
    make, op = Make(torch.device("cpu"), torch.float32), opreg.get_op(name)
    op(**good_call(name, make))  # a stored plan must not let it through
    arguments = good_call(name, make, **{key: bad})
    before = map_tensors(torch.clone, arguments)
    with pytest.raises(ValueError, match=f"^{name}: ") as error:
        op(**arguments)
    assert message in str(error.value)
    assert_same_bits(tensors_in(arguments), tensors_in(before), "a refused call wrote")


@pytest.mark.parametrize(("name", "key", "bad", "message"), [BAD[2], BAD[7]])
def test_a_bad_index_is_an_error_when_traced(name, key, bad, message):
    arguments = good_call(name, Make(torch.device("cpu"), torch.float32), **{key: bad})
    with pytest.raises(RuntimeError, match=f"{name}: .* must"):
        torch.compile(opreg.get_op(name, "torch"), fullgraph=True, backend="eager")(**arguments)


@pytest.mark.parametrize("row", [2, 5, 10, 11])
def test_a_bad_index_asserts_on_a_gpu(gpu, backend, python, row):
    get(BAD[row][0], backend)
    code = f"""
        import torch, test_varlen as test
        name, key, bad, _ = test.BAD[{row}]
        test.get(name, "{backend}")(**test.good_call(name, test.Make(torch.device("cuda"), torch.half), **{{key: bad}}))
        torch.cuda.synchronize()
    """
    output = python(code, check=False, PYTHONPATH=str(Path(__file__).parent))
    assert "device-side assert" in output and "Invalid __global__" not in output  # the latter is compute-sanitizer's


@each_bad_call
def test_triton_stays_inside_its_tensors_even_without_its_asserts(name, key, bad, message, monkeypatch):
    if not (triton_interprets() and opreg.get_accelerator().status("triton").available):
        pytest.skip("needs Triton's interpreter, which skips asserts")
    monkeypatch.setattr(Indexed, "check_values", lambda self: None)
    margin, memories = 1 << 17, []

    def among_nans(x):
        if x.is_floating_point():
            memories.append(x.new_full((x.numel() + 2 * margin,), torch.nan))
            return memories[-1][margin:-margin].view(x.shape).copy_(x)
        return x

    arguments = map_tensors(among_nans, good_call(name, Make(torch.device("cpu"), torch.float32), **{key: bad}))
    monkeypatch.setattr(torch, "empty_strided", lambda shape, strides, **kind: among_nans(torch.zeros(shape, **kind)))
    result = opreg.get_op(name, "triton")(**arguments)
    assert result is None or not result.isnan().any()
    assert all(memory[:margin].isnan().all() and memory[-margin:].isnan().all() for memory in memories)


@pytest.mark.parametrize("key", ["k", "k_cache"])
def test_a_write_takes_a_storage_that_starts_at_any_address(key):
    arguments = good_call(WRITE, Make(torch.device("cpu"), torch.float32))
    expected, x = map_tensors(torch.clone, arguments), arguments[key]
    arguments[key] = torch.from_numpy(torch.empty(x.numel() + 1).numpy()[1:]).view(x.shape).copy_(x)
    for each in (arguments, expected):
        opreg.get_op(WRITE)(**each)
    assert_same_bits(tensors_in(arguments), tensors_in(expected), "the address changed the write")


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(("name", "sample"), [(name, key) for name in (PACKED, PAGED) for key in record_of(name).quick])
def test_both_forms_of_the_fallback_follow_the_formula(name, sample, on_host, monkeypatch):
    monkeypatch.setattr(varlen, "reads_on_host", lambda problem, masked_elements: on_host)
    monkeypatch.setattr(varlen, "MOST_SCORES", 1000)  # several blocks to a sequence
    Cell(values, name, "torch", torch.float32, sample).run()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_fallback_holds_no_more_than_its_sequences_need(compiled):
    make, cpu = Make(torch.device("cpu"), torch.bfloat16), torch.device("cpu")
    op = torch.compile(opreg.ops.packed_attention, backend="aot_eager", dynamic=True, disable=not compiled)

    def peak(lengths):
        q = make.normal(sum(lengths), 2, 8).requires_grad_()
        attend = partial(op, q, q, q, boundaries(make, lengths), window=64)
        return peak_bytes(lambda: attend().sum().backward(), cpu)

    assert peak([128] * 8) < 5 * peak([128] * 2)
    assert peak([1024]) < 5 * peak([256])


def test_a_nan_stays_in_its_sequence(backend, device):
    make = Make(device, torch.bfloat16)
    if backend == "torch" and device.type == "cuda":
        pytest.skip("small calls take the masked form")
    q, k, v, grad = (make.normal(40, 2, 64) for _ in range(4))
    op, ends, outcomes = get(PACKED, backend), boundaries(make, [11, 9, 20]), []
    for _ in range(2):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        with opreg.use_backend(f"{backend},auto"):
            gradients = torch.autograd.grad(opreg.ops.packed_attention(*leaves, ends), leaves, grad)
        outcomes.append([torch.cat((x[:11], x[20:])) for x in (op(q, k, v, ends), *gradients)])
        q[11:20] = k[11:20] = v[11:20] = grad[11:20] = torch.nan
    assert_same_bits(*outcomes, "the other sequences")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_chunks_of_a_prompt_and_decoding_agree_with_one_packed_call(backend, device, dtype):
    make, lengths = Make(device, torch.bfloat16), [21, 9]
    q, (k, v) = make.normal(30, 4, 64), make.normal(2, 30, 2, 64, dtype=dtype).bfloat16()
    k_cache, v_cache = torch.full((2, 6, 8, 2, 64), torch.nan, device=device).to(dtype)
    table, found = indices(make, [[4, 0, 3], [5, 2, -1]]), torch.empty_like(q)
    position = torch.cat([torch.arange(length, device=device) for length in lengths])
    sequence = indices(make, [0] * 21 + [1] * 9)
    for done, until in [([0, 0], [13, 8]), ([13, 8], [20, 8]), ([20, 8], [21, 9])]:
        until = indices(make, until)
        new = (position >= indices(make, done)[sequence]) & (position < until[sequence])
        slots = table[sequence, position // 8] * 8 + position % 8
        ends = boundaries(make, (until - indices(make, done)).tolist())
        with opreg.use_backend(f"{backend},auto"):
            opreg.ops.write_kv_cache(k, v, k_cache, v_cache, slots.where(new, -1))
            found[new] = opreg.ops.paged_attention(q[new], k_cache, v_cache, until, table, cu_seqlens=ends, window=12)
    assert_close(
        [found], [packed.reference(q.double(), k.double(), v.double(), boundaries(make, lengths), window=12)], q.dtype
    )


def test_huge_scores_pick_one_value(backend, device):
    """Scores of 10^9 are rounded by more than the range of float16's exponents, so the maximum must cancel exactly."""
    make = Make(device, torch.float16)
    (q, k), v, ends = 9000 * make.normal(2, 150, 2, 64), make.normal(150, 2, 64), boundaries(make, [141, 9])
    expected = packed.reference(q.double(), k.double(), v.double(), ends, scale=3.3)
    assert_close([get(PACKED, backend)(q, k, v, ends, scale=3.3)], [expected], q.dtype)


@pytest.mark.parametrize("magnitude", [2.0**-60, 2.0**18])
def test_an_fp8_cache_takes_queries_beyond_the_range_of_float16(backend, device, magnitude):
    make = Make(device, torch.bfloat16)
    q, (k, v) = magnitude * make.normal(2, 4, 64), make.normal(2, 2, 70, 1, 64, dtype=torch.float8_e4m3fn)
    lengths, scale = indices(make, [70, 9]), 0.125 / magnitude
    expected = paged.reference(q.double(), k.double(), v.double(), lengths, scale=scale)
    assert_close([get(PAGED, backend)(q, k, v, lengths, scale=scale)], [expected], q.dtype)


def test_a_cache_of_no_pages_gives_zeros(backend, device):
    make = Make(device, torch.bfloat16)
    arguments = good_call(PAGED, make, lengths=[0, 0])
    arguments |= {name: arguments[name][:0] for name in ("k_cache", "v_cache")}
    with opreg.use_backend(f"{backend},auto"):
        assert not opreg.ops.paged_attention(**arguments).any()


def test_one_graph_serves_any_lengths(gpu, backend):
    make = Make(gpu, torch.bfloat16)
    q, k, v = (make.normal(600, heads, 64).requires_grad_() for heads in (4, 2, 2))
    grad, ends, lengths = make.normal(600, 4, 64), boundaries(make, [1, 1, 1]), indices(make, [1, 1, 1])
    caches, table = make.normal(2, 300, 16, 2, 64), make.integers(300, 3, 200)

    def step(attend, decode, q, k, v, caches):
        out = attend(q, k, v, ends)
        return out, *torch.autograd.grad(out, (q, k, v), grad.to(q.dtype)), decode(q[:3], *caches, lengths, table)

    torch.autograd.grad((q[0] @ q[0].T).sum(), q)  # cuBLAS cannot make each thread's handle during a capture
    gc.collect()  # an earlier test's graph would spoil the capture, if it were freed during it
    with opreg.use_backend(f"{backend},auto"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(opreg.ops.packed_attention, opreg.ops.paged_attention, q, k, v, caches)
    for packing, cached in [([600, 0, 0], [3200, 0, 1]), ([129, 2, 300], [17, 1025, 700])]:
        ends.copy_(boundaries(make, packing))
        lengths.copy_(indices(make, cached))
        graph.replay()
        with opreg.use_backend(f"{backend},auto"):
            again = step(opreg.ops.packed_attention, opreg.ops.paged_attention, q, k, v, caches)
        exact = step(packed.reference, paged.reference, *[x.double() for x in (q, k, v, caches)])
        for replayed, eager, wanted in zip(captured, again, exact):
            assert (replayed - wanted).norm() < 0.01 * wanted.norm()
            assert backend == "torch" or torch.equal(replayed, eager)


@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 8), (4, 8), (12, 8), (3, 1)])
def test_a_graph_with_room_for_long_sequences_keeps_nothing_from_earlier_replays(gpu, batch, kv_heads):
    """The lengths decide whether a sequence is divided among blocks, which then share results in a workspace."""
    make = Make(gpu, torch.bfloat16)
    q, caches = make.normal(batch, 4 * kv_heads, 64), make.normal(2, 300, 16, kv_heads, 64)
    lengths, table = indices(make, [1] * batch), make.integers(300, batch, 1280)
    attend = partial(opreg.ops.paged_attention, q, *caches, lengths, table)
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    for cached in ([20_480, 3, 0, 9000], [20_480, 3, 0, 9000], [100, 260, 1, 0], [7000] * 4):
        q.normal_()
        lengths.copy_(indices(make, (cached * 3)[:batch]))
        graph.replay()
        assert_close([out], [paged.reference(q.double(), *caches.double(), lengths, table)], q.dtype)
        assert_same_bits([out], [attend()], "an eager call")


@pytest.mark.parametrize("shared", [0, 1], ids=["tokens", "heads"])
def test_keys_and_values_may_be_broadcast(gpu, backend, shared):
    """The sequence has whole tiles, which the TMA copies."""
    make, shape = Make(gpu, torch.bfloat16), (400, 2, 64)
    q, grad, ends = make.normal(400, 4, 64), make.normal(400, 4, 64), boundaries(make, [400])
    k, v = (make.normal(*shape).narrow(shared, 0, 1).expand(shape) for _ in range(2))

    def step(attend, *operands):
        leaves = [x.detach().requires_grad_() for x in operands]
        out = attend(*leaves, ends)
        return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))

    with opreg.use_backend(f"{backend},auto"):
        actual = step(opreg.ops.packed_attention, q, k, v)
    exact = step(packed.reference, q.double(), k.double(), v.double())
    for got, wanted in zip(actual, exact):  # with equal keys and values, the gradients of q and k are zero
        assert (got - wanted).norm() < 0.01 * max(wanted.norm(), exact[-1].norm())


@pytest.mark.parametrize("queries", [1, 100])
def test_pages_beyond_2_to_the_32_elements(gpu, backend, queries):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs more free GPU memory")
    make, pages = Make(gpu, torch.bfloat16), 2**32 // (256 * 2 * 128) + 1
    k_cache, v_cache = torch.empty(pages, 2, 256, 2, 64, dtype=torch.bfloat16, device=gpu).unbind(1)
    q, (k, v) = make.normal(queries, 4, 64), make.normal(2, 200, 2, 64)
    ends, table = boundaries(make, [queries]), indices(make, [[pages - 1]])
    with opreg.use_backend(f"{backend},auto"):
        opreg.ops.write_kv_cache(k, v, k_cache, v_cache, (pages - 1) * 256 + torch.arange(200, device=gpu))
        out = opreg.ops.paged_attention(q, k_cache, v_cache, indices(make, [200]), table, cu_seqlens=ends)
    assert torch.equal(k_cache[-1, :200], k) and torch.equal(v_cache[-1, :200], v)
    assert_close([out], [packed.reference(q.double(), k.double(), v.double(), ends, boundaries(make, [200]))], q.dtype)


@pytest.mark.thorough
def test_a_compiled_write_does_not_copy_the_cache(device):
    make = Make(device, torch.bfloat16)
    (k, v), cache, slots = make.normal(2, 3, 2, 64), make.normal(2, 512, 16, 2, 64), indices(make, [7, -1, 900])
    k_cache, v_cache = (x.clone() for x in cache)
    write = torch.compile(opreg.ops.write_kv_cache, fullgraph=True)
    assert peak_bytes(partial(write, k, v, k_cache, v_cache, slots), device) < k_cache.nbytes // 16
    paged.write_reference(k, v, *cache, slots)
    assert_same_bits([k_cache, v_cache], list(cache), "the caches")
