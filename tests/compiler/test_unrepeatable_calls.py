"""A call that could not run again for an unusual backward runs stock, so such a backward may come at any step."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from programs import Block, Cube, added_in_place, called, graph_paths, randn, training
from support import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusenorm

pytestmark = [
    pytest.mark.usefixtures("plain_cpu", "device_thread"),
    pytest.mark.filterwarnings("ignore:fusenorm.*runs eagerly"),
]


def plain(block, x):
    return block.linear(x.tanh()).sin()


def remembering(block, x):
    block.memory[:4] += x.detach()
    return plain(block, x)


def offloaded(block, x):
    with torch.autograd.graph.save_on_cpu():
        return block(x)


CALLS = {  # by a part of the reason
    "autograd.Function": (lambda block, x: Cube.apply(block.linear(x)), called),
    "writes to an input": (lambda block, x: plain(block, x.mul_(2)), called),
    "a large tensor": (remembering, called),
    "an input of its is written to": (plain, added_in_place),
    "saved_tensors_hooks": (plain, offloaded),
}


def penalty(function, x, weights):
    (slope,) = torch.autograd.grad(y := function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(y + slope.square().sum(), weights)


def batched(function, x, weights):
    return torch.autograd.grad(function(x), weights, randn(3, 4, 8), is_grads_batched=True)


def transposed(function, x, weights):
    return torch.autograd.grad(function(x), weights, randn(8, 4).T)


@pytest.mark.parametrize("late", [penalty, batched, transposed])
@pytest.mark.parametrize("reason", CALLS)
def test_a_late_backward_of_a_new_kind_has_eagers_bits(reason, late):
    steps, call = CALLS[reason]

    def program(use):
        block = use(Block(steps, memory=randn(2**16, 8)))
        for _ in range(4):
            call(block, randn(4, 8).requires_grad_() * 1).square().sum().backward()
        return late(lambda x: call(block, x * 1), randn(4, 8).requires_grad_(), [*block.parameters()])

    ran = training(program)
    assert not ran.compiled and any(reason in each for each in ran.reasons), ran


def halving_a_bias(block, x):
    y = block(x)
    block.linear.bias.detach().mul_(0.5)
    return y


@pytest.mark.parametrize("late", [penalty, batched, transposed])
@pytest.mark.parametrize("call", [added_in_place, halving_a_bias])
def test_a_write_that_begins_after_some_compiled_steps_is_seen(call, late):
    def program(use):
        block = use(Block(plain))
        for each in (*[called] * 4, call):
            each(block, randn(4, 8).requires_grad_() * 1).square().sum().backward()
        return late(lambda x: call(block, x * 1), randn(4, 8).requires_grad_(), [*block.parameters()])

    ran = training(program)
    assert ran.compiled and any("written to ahead of a backward" in each for each in ran.reasons), ran


def test_a_block_that_writes_to_a_small_buffer_is_compiled():
    def program(use):
        block = use(Block(remembering, memory=randn(4, 8)))
        found = [torch.autograd.grad(block(x := randn(4, 8).requires_grad_()).norm(), x) for _ in range(4)]
        return found, batched(block, randn(4, 8).requires_grad_(), [*block.parameters()]), block.memory

    assert training(program).compiled


def counting(block, x):
    y = plain(block, x)
    block.count.add_(1)
    return y


def counting_inside(block, x):
    return checkpoint(lambda x: block.norm(block.linear(x)).sin(), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("steps", "call"), [(counting, functools.partial(checkpoint, use_reentrant=False)), (counting_inside, called)]
)
def test_a_buffer_inside_a_checkpoint_is_written_to_as_often_as_in_eager(steps, call):
    """Eager's second pass ends with the last tensor that it needs."""

    def program(use):
        block = use(Block(steps, count=torch.zeros(()), norm=nn.BatchNorm1d(8)))
        for _ in range(5):
            call(block, randn(4, 8).requires_grad_()).norm().backward()
        return [*block.buffers()]

    ran = training(program)
    assert not ran.compiled and any("a buffer inside a checkpoint" in reason for reason in ran.reasons), ran


def test_a_checkpoint_that_does_not_keep_its_random_numbers_draws_eagers():
    def steps(block, x):
        return checkpoint(lambda x: F.dropout(block.linear(x)).sin(), x, use_reentrant=False, preserve_rng_state=False)

    def program(use):
        block = use(Block(steps))
        return [torch.autograd.grad(block(x := randn(4, 8).requires_grad_()).norm(), x) for _ in range(4)]

    ran = training(program)
    assert not ran.compiled and any("draws new random numbers" in reason for reason in ran.reasons), ran


def test_a_weight_can_be_swapped_while_the_last_loss_is_alive():
    def program(use):
        block = use(Block(plain))
        for _ in range(4):
            (loss := block(randn(4, 8)).norm()).backward()
        torch.utils.swap_tensors(block.linear.bias, nn.Parameter(randn(8)))
        return loss, block(randn(4, 8))

    assert training(program).compiled >= 3


def test_a_fused_optimisers_step_between_two_backwards_is_seen():
    """It leaves the weights' versions as they are."""

    def program(use):
        model = use(nn.Sequential(*[Block(plain, spare=nn.Linear(8, 8)) for _ in range(2)]))
        optimiser, found = torch.optim.AdamW(model.parameters(), fused=True), []
        for step in range(6):
            (y := model(x := randn(4, 8).requires_grad_())).norm().backward(retain_graph=True)
            optimiser.step()
            found += torch.autograd.grad(y, x, randn(8, 4).T if step > 4 else randn(4, 8))
        return found

    ran = training(program)
    assert not ran.compiled and any("a weight of its is written to" in reason for reason in ran.reasons), ran


def test_an_offloader_gets_back_all_that_it_took_and_other_calls_stay_compiled():
    taken, numbers = {}, itertools.count()

    def pack(t):
        taken[number := next(numbers)] = t
        return number

    def program(use):
        block, found = use(Block(plain)), []
        for step in range(6):
            call = torch.autograd.graph.saved_tensors_hooks(pack, taken.pop)
            with call if step == 4 else torch.enable_grad(), fusenorm.trace() as calls:
                loss = block(x := randn(4, 8).requires_grad_()).norm()
            assert bool(taken) == (step == 4)
            found += torch.autograd.grad(loss, x)
            paths.append(graph_paths(calls))
        return found

    paths = []
    training(program)
    assert not taken and paths[-3:] == [{"kernel"}, {"torch"}, {"kernel"}]


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_captured_step_runs_stock_if_it_draws(share):
    def program(use):
        block = use(Block(lambda block, x: F.dropout(plain(block, x), share)))

        def step():
            return torch.autograd.grad(block(x).norm(), [x, *block.parameters()])

        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream(DEVICE)):
            x = randn(4, 8).requires_grad_()
            for _ in range(4):
                step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = step()
        graph.replay()
        return [g.clone() for g in found]

    ran = training(program)
    assert ran.compiled and any("capture" in reason for reason in ran.reasons) == bool(share), ran


def test_watching_is_unseen_by_selective_checkpointing():
    """It hands a recomputation the results that it saved, in the order of their calls."""

    def program(use):
        block = use(Block(lambda block, x: (y := block.linear(x)) * y.sum()))
        saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sum.default])
        call = functools.partial(checkpoint, block, use_reentrant=False, context_fn=saving)
        return [torch.autograd.grad(call(x := randn(4, 8).requires_grad_()).norm(), x) for _ in range(4)]

    assert not training(program).compiled
