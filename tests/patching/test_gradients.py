"""Under `patch`, a call that needs a gradient runs the stock code, so a run ends with eager's weights."""

import types

import pytest
import torch
from support import DEVICE, FP32, assert_same_bits, cuda_arithmetic, rand
from tiny import TINY
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm.patching.installed import HOOKED, NEEDS_GRADIENT


def gradients(model, run):
    with fusenorm.trace() as calls, sdpa_kernel(SDPBackend.MATH):
        loss = run().float().square().sum()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)], calls


def assert_stock(got, want, calls, *others):
    assert {call.reason for call in calls} == {NEEDS_GRADIENT, *others}
    for each in zip(got, want, strict=True):
        assert_same_bits(*each)


@pytest.mark.parametrize("family", ["wan", "flux", "qwen3"])
def test_full_fine_tuning_has_eagers_gradients_and_the_sites_take_themselves_out(family, plain_cpu):
    model, inputs = TINY[family].build(FP32, DEVICE).requires_grad_(), TINY[family].inputs(FP32, DEVICE)
    want, _ = gradients(model, run := lambda: model(**inputs)[0])
    report, counts = fusenorm.patch(model, strict=True), []
    for _ in range(4):
        got, calls = gradients(model, run)
        counts.append(len(calls))
        assert_stock(got, want, calls)
    assert counts[-1] < counts[0] / 2 and "fusenorm.compile" in str(report)


def test_the_sites_are_back_for_an_evaluation():
    model, x = nn.Sequential(*[nn.LayerNorm(64, device=DEVICE) for _ in range(4)]), rand(16, 64, dtype=FP32)
    fusenorm.patch(model)
    for _ in range(4):
        model(x).sum().backward()
    with torch.no_grad(), fusenorm.trace() as calls:
        model(x)
    assert [call.path for call in calls] == ["kernel"] * 4


def test_a_frozen_model_is_fused_while_gradients_are_on():
    model, x = nn.LayerNorm(64, device=DEVICE).requires_grad_(False), rand(16, 64, dtype=FP32)
    with cuda_arithmetic():
        want = model(x)
    fusenorm.patch(model)
    with fusenorm.trace() as calls:
        assert_same_bits(model(x), want)
    assert [call.path for call in calls] == ["kernel"]


def test_a_gradient_that_a_hook_brings_into_a_frozen_block(plain_cpu):
    model, inputs = TINY["wan"].build(FP32, DEVICE).requires_grad_(False), TINY["wan"].inputs(FP32, DEVICE)
    steering = nn.ParameterList([rand(96, dtype=FP32)])
    model.blocks[0].attn1.to_q.register_forward_hook(lambda layer, args, y: y + steering[0])
    want, _ = gradients(steering, run := lambda: model(**inputs)[0])
    fusenorm.patch(model)
    got, calls = gradients(steering, run)
    assert_stock(got, want, [call for call in calls if call.op.startswith("Wan")], HOOKED)


def test_a_forward_that_is_reset_to_the_stock_one_stays_patched():
    """As `kernels.kernelize` does to a layer that it has no kernel for, on each `train()` of transformers."""
    fusenorm.patch(model := nn.LayerNorm(64, device=DEVICE))
    for _ in range(2):
        model.forward = types.MethodType(nn.LayerNorm.forward, model)
        with torch.no_grad(), fusenorm.trace() as calls:
            model(rand(16, 64, dtype=FP32))
        assert [call.path for call in calls] == ["kernel"]
