"""What spares the host: fewer launches, cheaper calls, and kernels that are built while Inductor works."""

import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end, check_compiled, check_gradients
from programs import Block, as_stock, randn, warmed
from support import BF16, DEVICE, FP16, FP32, assert_same_bits, rand, tensor
from torch import nn

import fusenorm
from fusenorm.compiler import backend, inductor, parallel_build
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.passes import casts
from fusenorm.sites.slots import watches_a_part

CASTS, CAST = "fusenorm.casts.default", "aten._to_copy.default"


def every_value(dtype):
    return torch.arange(2**16, device=DEVICE).to(torch.int16).view(dtype)


@pytest.mark.parametrize("narrow", [BF16, FP16])
def test_grouped_casts_round_as_single_ones(narrow):
    upper = torch.arange(2**16, device=DEVICE, dtype=torch.int32) << 16
    ties = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001]
    wide = [(upper | lower).view(FP32) for lower in ties] + [rand(7, 3, dtype=FP32).T, rand(12, dtype=FP32)[1:]]
    other = FP16 if narrow == BF16 else BF16
    for tensors, dtype in ((wide, narrow), ([every_value(narrow)] * 2, FP32), ([every_value(narrow)] * 2, other)):
        for got, t in zip(casts.OPERATOR(tensors, dtype), tensors, strict=True):
            assert_same_bits(got, t.to(dtype))
            assert got.stride() == t.stride()


def adapted(x, *weights):
    with torch.autocast(DEVICE, BF16):
        for down, up in zip(weights[::2], weights[1::2], strict=True):
            x = x + F.linear(F.linear(x.float(), down), up) * 1.0
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_adapters_and_their_gradients_are_each_cast_in_one_call(dynamic):
    x, seed = rand(2, 5, 32), rand(2, 5, 32)
    weights = [nn.Parameter(rand(*shape, dtype=FP32) / 8) for shape in [(8, 32), (32, 8)] * 2]
    own = Backend(strict=True)
    with back_end(real=True, emulated=False) as graphs:
        got = torch.compile(adapted, backend=own, fullgraph=True, dynamic=dynamic)(x, *weights)
        gradients = torch.autograd.grad(got, weights, seed)
    assert [outcome.state for outcome in own.outcomes] == ["equal"]
    assert [graph.count(CASTS) for graph in graphs] == [1, 1]
    assert_same_bits(got, want := adapted(x, *weights))
    for pair in zip(gradients, torch.autograd.grad(want, weights, seed), strict=True):
        assert_same_bits(*pair)


def test_large_weights_that_are_trained_are_cast_together_up_to_a_limit(monkeypatch):
    def layers(x, *weights):
        with torch.autocast(DEVICE, BF16):
            for weight, bias in zip(weights[::2], weights[1::2], strict=True):
                x = F.linear(x, weight, bias).sin()
        return x

    monkeypatch.setattr(casts, "_MOST_ELEMENTS", 0)
    monkeypatch.setattr(casts, "_MOST_TOGETHER", 2 * (16 * 16 + 16))
    weights = [nn.Parameter(rand(*shape, dtype=FP32) / 8) for shape in [(16, 16), (16,)] * 4]
    backward, _ = check_gradients(layers, rand(20, 16), *weights)
    assert backward.count(CASTS) == 2 and CAST not in backward


def test_a_cast_that_can_be_fused_is_not_grouped():
    def function(x, *weights):
        return [x @ (weight.to(BF16) * 2) for weight in weights]

    assert CASTS not in check_compiled(function, rand(4, 8), *(rand(8, 8, dtype=FP32) for _ in range(3)))


SPECIAL = [-0.0, 0.0, float("inf"), float("nan"), 1e-39, 6e-8, -65504.0, 1.00390625]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("copy", [lambda y: y * 1.0, lambda y: y.float().to(y.dtype)], ids=["scaled", "widened"])
def test_a_step_that_changes_no_value_is_left_out(copy, dtype):
    x = tensor(SPECIAL, dtype)
    assert check_compiled(lambda x: copy(x.flip(0)).flip(0), x, is_fused=False) == ["aten.flip.default"] * 2


