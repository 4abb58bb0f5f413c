"""One node hands over all of a block's gradients at once, which would change the order of their hooks."""

import functools

import pytest
import torch
from programs import Block, called, randn, training, two_layers
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("plain_cpu")
CALLS = {
    "plainly": called,
    "in a checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "in a reentrant one": functools.partial(checkpoint, use_reentrant=True),
}
NEW_HOOKS = "fusenorm: Block has new hooks on its gradients"


def two_results(block, x):
    return (h := block.linear(x).sin()) + x, block.second(h)


def with_noise(weight):
    return weight.register_hook(lambda g: g + 0.01 * torch.randn_like(g))


def with_a_random_step(weight):
    """As an optimiser that steps inside the backward, and rounds stochastically."""

    def step(weight):
        weight.detach().sub_(0.01 * weight.grad * torch.rand_like(weight))
        weight.grad = None

    return weight.register_post_accumulate_grad_hook(step)


def trained(hook, call=called, first_step=0, last_step=7, after_the_forward=False):
    def program(use):
        block = use(two_layers())
        weights = [*block.parameters()]
        for step in range(8):
            hooked = weights if first_step <= step <= last_step else []
            handles = [] if after_the_forward else [*map(hook, hooked)]
            loss = call(block, randn(4, 8).requires_grad_()).norm()
            handles += map(hook, hooked) if after_the_forward else []
            loss.backward()
            for handle in handles:
                handle.remove()
        return weights, [weight.grad for weight in weights]

    with torch.autograd.set_multithreading_enabled(False):  # so that a reentrant checkpoint's calls are traced
        return training(program)


def ran_stock_for_hooks(ran):
    return any("has a hook" in reason for reason in ran.reasons)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("first_step", [0, 4])
@pytest.mark.parametrize("hook", [with_noise, with_a_random_step])
def test_hooks_that_draw_random_numbers_get_eagers(hook, first_step, call):
    ran = trained(hook, CALLS[call], first_step)
    assert ran_stock_for_hooks(ran) and (ran.compiled or not first_step), ran


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_so_do_hooks_on_the_nodes_that_accumulate_the_gradients(register, call):
    nodes = []  # a weight does not keep its node alive

    def hook(weight):
        def jolt(*gradients):
            weight.detach().add_(0.01 * torch.rand_like(weight))

        nodes.append(get_gradient_edge(weight).node)
        return getattr(nodes[-1], register)(jolt)

    assert ran_stock_for_hooks(trained(hook, CALLS[call]))


@pytest.mark.parametrize("call", ["plainly", "in a checkpoint"])
def test_hooks_that_each_step_adds_after_its_forward_are_seen(call):
    ran = trained(with_noise, CALLS[call], after_the_forward=True)
    assert ran_stock_for_hooks(ran) and not ran.compiled, ran


def test_hooks_that_come_ahead_of_a_checkpoints_second_pass_do_not_change_its_code():
    with pytest.warns(UserWarning, match=NEW_HOOKS):
        ran = trained(lambda w: w.register_hook(torch.sin), CALLS["in a checkpoint"], 4, after_the_forward=True)
    assert ran_stock_for_hooks(ran) and ran.compiled, ran


def test_one_hook_finds_the_gradients_that_eager_has_by_then():
    def program(use):
        block = use(two_layers())
        optimiser = torch.optim.SGD(block.parameters(), 0.1)
        block.linear.weight.register_post_accumulate_grad_hook(lambda _: optimiser.step() or optimiser.zero_grad())
        for _ in range(5):
            block(randn(4, 8)).norm().backward()
        return [*block.parameters()]

    assert ran_stock_for_hooks(training(program))


def test_hooks_that_are_there_for_one_step_keep_only_that_one_stock():
    ran = trained(with_noise, first_step=2, last_step=2)
    assert ran_stock_for_hooks(ran) and ran.compiled == 5, ran


@pytest.mark.filterwarnings("ignore:fusenorm.*runs eagerly")
def test_a_hook_that_the_forward_registers_reads_what_holds_in_the_backward():
    def hooking(block, x):
        (h := block.linear(x)).register_hook(lambda g: g * block.factor)
        return h.sin()

    def program(use):
        block = use(Block(hooking, factor=1))
        for step in range(6):
            block.factor = 1
            loss = block(randn(4, 8)).norm()
            block.factor = -1 if step > 3 else 1
            loss.backward()
        return block.linear.weight.grad

    ran = training(program)
    # By its release, Dynamo traces the hook as such or as a Function, or breaks the graph there.
    is_refused = any("registers a hook" in reason or "autograd.Function" in reason for reason in ran.reasons)
    assert (is_refused and not ran.compiled) or len(ran.graphs) == 2, ran


@pytest.mark.parametrize("hooked", ["first second", "first", "second"])
def test_hooks_on_results_count_too(hooked):
    def program(use):
        block = use(Block(two_results, second=nn.Linear(8, 8)))
        for _ in range(6):
            first, second = block(randn(4, 8).requires_grad_())
            tensors = {"first": first, "second": second}
            handles = [with_noise(tensors[name]) for name in hooked.split()]
            (first.norm() + second.norm()).backward()
            for handle in handles:
                handle.remove()
        return [weight.grad for weight in block.parameters()]

    ran = training(program)
    assert ran_stock_for_hooks(ran) and not ran.compiled, ran


def test_a_hook_on_an_only_result_leaves_the_block_compiled():
    def hooked(block, x):
        with_noise(y := block(x))
        return y

    assert trained(None, hooked, first_step=8).compiled == 6


def orders_with_late_hooks(hooks, call, found_within, calls_in_a_step=1):
    """What ran. The hooks begin in step 4. So many steps later, each must find the gradients that it finds in eager."""

    def program(use):
        block, orders, kept = use(Block(two_results, second=nn.Linear(8, 8))), [], []
        for step in range(12):
            results = [y for _ in range(calls_in_a_step) for y in call(block, randn(4, 8).requires_grad_())]
            order = []

            def note(name, order=order):
                return lambda *_: order.append((name, [weight.grad is None for weight in block.parameters()]))

            handles = hooks(block, results, note, kept) if step >= 4 else []
            sum(y.norm() for y in results).backward()
            for handle in handles:
                handle.remove()
            block.zero_grad()
            orders.append(order)
        assert orders[-1]
        return orders[4 + found_within :]

    with pytest.warns(UserWarning, match=NEW_HOOKS):
        return training(program)


@pytest.mark.parametrize("call", ["plainly", "in a checkpoint"])
def test_hooks_on_results_that_begin_late_are_found_in_that_step(call):
    def hooks(block, results, note, kept):
        return [results[0].register_hook(note("first"))]

    ran = orders_with_late_hooks(hooks, CALLS[call], found_within=1)
    assert ran_stock_for_hooks(ran) and ran.compiled, ran


@pytest.mark.parametrize("calls_in_a_step", [1, 2])
@pytest.mark.parametrize("call", ["plainly", "in a checkpoint"])
@pytest.mark.parametrize("name", ["linear.weight", "linear.bias", "second.weight", "second.bias"])
def test_a_late_hook_on_one_weights_node_is_found_within_a_step_for_each_weight(name, call, calls_in_a_step):
    def hooks(block, _, note, kept):
        kept.append(get_gradient_edge(block.get_parameter(name)).node)
        return [kept[-1].register_prehook(note(name))]

    ran = orders_with_late_hooks(hooks, CALLS[call], found_within=4, calls_in_a_step=calls_in_a_step)
    assert ran_stock_for_hooks(ran) and ran.compiled, ran
