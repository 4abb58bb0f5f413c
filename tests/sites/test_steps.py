"""Training takes the stock code where whole steps are quicker so. The clock here moves only as each test says."""

import copy
import itertools
import math
import types
from unittest import mock

import pytest
import torch
from programs import Block, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm.runtime import stack
from fusenorm.sites import steps, timing
from fusenorm.sites.attachment import Attachment

pytestmark = [pytest.mark.timed, pytest.mark.usefixtures("plain_cpu")]


class Model(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.blocks = nn.ModuleList(
            Block(lambda block, x: block.linear(block.norm(x)) + x, norm=nn.LayerNorm(8)) for _ in range(2)
        )
        self.is_checkpointed = is_checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        return x.sum()


@pytest.fixture
def train(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def run(seconds, steps=24, is_checkpointed=False, rows=(3,)):
        """Whether each step took the compiled way, and the choice. A backward follows the next step's forward."""
        model = copy.deepcopy(stock := Model(is_checkpointed).cpu().float())
        report, compiled, pending = fusenorm.compile(model, cuda_graphs=False), [], None
        for count in itertools.islice(itertools.cycle(rows), steps):
            x = torch.randn(count, 8, requires_grad=True)
            with fusenorm.trace() as calls:
                losses = model(x), stock(x)
            compiled.append(any(call.op == "graph" for call in calls))
            clock.now += seconds(compiled[-1])
            if pending:
                got, want = (torch.autograd.grad(y, [*m.parameters()]) for y, m in zip(pending, (model, stock)))  # noqa: B905
                assert_same(got, want)
            pending = losses
        assert len(report.compiled) == 2 and {graph.state for graph in report.graphs} == {"equal"}
        return compiled, next((choice for choice in report.choices if choice.kind == "a training step"), None)

    return run


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_steps_that_are_slower_compiled_run_stock(train, is_checkpointed):
    compiled, choice = train(lambda compiled: 1.2 if compiled else 1.0, is_checkpointed=is_checkpointed)
    assert sum(compiled) >= 5 and not any(compiled[-5:]) and choice.way == "stock"


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_once_the_stock_code_has_won_no_block_asks_until_the_review(train, is_checkpointed, monkeypatch):
    def seconds(compiled):
        counts.append(len(asking))
        asking.clear()
        return 1.2 if compiled == (len(counts) < 30) else 1.0

    asking, counts, takes_stock = set(), [], steps.Steps.takes_stock
    monkeypatch.setattr(steps.Steps, "takes_stock", lambda *call: asking.add(id(call[1])) or takes_stock(*call))
    monkeypatch.setattr(steps, "_FIRST_REVIEW", 36)
    monkeypatch.setattr(steps, "_NOTICE", 4)
    compiled, choice = train(seconds, steps=56, is_checkpointed=is_checkpointed)
    assert set(counts[22:30]) == {0} and set(counts[32:]) == {2} and not any(compiled[22:35])
    assert all(compiled[-5:]) and choice.way == "compiled"


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("rows", [[100], [100, 101]], ids=["one shape", "two"])
def test_the_blocks_sites_then_leave_and_come_back_when_the_review_is_due(train, is_checkpointed, rows, monkeypatch):
    def seconds(compiled):
        counts.append(len(called))
        called.clear()
        return 1.2 if compiled == (len(counts) < 60) else 1.0

    called, counts, skips = set(), [], Attachment.skips
    monkeypatch.setattr(Attachment, "skips", lambda *call: called.add(id(call[1])) or skips(*call))
    monkeypatch.setattr(steps, "_FIRST_REVIEW", 100)
    monkeypatch.setattr(steps, "_NOTICE", 40)
    compiled, choice = train(seconds, steps=125, is_checkpointed=is_checkpointed, rows=rows)
    assert set(counts[45:58]) == {2} and not any(compiled[22:95])  # the model's own site, and the last block's
    assert all(compiled[-5:]) and choice.way == "compiled"


@pytest.fixture
def rested(monkeypatch):
    """Trains a model until its steps have long stayed stock."""
    monkeypatch.setattr(steps, "_MARGIN", math.inf)

    def run(model, sites_leave=True):
        report = fusenorm.compile(model := model.cpu().float(), cuda_graphs=False, wait=True)
        for _ in range(60):
            model(torch.randn(3, 8, requires_grad=True)).backward()
        assert [choice.way for choice in report.choices if choice.kind == "a training step"] == ["stock"]
        assert not sites_leave or "forward" not in vars(model.blocks[0])
        return model

    return run


def test_they_come_back_for_inference_that_passes_the_models_forward_by(rested):
    model, x = rested(Model(is_checkpointed=False)), torch.randn(3, 8)
    with torch.no_grad():
        for block in model.blocks:
            x = block(x)
    assert all("forward" in vars(block) for block in model.blocks)


@pytest.mark.parametrize("usual", [{}, {"labels": None}], ids=str)
def test_they_come_back_for_a_call_that_has_labels(rested, usual):
    class Labelled(Model):
        def forward(self, x, labels=None):
            return super().forward(x)

    model = Labelled(is_checkpointed=False)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, usual | kwargs), with_kwargs=True)
    rested(model)(torch.randn(3, 8, requires_grad=True), labels=torch.zeros(1))
    assert "forward" in vars(model.blocks[0])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("error:Converting a tensor to a Python", "ignore::DeprecationWarning")
