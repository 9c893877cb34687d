"""Nothing that goes wrong in a capture outlasts the call, and other threads work on meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generating import EVERYTHING, IDS, PAGED, assert_same, check, generate, meddle_with, pair
from test_patch import transformers

from opreg.accelerator import is_capturing
from opreg.patching.generation import graph, steps

pytestmark = pytest.mark.usefixtures("said")


def in_the_nth_capture(monkeypatch, n, act):
    step, captures = steps.Steps._step, iter(range(1, 10**6))

    def acting(self):
        logits = step(self)
        if next(captures) == n:
            act()
        return logits

    monkeypatch.setattr(steps.Steps, "_step", acting)


@pytest.mark.parametrize("n", [1, 2])
def test_ctrl_c_in_a_capture(n, device, said, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    models, given = pair(device), transformers.DynamicCache()
    in_the_nth_capture(monkeypatch, n, interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(models[0], past_key_values=given)
    assert not is_capturing(device) and torch.rand(2, device=device).isfinite().all()
    assert given.get_seq_length() == IDS.shape[1] + 5 * (n - 1)
    check(*models)
    assert said().endswith(PAGED)


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_later_capture_that_fails(family, device, said, monkeypatch):
    in_the_nth_capture(monkeypatch, 2, lambda: torch.ones(1, device=device).item())
    check(*pair(device, family))
    assert "goes on without a graph" in said()


def test_a_streamer_that_raises(device):
    class Impatient:
        def __init__(self):
            self.left = iter(range(3))

        def put(self, tokens):
            next(self.left)

    caches = []
    for model in pair(device):
        caches.append(transformers.DynamicCache())
        with pytest.raises(StopIteration):
            generate(model, streamer=Impatient(), past_key_values=caches[-1])
    assert_same(*caches)


def test_two_threads_on_one_model(device, said):
    model, stock = pair(device)
    prompts, barrier = [IDS[:2, :5], IDS[:, 2:]], threading.Barrier(2)

    def run(ids):
        barrier.wait()
        return [generate(model, input_ids=ids) for _ in range(10 if device.type == "cuda" else 1)]

    with ThreadPoolExecutor(2) as pool:
        for ids, results in zip(prompts, pool.map(run, prompts)):
            assert_same(results, [generate(stock, input_ids=ids)] * len(results))
    assert all(line.endswith(PAGED) for line in said().splitlines())


def test_another_thread_works_during_a_capture(gpu, said, monkeypatch):
    def work():
        with ThreadPoolExecutor(1) as pool:
            assert 0 < pool.submit(lambda: torch.rand(1 << 24, device=gpu).mean().item()).result() < 1

    in_the_nth_capture(monkeypatch, 1, work)
    check(*pair(gpu))
    assert said().endswith(PAGED)


def test_on_another_stream(gpu, said):
    models, stream = pair(gpu), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        check(*models)
    assert said().endswith(PAGED)


def test_calls_leave_no_memory_behind(gpu, monkeypatch):
    def memory_after(model):
        generate(model, **EVERYTHING)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    model, failing = pair(gpu)[0], meddle_with(pair(gpu), lambda self, x: x + x.max().item())[0]
    memory = [(memory_after(model), memory_after(failing)) for _ in range(6)]
    assert memory[-1][-1][0] <= memory[1][-1][0] and memory[-1][-1][1] <= memory[1][-1][1]
    large = meddle_with([model], lambda self, x: x + x.new_zeros(graph.MOST_IDLE_BYTES // 2)[0])[0]
    generate(large)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < memory[-1][-1][1] + graph.MOST_IDLE_BYTES