def test_a_step_that_rounds_or_makes_a_result_stays():
    x = rand(4, 8, dtype=FP32)
    assert check_compiled(lambda x: x.flip(0).to(BF16).float().flip(0), x).count(CAST) == 2
    assert "aten.mul.Tensor" in check_compiled(lambda x: (y := x.flip(0), y * 1.0), x)


def test_products_are_called_without_the_dispatcher():
    def function(x, y):
        return torch.addmm(x, x @ y, y, beta=0.5, alpha=3), x[None] @ y[None]

    x, y, own = rand(8, 8), rand(8, 8), Backend(strict=True)
    with back_end(real=True, emulated=False):
        (compiled := torch.compile(function, backend=own, fullgraph=True))(x, y)
        spies = {name: mock.Mock(wraps=getattr(torch, name)) for name in ("mm", "addmm", "bmm")}
        (checked,) = own._graphs
        with mock.patch.multiple(torch, **spies):
            checked._run(x, y)
        got = compiled(x, y)
    assert [spy.call_count for spy in spies.values()] == [1, 1, 1]
    for pair in zip(got, function(x, y), strict=True):
        assert_same_bits(*pair)


def test_chains_are_built_while_inductor_works_and_leave_no_trace(monkeypatch):
    lowered, overlapped, lower = threading.Event(), [], inductor._in_aten

    def build():
        warnings.simplefilter("ignore", BytesWarning)  # as when two threads swap the filters out of turn
        overlapped.append(lowered.wait(60))

    monkeypatch.setattr(parallel_build, "builds", lambda text, operands: [build])
    monkeypatch.setattr(inductor, "_in_aten", lambda *args, **kwargs: lowered.set() or lower(*args, **kwargs))
    check_compiled(lambda x: F.layer_norm(x, (64,)), rand(3, 64), real=True)
    assert overlapped == [True]
    assert ("ignore", None, BytesWarning, None, 0) not in warnings.filters
    assert "fusenorm-compile" not in [thread.name for thread in threading.enumerate()]


def test_the_entries_self_check_needs_no_thread(fresh, monkeypatch):
    start = threading.Thread.start

    def refusing(thread):
        if thread.name == "fusenorm-compile":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refusing)
    with fusenorm.trace() as calls:
        check_compiled(lambda x: F.layer_norm(x, (64,)) * 2, rand(3, 64), real=True)
    assert "chain" in {call.op for call in calls}


def test_a_hook_is_found_at_any_depth():
    inner = nn.Sequential(nn.Identity(), nn.ModuleDict({"last": nn.Identity()}))
    inner.add_module("absent", None)
    inner.add_module("parent", block := nn.Sequential(inner))
    assert not watches_a_part(block)
    inner[1]["last"].register_forward_hook(print)
    assert watches_a_part(block)


@pytest.mark.usefixtures("plain_cpu")
def test_a_traced_block_is_not_searched_for_hooks_until_one_is_added(monkeypatch):
    def program(use):
        model, kept = use(nn.Sequential(*[Block(lambda block, x: block.linear(x) * x) for _ in range(2)])), []
        warmed(model, randn(2, 8))
        searches.clear()
        warmed(model, randn(2, 8))
        assert not searches
        model[1].linear.register_forward_hook(lambda module, args, y: y.retain_grad() or kept.append(y))
        for y in warmed(model, randn(2, 8)):
            y.sum().backward()
        return [y.grad for y in kept]

    searches = []
    monkeypatch.setattr(backend, "watches_a_part", lambda block: searches.append(block) or watches_a_part(block))
    assert as_stock(program, grad=True).compiled and searches


def test_without_the_grouped_copy_the_graph_runs_eagerly(monkeypatch):
    x, weights = rand(2, 5, 32), [rand(*shape, dtype=FP32) for shape in [(8, 32), (32, 8)] * 2]
    monkeypatch.setattr(torch.ops.aten, "_foreach_copy_", None)
    with back_end(real=True, emulated=False), pytest.warns(UserWarning, match="its compiled code failed"):
        assert_same_bits(torch.compile(adapted, backend=Backend())(x, *weights), adapted(x, *weights))