def test_a_tracer_sees_nothing_of_a_nap(rested):
    model, x = rested(Model(is_checkpointed=False)), torch.randn(3, 8, requires_grad=True)
    assert_same(torch.jit.trace(model, x, check_trace=False)(x), model(x))


def test_steps_are_timed_though_a_weight_norm_comes_ahead_of_the_blocks(rested):
    class Normed(Model):
        def forward(self, x):
            return super().forward(self.first(x))

    model = Normed(is_checkpointed=False)
    model.first = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    rested(model, sites_leave=False)


@pytest.mark.parametrize(("seconds", "way"), [(1.2, "stock"), (0.8, "compiled")])
def test_steps_are_timed_though_every_block_is_inside_a_reentrant_checkpoint(seconds, way, monkeypatch):
    clock, model = types.SimpleNamespace(now=0.0), copy.deepcopy(stock := Model(is_checkpointed=False).cpu().float())
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    report = fusenorm.compile(model, cuda_graphs=False, wait=True)
    for x in torch.randn(32, 3, 8):
        losses = [checkpoint(own, x.requires_grad_(), use_reentrant=True) for own in (model, stock)]
        with fusenorm.trace() as calls:
            torch.autograd.backward(losses)
        clock.now += seconds if (is_compiled := any(call.op == "graph" for call in calls)) else 1.0
    assert_same(*([weight.grad for weight in own.parameters()] for own in (model, stock)))
    assert [choice.way for choice in report.choices if choice.kind == "a training step"] == [way]
    assert is_compiled == (way == "compiled")


def test_steps_that_are_quicker_compiled_lose_only_four_to_the_trial(train):
    compiled, choice = train(lambda compiled: 1.0 if compiled else 1.5)
    assert compiled.count(False) == 4 and (choice.way, choice.gain) == ("compiled", 1.5)


@pytest.mark.parametrize(("usual", "way"), [(1.02, "stock"), (0.99, "stock"), (0.9, "compiled")])
def test_a_few_disturbed_steps_do_not_decide(train, usual, way):
    first = iter([0.8 if way == "stock" else 1.2] * 6)
    _, choice = train(lambda compiled: next(first, usual) if compiled else 1.0, steps=32)
    assert choice.way == way


@pytest.mark.parametrize("lengths", [[0, 3], [3, 0], [3, 0, 0, 0], [0, 3, 0, 0]], ids=str)
@pytest.mark.parametrize(("stock", "way"), [(1.1, "compiled"), (0.95, "stock")])
def test_an_optimisers_step_after_only_some_passes_does_not_decide(train, lengths, stock, way):
    extra = itertools.cycle(lengths)
    compiled, choice = train(lambda compiled: next(extra) + (1.0 if compiled else stock), steps=44)
    assert compiled[-5:] == [way == "compiled"] * 5
    assert choice.way == way and choice.gain == pytest.approx(stock)


