"""The overlap tests, against listing every byte."""

import itertools
import random

import torch

from fusenorm.dispatch.overlap import Footprint, overlap, overlaps_itself


def random_view(storage, rng):
    rank = rng.randint(1, 3)
    shape, strides = ([rng.choice(choices) for _ in range(rank)] for choices in ([1, 2, 3, 4], [0, 1, 2, 3, 5, 8, 12]))
    view = storage.view(rng.choice([torch.int16, torch.int32])).as_strided(shape, strides, rng.randint(0, 12))
    offsets = [sum(i * s for i, s in zip(at, strides, strict=True)) for at in itertools.product(*map(range, shape))]
    return view, [
        view.data_ptr() + offset * view.itemsize + byte for offset in offsets for byte in range(view.itemsize)
    ]


def test_against_listing_every_byte():
    storage, rng, seen = torch.empty(512, dtype=torch.int32), random.Random(0), set()
    for _ in range(3000):
        (a, a_bytes), (b, b_bytes) = random_view(storage, rng), random_view(storage, rng)
        answers = (
            overlaps_itself(Footprint.of(a)),
            overlap(Footprint.of(a), Footprint.of(b), b.data_ptr() - a.data_ptr()),
        )
        assert answers == (len(set(a_bytes)) < len(a_bytes), bool(set(a_bytes) & set(b_bytes)))
        seen.add(answers)
    assert len(seen) == 4
