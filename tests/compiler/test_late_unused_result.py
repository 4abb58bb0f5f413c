"""The first step that leaves a result unused has already run compiled. What only that result depends on is left alone.

Zeros in place of no gradient would make an optimiser decay a weight.
"""

import pytest
from programs import Block, Cube, graph_paths, randn, training
from support import DEVICE
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.checkpoint import checkpoint

import fusenorm

pytestmark = pytest.mark.usefixtures("plain_cpu", "device_thread")
USUAL_STEPS = 4


def two_results(block, x, gate):
    """Only the second depends on `gate` and `block.second`."""
    return (h := block.linear(x.tanh()).sin()) + x, block.second(h * gate)


def late_step(gate_of, watch=lambda weights, seen: None, backwards=("first",), depth=1):
    """Compares with eager every gradient, and all that the hooks of `watch` have put in `seen`."""

    def program(use):
        blocks = nn.ModuleList(use(Block(two_results, second=nn.Linear(8, 8))) for _ in range(depth))
        ahead, seen = nn.Linear(8, 8, device=DEVICE), []
        weights = [*ahead.parameters(), *blocks.parameters()]
        scale = randn().requires_grad_()  # every backward reaches this one
        watch([ahead.bias, blocks[-1].second.bias, scale], seen)  # a block with several hooked weights runs stock
        for step in range(USUAL_STEPS + 2):
            gate = gate_of(ahead, x := randn(4, 8).requires_grad_())
            with fusenorm.trace() as calls:
                for block in blocks:  # the earlier ones lead only to the last one's second result
                    first, second = block(x, gate)
                    gate = first * second
            paths.append(graph_paths(calls))
            for used in backwards if step == USUAL_STEPS else ("both",):
                (scale * first.norm() + (second.norm() if used == "both" else 0)).backward(retain_graph=True)
                seen.append([t.grad for t in (x, *weights)])
                for t in (x, *weights):
                    t.grad = None
        return seen

    paths = []
    training(program)
    assert paths[-2] == {"kernel"}


def in_a_reentrant_checkpoint(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


GATES = {
    "functions": lambda layer, x: Cube.apply(Cube.apply(layer.bias)) * x,
    "a reentrant checkpoint": in_a_reentrant_checkpoint,
    "two in a row": lambda layer, x: in_a_reentrant_checkpoint(layer, in_a_reentrant_checkpoint(layer, x)),
}


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("backwards", [("first",), ("first", "both", "first")], ids=", then ".join)
@pytest.mark.parametrize("gate", GATES)
def test_a_weight_behind_it_gets_no_gradient(gate, backwards, depth):
    late_step(GATES[gate], backwards=backwards, depth=depth)


def clipping(weights, seen):
    def clip(g):
        seen.append(g + 0)
        return g.clamp(-0.1, 0.1)

    for weight in weights:
        weight.register_hook(clip)


def for_all(weights, seen):
    register_multi_grad_hook(weights, lambda gradients: seen.append([g if g is None else g + 0 for g in gradients]))


def for_any(weights, seen):
    register_multi_grad_hook(weights[:2], lambda g: seen.append(g + 0), mode="any")


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("watch", [clipping, for_all, for_any])
def test_the_hooks_of_such_a_weight_are_called_as_in_eager(watch, depth):
    late_step(lambda layer, x: layer(x), watch, ("first", "both"), depth)