@pytest.mark.parametrize("queue", [0, 10, 40, 70, 140, math.inf])
@pytest.mark.parametrize(
    ("ours", "stock", "way"),
    [((21, 15), (14, 18), "stock"), ((22, 18), (6, 20), "stock"), ((10, 60), (8, 70), "compiled")],
    ids=["the host limits ours", "the backlog grows", "the GPU limits both"],
)
def test_the_gpus_backlog_from_another_step_does_not_decide(train, monkeypatch, ours, stock, way, queue):
    """Each side has the host's seconds and the GPU's. The host waits while it is more than `queue` seconds ahead."""
    gpu = types.SimpleNamespace(free_at=0.0)

    class Lap(timing.Lap):
        def __init__(self, device):
            super().__init__(device)
            self.reached_at = max(gpu.free_at, timing.now())

        def end(self):
            super().end()
            self.whole, self.kept_up = gpu.free_at - self.reached_at, self.reached_at <= timing.now()
            return self

    def seconds(compiled):
        (host, work), now = ours if compiled else stock, timing.now()
        gpu.free_at = max(max(gpu.free_at, now) + work, now + host)
        return max(host, gpu.free_at - queue - now)

    monkeypatch.setattr(steps, "Lap", Lap)
    assert train(seconds, steps=36)[1].way == way


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("rows", [[3], [100] * 20 + [3] * 30], ids=["the same batch", "a smaller batch"])
def test_compiled_steps_that_begin_to_lose_are_timed_again_at_once(train, is_checkpointed, rows):
    """As when the loop begins to read its loss, or the host gets busy. A smaller batch is quicker either way."""
    count, scale = itertools.count(), 1.0 if len(rows) == 1 else 0.5

    def seconds(compiled):
        return (0.9 if compiled else 1.0) if next(count) < 20 else scale * (1.13 if compiled else 1.0)

    compiled, choice = train(seconds, steps=50, is_checkpointed=is_checkpointed, rows=rows)
    assert all(compiled[15:28]) and not any(compiled[44:]) and choice.way == "stock"


def test_a_loop_that_slows_both_ways_pays_for_few_trials(train):
    count = itertools.count()
    compiled, choice = train(lambda compiled: 1.05 ** next(count) * (1.0 if compiled else 1.5), steps=90)
    assert compiled.count(False) == 8 and choice.way == "compiled"


def test_slow_steps_between_quick_ones_begin_no_trial(train):
    extra = itertools.chain([0] * 20, itertools.cycle([3] * 7 + [0]))
    compiled, choice = train(lambda compiled: next(extra) + (1.0 if compiled else 1.5), steps=50)
    assert compiled.count(False) == 4 and choice.way == "compiled"


def test_with_little_memory_no_step_runs_stock(train, monkeypatch):
    monkeypatch.setattr(timing, "has_room_for_stock", lambda *args: False)
    compiled, choice = train(lambda compiled: 2.0 if compiled else 1.0, steps=24)
    assert all(compiled) and (choice.way, choice.gain) == ("compiled", None)


@pytest.mark.parametrize(("seconds", "chunks"), [(0.5, 1), (2.0, 0)])
def test_a_long_step_gets_a_chunk_of_frames_unless_the_stock_code_has_won(seconds, chunks, monkeypatch):
    clock, model = types.SimpleNamespace(now=0.0), Model(is_checkpointed=False).cpu().float()
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(stack, "LEAST_S", 0)
    fusenorm.compile(model)
    for _ in range(24):
        with fusenorm.trace() as calls, mock.patch.object(stack, "in_one_chunk", wraps=stack.in_one_chunk) as chunk:
            model(torch.randn(3, 8, requires_grad=True)).backward()
        clock.now += seconds if (is_compiled := any(call.op == "graph" for call in calls)) else 1.0
    assert is_compiled == bool(chunks) and chunk.call_count == chunks
