"""A compiled model of transformers takes the fused loss. tests/ops/test_loss.py holds that to eager's bits."""

import copy

import pytest
import torch
from programs import assert_same, one_thread
from support import BF16, DEVICE, GPU
from tiny import TINY, changed
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm.compiler.autograd.uses import UNWATCHED
from fusenorm.compiler.blocks import CompiledBlocks
from fusenorm.sites.way import PASS

CLASSES = 12_288


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(CompiledBlocks, "__call__", lambda *call: PASS)
    stock = changed(TINY["qwen3"], vocab_size=CLASSES, use_cache=False).build(BF16, DEVICE).requires_grad_().train()
    fusenorm.compile(model := copy.deepcopy(stock), wait=True)
    return stock, model


def step(model, **options):
    """The loss and the head's gradient, and the loss's calls."""
    ids = torch.arange(6, device=DEVICE).view(2, 3) * 1000
    with fusenorm.trace() as calls, sdpa_kernel(SDPBackend.MATH), torch.autograd.set_multithreading_enabled(False):
        loss = model(ids, labels=ids, **options).loss
        (gradient,) = torch.autograd.grad(loss, model.lm_head.weight)
    return (loss, gradient), [(call.path, call.reason) for call in calls if call.op.startswith("loss")]


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 7}])
def test_it_is_fused_from_the_second_step_on(pair, options):
    (stock, model), before = pair, set(vars(pair[1]))
    want = step(stock, **options)[0]
    assert step(model, **options)[1] == [("torch", UNWATCHED)]
    got, calls = step(model, **options)
    (assert_same if GPU else torch.testing.assert_close)(got, want)
    assert calls == [("kernel", "")] * 2 and set(vars(model)) == before


def test_a_cross_entropy_with_other_options_runs_stock(pair):
    stock, model = pair
    step(model)
    got, calls = step(model, ignore_index=0)
    assert_same(got, step(stock, ignore_index=0)[0])
    assert "ignores a class" in calls[0][1]


def test_a_loss_function_of_the_users_own_gets_the_real_logits(pair):
    for model in pair:
        model.loss_function = lambda logits, **_: logits.float().square().mean()
    for _ in range(2):
        got, calls = step(pair[1])
        assert_same(got, step(pair[0])[0])
        assert not calls


@one_thread()
def test_a_second_derivative_that_begins_late_has_eagers_bits_and_then_runs_stock(pair):
    ids, found = torch.arange(6, device=DEVICE).view(2, 3), []
    for model in pair:
        step(model)
        with sdpa_kernel(SDPBackend.MATH), fusenorm.trace() as calls:
            loss = model(ids, labels=ids).loss
        (slope,) = torch.autograd.grad(loss, model.model.norm.weight, create_graph=True)
        found.append((slope, torch.autograd.grad(loss + slope.square().sum(), [*model.parameters()])))
    assert_same(*found)
    assert [call.path for call in calls if call.op == "loss"] == ["kernel"]
    ((path, reason),) = step(model)[1]
    assert path == "torch" and "differentiated again" in reason
