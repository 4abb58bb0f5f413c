"""Training takes the stock code where whole steps are quicker so. The clock here moves only as each test says."""

import copy
import itertools
import types
from unittest import mock

import pytest
import torch
from programs import Block, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm.runtime import stack
from fusenorm.sites import lookout, steps, timing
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

    def run(seconds, steps=24, is_checkpointed=False):
        """Whether each step took the compiled way, and the choice. A backward follows the next step's forward."""
        model = copy.deepcopy(stock := Model(is_checkpointed).cpu().float())
        report, compiled, pending = fusenorm.compile(model, cuda_graphs=False), [], None
        for _ in range(steps):
            x = torch.randn(3, 8, requires_grad=True)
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
def test_the_blocks_sites_then_leave_and_come_back_for_a_review(train, is_checkpointed, monkeypatch):
    def seconds(compiled):
        counts.append(len(called))
        called.clear()
        return 1.2 if compiled == (len(counts) < 60) else 1.0

    called, counts, skips = set(), [], Attachment.skips
    monkeypatch.setattr(Attachment, "skips", lambda *call: called.add(type(call[1])) or skips(*call))
    monkeypatch.setattr(lookout, "FIRST_RETURN", 60)
    monkeypatch.setattr(steps, "_NOTICE", 4)
    compiled, choice = train(seconds, steps=140, is_checkpointed=is_checkpointed)
    assert set(counts[45:60]) == {1} and not any(compiled[22:60])  # the model's own site
    assert all(compiled[-5:]) and choice.way == "compiled"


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


def test_with_little_memory_no_step_runs_stock(train, monkeypatch):
    monkeypatch.setattr(timing, "has_room_for_stock", lambda *args: False)
    compiled, choice = train(lambda compiled: 2.0 if compiled else 1.0, steps=12)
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
