import random

import torch

from opreg.dispatch.overlap import Footprint

MEMORY = torch.zeros(512, dtype=torch.uint8)


def random_view(rng):
    dtype = rng.choice([torch.float16, torch.float32])
    shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    return MEMORY.view(dtype).as_strided(shape, [rng.randint(0, 9) for _ in shape], rng.randint(0, 20))


def byte_list(view):
    starts = torch.arange(256).as_strided(view.shape, view.stride(), view.storage_offset()) * view.element_size()
    return [start + i for start in starts.flatten().tolist() for i in range(view.element_size())]


def test_verdicts_equal_those_from_listing_every_byte():
    rng, verdicts = random.Random(0), set()
    for _ in range(3000):
        a, b = random_view(rng), random_view(rng)
        shared = Footprint.of(a).overlaps(Footprint.of(b), b.data_ptr() - a.data_ptr())
        assert shared == bool(set(byte_list(a)) & set(byte_list(b)))
        repeats = Footprint.of(a).overlaps_itself()
        assert repeats == (len(set(byte_list(a))) < len(byte_list(a)))
        verdicts.add((shared, repeats))
    assert len(verdicts) == 4


def test_real_views_of_any_size_are_decided():
    fused = torch.empty(64, 2**20, 48, 128, device="meta")
    q, k = Footprint.of(fused[:, :, :32]), Footprint.of(fused[:, :, 32:40].transpose(1, 2))
    assert q.overlaps(k, 32 * 128 * 4) is False
    assert q.overlaps(k, 31 * 128 * 4) is True
    assert q.overlaps_itself() is False
