"""The fused cross-entropy against PyTorch's on a GPU, and elsewhere against its order as the docs write it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import written_operators
from interpreter import fma
from support import BF16, DEVICE, DTYPES, FP32, GPU, assert_same_bits, rand
from written_orders import array, tensor

import fusenorm
from fusenorm.dispatch import twin
from fusenorm.ops.loss import functions, plan
from fusenorm.ops.loss.functions import cross_entropy, obstacle
from fusenorm.ops.loss.operands import LossBackwardOperands, LossOperands

ROWS = 67 if GPU else 5
WIDTHS = [12_256, 12_289, 16_384, 17_407, *[32_000, 50_257, 151_936] * GPU]


class WrittenLogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.y = written_operators.wide_log_softmax(array(x))
        return tensor(ctx.y, x)

    @staticmethod
    def backward(ctx, gradient):
        return tensor(
            fma(-np.exp(ctx.y), np.float32(0) + array(gradient).sum(1, keepdims=True), array(gradient)), gradient
        )


def eager(logits, target, **options):
    return (
        F.cross_entropy(logits.float(), target, **options)
        if GPU
        else F.nll_loss(WrittenLogSoftmax.apply(logits.float()), target, **options)
    )


def operands(width, dtype):
    """One row reaches down into the subnormals, one is partly masked, and one is ignored."""
    x, target = rand(ROWS, width, dtype=FP32), torch.randint(width // 2, (ROWS,), device=DEVICE) * 2
    x[0] *= 30
    x[1, 1::2], target[2], target[3] = -torch.inf, -100, width - 1
    return x.to(dtype).requires_grad_(), target


def with_gradient(function, x, target, **options):
    loss = function(x, target, **options)
    return loss.detach(), torch.autograd.grad((loss * 0.3).sum(), x)[0]


@pytest.mark.parametrize("width", WIDTHS)
def test_the_loss_and_its_gradient_have_eagers_bits(width):
    n = WIDTHS.index(width) % 3
    (x, target), reduction = operands(width, DTYPES[n]), ("mean", "sum", "none")[n]
    assert obstacle(x.detach(), target, -100) is None
    with fusenorm.trace() as calls, torch.autograd.set_multithreading_enabled(False):
        got = with_gradient(cross_entropy, x, target, reduction=reduction)
    assert [(call.op, call.path) for call in calls] == [("loss", "kernel"), ("loss_backward", "kernel")]
    for each in zip(got, with_gradient(eager, x, target, reduction=reduction), strict=True):
        assert_same_bits(*each)


def test_the_logits_may_be_written_to_and_the_graph_retained():
    x, target = operands(WIDTHS[0], BF16)
    want, loss = with_gradient(eager, x, target)[1], cross_entropy(logits := x * 1, target) * 0.3
    logits.detach().zero_()
    for retained in (True, True, False):
        assert_same_bits(torch.autograd.grad(loss, x, retain_graph=retained)[0], want)


def test_second_and_batched_derivatives():
    x, target = rand(3, WIDTHS[0], dtype=FP32).requires_grad_(), torch.tensor([5, -100, 7], device=DEVICE)
    found = []
    for function in (F.cross_entropy, cross_entropy):
        with fusenorm.trace() as calls:
            loss = function(x, target)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        batched = torch.autograd.grad(loss, x, torch.tensor([1.0, 2.0], device=DEVICE), True, is_grads_batched=True)
        found.append((*batched, *torch.autograd.grad(loss + 1e3 * slope.square().sum(), x)))
    for want, got in zip(*found, strict=True):
        assert_same_bits(got, want)
    assert [(call.op, call.path) for call in calls] == [("loss", "kernel")]


@pytest.mark.skipif(GPU, reason="it ends the process's use of a GPU")
@pytest.mark.parametrize("label", [-1, WIDTHS[0]])
def test_a_label_that_is_no_class_raises_pytorchs_error(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        cross_entropy(rand(1, WIDTHS[0]), torch.tensor([label]))


def test_the_torch_path_computes_the_same():
    x, target = operands(WIDTHS[1], FP32)
    forward = LossOperands(x.detach(), target)
    got = functions.dispatch(plan.LOSS, ("loss",), forward)
    torch.testing.assert_close(got, plan.LOSS.reference(None, forward))
    backward = LossBackwardOperands(x.detach(), target.abs(), rand(ROWS, 1, dtype=FP32), got[1])
    want = plan.LOSS_BACKWARD.reference(None, backward)
    torch.testing.assert_close(functions.dispatch(plan.LOSS_BACKWARD, ("loss_backward",), backward), want)


@pytest.mark.gpu
def test_the_kernels_pass_the_comparison_of_an_untested_gpu(fresh):
    with twin.on_every_gpu(), fusenorm.trace() as calls, torch.autograd.set_multithreading_enabled(False):
        with_gradient(cross_entropy, *operands(32_000, BF16))
    assert [call.path for call in calls] == ["kernel"] * 2


def test_what_it_leaves_to_pytorch():
    x, target = (t.detach() for t in operands(WIDTHS[0], BF16))
    assert "fewer than" in obstacle(x[:, :4000].contiguous(), target, -100)
    assert "ignores a class" in obstacle(x, target, 0)
    assert "contiguous" in obstacle(x.repeat(1, 2)[:, ::2], target, -100)
    assert "a class for each" in obstacle(x, x.softmax(-1), -100)
