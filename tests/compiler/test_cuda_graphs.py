"""The back end's own replays, and checks, beside other settings, other threads and little memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from programs import Block, as_stock, warmed
from support import BF16, FP16, assert_same_bits, memory_for, rand
from torch import nn

import fusenorm
from fusenorm.compiler.backend import backend
from fusenorm.patching.deferred.scope import run_deferred
from fusenorm.runtime.capture import CudaGraph

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fusenorm")]


@pytest.fixture
def replays(monkeypatch):
    torch.compiler.reset()
    seen, replay = [], CudaGraph.replay
    monkeypatch.setattr(CudaGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


def mlp(width=256, dtype=BF16, p=0.0):
    def steps(block, x):
        return x + F.dropout(block.down(F.silu(block.up(block.norm(x)))), p)

    return Block(steps, dtype, norm=nn.LayerNorm(width), up=nn.Linear(width, width), down=nn.Linear(width, width))


def replayed(model):
    return torch.compile(model, backend=backend, options={"cuda_graphs": True, "strict": True})


@torch.no_grad()
def test_a_replay_follows_the_settings_of_matrix_products(replays):
    model, x = mlp(2048, FP16), rand(24, 2048, dtype=FP16)
    compiled = replayed(model)
    for changes in ({}, {"allow_fp16_accumulation": True}, {"allow_fp16_reduced_precision_reduction": False}):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in changes.items():
                patch.setattr(torch.backends.cuda.matmul, name, value)
            assert_same_bits(warmed(compiled, x)[-1], model(x))
    assert len(replays) >= 3


@torch.no_grad()
def test_a_graph_that_draws_is_not_recorded(replays):
    with fusenorm.trace() as calls:
        warmed(replayed(mlp(p=0.5)), rand(8, 256))
    assert calls[-1].path == "kernel" and not replays


@torch.no_grad()
def test_a_graphs_memory_is_given_back_with_its_code(replays):
    model, x, held = mlp(), rand(8192, 256), []
    for _ in range(5):
        assert_same_bits(warmed(replayed(model), x)[-1], model(x))
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[1] and len(replays) >= 5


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
