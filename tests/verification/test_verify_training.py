"""`verify.training`: the loss and every gradient of one step."""

import pytest
import torch
from compiling import back_end
from programs import Layer, randn
from support import DEVICE, GPU
from torch import nn

import fusenorm

pytestmark = pytest.mark.usefixtures("plain_cpu")


def squares(y):
    return y.square().mean()


@pytest.fixture
def model():
    with back_end(GPU, emulated=False, stock_first=True):
        yield nn.Sequential(Layer(), Layer()).to(DEVICE)


def test_a_step_is_verified_and_the_gradients_are_left_as_they_were(model):
    model[0].linear.bias.grad = before = randn(8)
    result = fusenorm.verify.training(squares)(model, x := randn(4, 8).requires_grad_())
    assert result and result.values == 1 + x.numel() + sum(weight.numel() for weight in model.parameters()), result
    assert model[0].linear.bias.grad is before and model[1].linear.bias.grad is x.grad is None


def test_the_first_gradient_that_differs_is_named(model):
    def spoiling(model):
        hooks.append(model[0].norm.weight.register_hook(lambda gradient: gradient * (1 + ("forward" in vars(model)))))
        return fusenorm.compile(model)

    hooks = []
    result = fusenorm.verify.using(spoiling).training(squares)(model, randn(4, 8))
    assert not result and "FAILED. The first difference is in the gradient of 0.norm.weight." in str(result)


def test_a_stock_backward_that_does_not_repeat_itself_is_told_apart(model):
    noise = torch.Generator(DEVICE)
    model[1].linear.bias.register_hook(lambda gradient: gradient + torch.rand(8, generator=noise, device=DEVICE))
    result = fusenorm.verify.training(squares)(model, randn(4, 8))
    assert not result.repeatable and "The stock loss repeats itself, but not the gradient of 1.linear.bias" in str(
        result
    )


def test_an_input_with_a_history_and_a_loss_with_weights(model):
    encoder, head = nn.Linear(8, 8, device=DEVICE), nn.Linear(8, 1, device=DEVICE)
    assert fusenorm.verify.training(lambda y: squares(head(y)))(model, encoder(randn(4, 8)))
    assert encoder.weight.grad is head.weight.grad is None


def test_a_call_with_no_loss_says_what_to_give(model):
    with pytest.raises(ValueError, match="the loss must be one value"):
        fusenorm.verify.training()(model, randn(4, 8))
    with pytest.raises(TypeError, match="not a Sequential"):
        fusenorm.verify.training(model)
