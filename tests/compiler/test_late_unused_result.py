"""A step that is the first to leave a result unused must leave alone what only that result depends on."""

import functools

import pytest
import torch
from programs import Block, Cube, randn, training
from support import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("plain_cpu", "device_thread")
USUAL_STEPS = 4


def two_results(block, x, gate):
    """Only the second depends on `gate` and `block.second`."""
    return (h := block.linear(x.tanh()).sin()) + x, block.second(h * gate)


def late_step(gate_of, late=lambda first, gate: first.norm().backward()):
    def program(use):
        block, found = use(Block(two_results, second=nn.Linear(8, 8))), []
        ahead = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(DEVICE)
        for step in range(USUAL_STEPS + 2):
            x = randn(4, 8).requires_grad_()
            first, second = block(x * 1, gate := gate_of(ahead, x))
            late(first, gate) if step == USUAL_STEPS else (first.norm() + second.norm()).backward()
            for t in (x, *ahead.parameters(), *block.parameters()):
                found.append(t.grad)
                t.grad = None
        return found, [*ahead.buffers()]

    return training(program)


def ran_stock_for_its_gate(ran):
    return not ran.compiled and any("only some of its results depend on" in reason for reason in ran.reasons)


def with_a_hook(layer, x):
    (gate := layer(x)).register_hook(torch.sin)
    return gate


GATES = {
    "a function, which would be given zeros": lambda layer, x: Cube.apply(layer(x)),
    "a reentrant checkpoint, which would add zeros to its weights": functools.partial(checkpoint, use_reentrant=True),
    "a checkpoint, which would run again": functools.partial(checkpoint, use_reentrant=False),
    "a hook, which would be given None": with_a_hook,
}


@pytest.mark.parametrize("gate", GATES)
def test_what_is_behind_it_does_not_run(gate):
    assert ran_stock_for_its_gate(late_step(GATES[gate]))


def test_it_may_have_had_a_backward_of_its_own():
    def apart(first, gate):
        gate.norm().backward()
        first.norm().backward()

    assert ran_stock_for_its_gate(late_step(lambda layer, x: layer(x), apart))


@pytest.mark.parametrize("gate_of", [lambda layer, x: layer[0].bias, lambda layer, x: x.detach()], ids=["leaf", "none"])
def test_with_only_weights_behind_it_the_block_is_compiled_and_they_get_no_gradient(gate_of):
    ran = late_step(gate_of)
    assert ran.compiled == USUAL_STEPS - 1 and any("gets no gradient" in reason for reason in ran.reasons), ran
