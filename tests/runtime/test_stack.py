"""Each chunk of frames that CPython maps costs a page fault, so those are counted."""

import functools
import traceback
import types
from collections import OrderedDict

import pytest
import torch
from programs import Block
from torch import nn

import fusenorm
from fusenorm.runtime.stack import LEAST_S, in_one_chunk
from fusenorm.sites import pacing

resource = pytest.importorskip("resource")

CALLS = 200


def at_depth(depth, call):
    return at_depth(depth - 1, call) if depth else call()


def faults_of_many_calls():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(CALLS):
        at_depth(20, int)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_no_depth_maps_a_chunk_for_each_call():
    calls = [functools.partial(at_depth, depth, faults_of_many_calls) for depth in range(0, 400, 10)]
    if max(call() for call in calls) < CALLS:
        pytest.skip("this Python keeps its chunks, or this system counts no page faults")
    assert max(map(in_one_chunk, calls)) < CALLS / 10


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize("trains", [False, True])
def test_a_models_call_gets_a_chunk_if_the_one_before_was_long(trains, monkeypatch):
    def inside(*_):
        clock.now += lengths[len(chunks)] * LEAST_S
        chunks.append(sum(frame.f_code is in_one_chunk.__code__ for frame, _ in traceback.walk_stack(None)))

    clock, chunks, lengths = types.SimpleNamespace(now=0.0), [], [2, 2, 0.5, 0.5, 2, 2]
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    blocks = nn.Sequential(*[Block(lambda block, x: block.linear(x).tanh()) for _ in range(2)])
    model = nn.Sequential(OrderedDict(first=nn.Identity(), blocks=blocks)).cpu().float()
    fusenorm.compile(model, wait=True)
    model.first.register_forward_pre_hook(inside)
    with torch.set_grad_enabled(trains):
        for _ in lengths:
            model(torch.randn(3, 8))
    assert chunks == [0, 1, 1, 0, 0, 1]
