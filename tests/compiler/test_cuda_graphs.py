"""Replays and checks beside other settings, other threads and little memory."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from programs import Block, as_stock, warmed
from support import BF16, FP16, assert_same_bits, rand
from torch import nn

import fusenorm
from fusenorm.compiler.capture import CudaGraph
from fusenorm.patching.deferred.scope import run_deferred

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fusenorm")]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], CudaGraph.replay
    monkeypatch.setattr(CudaGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


def mlp(width=256, dtype=BF16, p=0.0):
    def steps(block, x):
        return x + F.dropout(block.down(F.silu(block.up(block.norm(x)))), p)

    return Block(steps, dtype, norm=nn.LayerNorm(width), up=nn.Linear(width, width), down=nn.Linear(width, width))


def test_a_replay_follows_the_settings_of_matrix_products(replays):
    def program(use):
        model, x, results = use(mlp(2048, FP16)), rand(24, 2048, dtype=FP16), []
        for changes in ({}, {"allow_fp16_accumulation": True}, {"allow_fp16_reduced_precision_reduction": False}):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in changes.items():
                    patch.setattr(torch.backends.cuda.matmul, name, value)
                results += warmed(model, x)
        return results

    as_stock(program, cuda_graphs=True).assert_all_compiled()
    assert len(replays) >= 3


def test_a_graph_that_draws_is_not_recorded(replays):
    as_stock(lambda use: warmed(use(mlp(p=0.5)), rand(8, 256)), cuda_graphs=True).assert_all_compiled()
    assert not replays


@torch.no_grad()
def test_another_thread_draws_while_blocks_are_recorded(replays):
    model, x, done = nn.Sequential(*[mlp() for _ in range(24)]), rand(64, 256), threading.Event()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=True)

    def draw():
        while not done.wait(0.0002):
            torch.randn(16, device="cuda")

    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(draw)
        try:
            got = warmed(model, x)[-1]
        finally:
            done.set()
        drawing.result()
    assert_same_bits(got, want)
    assert len(replays) >= 24


@torch.no_grad()
def test_unpatch_gives_the_memory_back(replays):
    model, x, held = nn.Sequential(mlp(), mlp()), rand(8192, 256), []
    for _ in range(5):
        fusenorm.compile(model, cuda_graphs=True)
        warmed(model, x)
        fusenorm.unpatch(model)
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[1] and len(replays) >= 5


@contextlib.contextmanager
def memory_for(more):
    """PyTorch may take only this many bytes beyond what it holds."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_block_that_splits_its_work_when_memory_runs_out():
    def steps(block, q):
        try:
            return (q @ q.T).softmax(-1) @ q
        except torch.OutOfMemoryError:
            return torch.cat([(part @ q.T).softmax(-1) @ q for part in q.chunk(8)])

    def program(use):
        with memory_for(0.75 * 2**30):
            return warmed(use(Block(steps)), rand(2**14, 64))

    ran = as_stock(program)
    assert not ran.compiled and ran.states == {"unchecked"}


@torch.no_grad()
def test_a_convolutions_trial_waits_for_memory():
    """If cuDNN's workspace could not be had, PyTorch would keep another engine for that thread."""
    x, weight, bias = rand(1, 128, 1024, 1024), rand(128, 128, 3, 3) / 48, rand(128)

    def convolve():
        return F.conv2d(x, weight, bias, padding=1)

    def deferred():
        with fusenorm.trace() as calls:
            y = run_deferred(convolve, x.device, (), {})
        assert [call.path for call in calls if call.op == "convolution"] == ["torch"]
        return y

    def with_little_memory(function):
        with memory_for(3.5 * x.nbytes), ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: torch.no_grad()(function)().cpu()).result()

    assert_same_bits(with_little_memory(deferred), with_little_memory(convolve))
