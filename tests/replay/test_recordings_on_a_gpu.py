"""Recordings on a real GPU: their memory is the allocator's to take back, and other threads go on working."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import replaying
import torch
import torch.nn.functional as F
from programs import Block, assert_same
from replaying import UNTIL_REPLAYED, as_stock
from support import BF16, FP16, memory_for, rand
from torch import nn

import fusenorm
from fusenorm.replay.way import REPLAYED

pytestmark = pytest.mark.gpu


def mlp(width=256, dtype=BF16):
    def steps(block, x):
        return x + block.down(F.gelu(block.up(block.norm(x))))

    return Block(steps, dtype, norm=nn.LayerNorm(width), up=nn.Linear(width, width), down=nn.Linear(width, width))


def repeated(model, x):
    return [model(x) for _ in range(UNTIL_REPLAYED)]


@torch.no_grad()
def test_a_replay_holds_the_compiled_blocks():
    model, x = nn.Sequential(mlp(), mlp()), rand(64, 256)
    want = model(x)
    fusenorm.compile(model, cuda_graphs=True, strict=True)
    repeated(model, x)
    with fusenorm.trace() as calls:
        assert_same(model(x), want)
    assert calls[-1] == REPLAYED and [call.path for call in calls if call.op == "graph"] == ["kernel"] * 2


def test_a_replay_follows_the_settings_of_matrix_products():
    def program(use):
        model, x, results = use(mlp(2048, FP16)), rand(24, 2048, dtype=FP16), []
        for changes in ({}, {"allow_fp16_accumulation": True}, {"allow_fp16_reduced_precision_reduction": False}):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in changes.items():
                    patch.setattr(torch.backends.cuda.matmul, name, value)
                results += repeated(model, x)
        return results

    replays, refusals = as_stock(program, compiles=True)
    assert replays >= 9 and not refusals


@pytest.mark.parametrize("expandable", [False, True])
def test_an_allocation_that_would_fail_takes_the_recordings_memory(expandable, request):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    request.addfinalizer(lambda: torch._C._accelerator_setAllocatorSettings("expandable_segments:False"))

    def program(use):
        model, x = use(Block(lambda block, x: (x * x.T).sum(0))), rand(2**14, 1)
        with memory_for(3.5 * 2**29):
            before = repeated(model, x)
            large = torch.ones(3 * 2**29, dtype=torch.uint8, device="cuda")
            del large
            return before, repeated(model, x), torch.cuda.empty_cache(), repeated(model, x)

    replays, refusals = as_stock(program)
    assert not refusals and replays >= 2 * UNTIL_REPLAYED


def test_a_stream_of_the_users_own():
    def program(use):
        model, x = use(nn.Sequential(mlp(), mlp())), rand(64, 256)
        before = repeated(model, x)
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            after = repeated(model, x)
        stream.synchronize()
        return before, after

    assert as_stock(program)[0] >= UNTIL_REPLAYED


@torch.no_grad()
def test_another_thread_draws_allocates_and_synchronises_during_a_recording():
    model, x, done = nn.Sequential(*[mlp() for _ in range(24)]), rand(64, 256), threading.Event()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=True)

    def draw():
        while not done.wait(0.0002):
            torch.randn(16, device="cuda")
            torch.cuda.synchronize()
            torch.accelerator.synchronize()

    with ThreadPoolExecutor(1) as pool, fusenorm.trace() as calls:
        drawing = pool.submit(draw)
        try:
            got = repeated(model, x)
        finally:
            done.set()
        drawing.result()
    assert_same(got, [want] * UNTIL_REPLAYED)
    assert replaying.count(calls)


@torch.no_grad()
def test_a_model_that_is_offloaded_between_requests():
    def program(use):
        model, x, results = use(nn.Sequential(mlp(), mlp())), rand(64, 256), []
        for _ in range(3):
            results += repeated(model.cuda(), x)
            model.cpu()
            torch.cuda.empty_cache()
        return results

    assert as_stock(program)[0] >= UNTIL_REPLAYED


@torch.no_grad()
def test_empty_cache_gives_all_the_memory_back():
    model, x, held = nn.Sequential(mlp(), mlp()), rand(8192, 256), []
    for _ in range(3):
        with replaying.replays(), fusenorm.trace() as calls:
            fusenorm.compile(model, cuda_graphs=True)
            repeated(model, x := x.repeat(2, 1))
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved() - x.nbytes)
    assert held[-1] <= held[0] + 2**25 and replaying.count(calls)
