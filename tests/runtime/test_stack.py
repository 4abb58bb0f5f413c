"""Each chunk of frames that CPython maps costs a page fault, so those are counted."""

import functools

import pytest

from fusenorm.runtime.stack import in_one_chunk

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
