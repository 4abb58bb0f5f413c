"""A second derivative that first comes after some compiled steps has eager's bits."""

import functools
import gc
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from programs import Block, graph_paths, randn, training
from support import BF16, DEVICE
from test_training import MODELS
from torch import nn
from torch.autograd import grad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm.dispatch.edges import nodes_behind
from fusenorm.dispatch.grafts import engine
from fusenorm.dispatch.grafts.steering import GRAFT, MOST_IN_VAIN
from fusenorm.sites.settings import running_settings

pytestmark = [
    pytest.mark.usefixtures("plain_cpu", "device_thread"),
    pytest.mark.filterwarnings("error:fusenorm. in this one step"),
]
STEPS = 4  # ahead of it


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1).rsqrt()


BLOCKS = {
    "residual": lambda block, x, c: x + block.linear(F.silu(rms(x) * c)),
    "one gradient is several terms": lambda block, x, c: block.linear(c - x + x) + c,
    "its last step saves the result": lambda block, x, c: (block.linear(x.tanh() + x) * c).sigmoid(),
}


class Model(nn.Module):
    """Each block reads one condition. Its input `skips` it too, and the first block is called twice."""

    def __init__(self, steps, checkpoints=False, autocast=False, skips=True):
        super().__init__()
        self.checkpoints, self.autocast, self.skips = checkpoints, autocast, skips
        self.first = nn.Linear(8, 8, device=DEVICE)
        self.layers = nn.ModuleList(Block(steps, spare=nn.Linear(8, 8)) for _ in range(2))

    def forward(self, x):
        call = functools.partial(checkpoint, use_reentrant=False) if self.checkpoints else nn.Module.__call__
        with torch.autocast(DEVICE, BF16, self.autocast):
            c = self.first(x).float().tanh()
            for layer in (*self.layers, self.layers[0]):
                x = x + call(layer, x, c) if self.skips else call(layer, x, c)
        return (x * c).sin().mean()


def penalty(loss, x, weights):
    (slope,) = grad(loss, x, create_graph=True)
    (loss + 1e3 * slope.square().sum()).backward()
    return [slope, x.grad, *(weight.grad for weight in weights)]


def hessian_products(loss, x, weights):
    slopes = [g for g in grad(loss, weights, create_graph=True, allow_unused=True) if g is not None]
    vectors = [[*map(torch.randn_like, slopes)] for _ in range(2)]
    return [grad(slopes_with(slopes, v), weights, retain_graph=True, allow_unused=True) for v in vectors]


def slopes_with(slopes, vector):
    return sum((slope * v).sum() for slope, v in zip(slopes, vector, strict=True))


def two_first_derivatives(loss, x, weights):
    (a,), (b,) = (grad(y, x, create_graph=True) for y in (loss, loss.square()))
    return grad((a * b).sum(), weights, allow_unused=True)


def third_derivative(loss, x, weights):
    (first,) = grad(loss, x, create_graph=True)
    (second,) = grad(loss + first.square().sum(), x, create_graph=True)
    return grad(loss + (first * second).sum(), weights, allow_unused=True)


def vectorised_hessian(loss, x, weights):
    (slope,) = grad(loss, x, create_graph=True)
    return grad(slope, x, randn(3, *x.shape), is_grads_batched=True)


def on_the_backwards_thread(function):
    x, found = torch.empty(0, device=DEVICE, requires_grad=True), []
    x.register_hook(lambda _: found.append(function()))
    grad(x, x, x.detach())
    return found[0]


def put_ahead(thread):
    """Stock's order of adding depends on which thread has made more nodes. Their numbers then do not overlap."""
    x, lead = torch.empty(0, requires_grad=True), on_the_backwards_thread(engine.next_number) - engine.next_number()

    @torch.enable_grad()
    def make(count):
        for _ in range(count + 5000):
            x.view(0)

    make(lead) if thread == "caller" else on_the_backwards_thread(lambda: make(-lead))


def assert_as_stock(make, late, ahead=None):
    def program(use):
        model, loss_of = make()
        use(model)
        with torch.autograd.set_multithreading_enabled(ahead is not None):
            for _ in range(STEPS):
                loss_of(randn(4, 8).requires_grad_()).backward()
            model.zero_grad()
            if ahead:
                put_ahead(ahead)
            with fusenorm.trace() as calls:
                loss = loss_of(x := randn(4, 8).requires_grad_())
            paths.append(graph_paths(call for call in calls if call.op == "graph"))
            return late(loss, x, [weight for weight in model.parameters() if weight.requires_grad])

    paths = []
    training(program)
    assert "kernel" in paths[1]


def small(steps=BLOCKS["residual"], **options):
    return lambda: (model := Model(steps, **options), model)


@pytest.mark.parametrize("late", [penalty, hessian_products, two_first_derivatives, third_derivative])
@pytest.mark.parametrize("block", BLOCKS)
def test_each_use(block, late):
    assert_as_stock(small(BLOCKS[block]), late)


@pytest.mark.parametrize("steps", [*BLOCKS.values(), lambda block, x, c: x + c + block.linear(c).sin()])
def test_a_first_derivative_that_a_block_gives_directly_may_be_a_root_or_be_asked_for(steps):
    def make():
        return (block := Block(steps)), lambda x: block(x, x.detach().requires_grad_()).sin().sum()

    def late(loss, x, weights):
        (slope,) = grad(loss, x, create_graph=True)
        return grad(slope, [x, *weights], randn(4, 8), retain_graph=True), grad(slope.square().sum(), slope)

    assert_as_stock(make, late)


def test_a_term_that_passes_from_block_to_block():
    def steps(block, x, c):
        return block.linear(block.linear(x + c)) + c + c

    assert_as_stock(small(steps, skips=False), hessian_products)


def random_steps(choose):
    """Each step reads the one before, and perhaps an earlier one. The last adds an input, as a residual does."""
    single = [torch.tanh, torch.sin, F.silu, torch.relu, rms, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (8,))]
    kinds = [lambda block, a, b, f=f: f(a) for f in single] + [lambda block, a, b: block.linear(a)] * 4
    kinds += [lambda block, a, b: a + b] * 5 + [lambda block, a, b: a - b, lambda block, a, b: a * b] * 2
    plan = [(choose(kinds), choose(range(n + 2))) for n in range(choose(range(2, 7)))]
    last = choose([0, 1])

    def steps(block, *values):
        values = [*values]
        for step, other in plan:
            values.append(step(block, values[-1], values[other]))
        return block.linear(values[-1]) + values[last]

    return steps


@pytest.mark.parametrize("seed", [*range(10), 142])  # in the last, one node has several terms whose order counts
def test_random_blocks(seed):
    choose = random.Random(seed).choice
    model = small(random_steps(choose), checkpoints=choose([False, False, True]), autocast=choose([False, True]))
    assert_as_stock(model, choose([penalty, hessian_products, two_first_derivatives, third_derivative]))


def test_a_first_derivative_that_a_block_gives_directly_retains_its_gradient():
    def make():
        return (block := Block(lambda block, x: block.linear(x).sin())), lambda x: block(x).square().sum()

    def late(loss, x, weights):
        (slope,) = grad(loss, x, create_graph=True)
        slope.retain_grad()
        slope.square().sum().backward()
        return slope.grad

    assert_as_stock(make, late)


def test_a_vectorised_hessian():
    assert_as_stock(small(), vectorised_hessian)


@pytest.mark.parametrize("ahead", ["caller", "device"])
@pytest.mark.parametrize("late", [penalty, third_derivative])
def test_with_a_thread_for_the_backward(late, ahead):
    assert_as_stock(small(), late, ahead)


@pytest.mark.parametrize("checkpoints, autocast", [(True, False), (False, True), (True, True)])
def test_with_checkpoints_and_autocast(checkpoints, autocast):
    assert_as_stock(small(checkpoints=checkpoints, autocast=autocast), penalty)


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(name):
    def make():
        model, inputs = MODELS[name]()
        return model.requires_grad_(), lambda _: model(**inputs)[0].square().mean()

    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        assert_as_stock(make, hessian_products)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_hook_on_a_result_sees_and_changes_eagers_gradient(block):
    def make():
        model = Model(BLOCKS[block])
        model.layers[1].register_forward_hook(lambda _, __, y: y.register_hook(halved) and None)
        return model, model

    def halved(gradient):
        seen.append(gradient.detach())
        return gradient / 2

    seen = []
    assert_as_stock(make, lambda *given: (penalty(*given), seen[-2:]))


LAST_STEPS = {
    "tanh": torch.tanh,
    "softmax": lambda y: y.softmax(dim=-1),
    "in place": lambda y: F.relu(y, inplace=True),
    "in place, of a saved tensor": lambda y: y.sin().mul(y).exp_(),
}


@pytest.mark.parametrize("is_asked_for", [True, False], ids=["asked for", "retained"])
@pytest.mark.parametrize("last", LAST_STEPS)
def test_a_result_that_the_last_step_saves_gets_that_steps_term(last, is_asked_for):
    """It is its only one."""

    def make():
        block = Block(lambda block, x: LAST_STEPS[last](block.linear(rms(x)) * x))
        return block, lambda x: results.append(block(x)) or results[-1].mul(torch.arange(8, device=DEVICE)).sum()

    def late(loss, x, weights):
        total, y = grad(loss, x, create_graph=True)[0].square().sum(), results[-1]
        if is_asked_for:
            return grad(total, y)
        y.retain_grad()
        total.backward()
        return y.grad.clone(), x.grad

    results = []
    assert_as_stock(make, late)


AROUND_THE_FORWARD = {
    "no cuDNN": lambda: torch.backends.cudnn.flags(enabled=False, allow_tf32=False),
    "an order of attentions": lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION], set_priority=True),
}


@pytest.mark.parametrize("settings", AROUND_THE_FORWARD)
def test_settings_that_hold_for_the_forward_alone(settings):
    def steps(block, x):
        y = F.dropout(F.conv1d(rms(x)[..., None], block.linear.weight[..., None])[None, ..., 0], 0.1)
        return x + (F.scaled_dot_product_attention(y, y, y) if "attention" in settings else y)[0]

    def make():
        def loss_of(x):
            with AROUND_THE_FORWARD[settings]():
                return block(x).sin().sum()

        return (block := Block(steps)), loss_of

    before = running_settings()
    assert_as_stock(make, penalty)
    assert running_settings() == before


def test_an_input_with_several_terms_may_be_overwritten_where_the_compiled_code_has_a_copy():
    def make():
        def loss_of(x):
            y = block(x := x * 1)
            return (x.add_(y) if next(steps) == STEPS else x + y).sin().sum()

        block, steps = Block(lambda block, x: block.linear((x + 1) * (x + 2))), itertools.count()
        return block, loss_of

    assert_as_stock(make, penalty)


def test_any_number_of_other_backwards_may_come_first():
    def late(loss, x, weights):
        (slope,) = grad(loss, x, create_graph=True)
        for _ in range(2 * MOST_IN_VAIN):
            on_the_backwards_thread(list)
        return grad(loss + slope.square().sum(), weights, allow_unused=True)

    assert_as_stock(small(), late)


@pytest.mark.parametrize("late", [penalty, hessian_products, third_derivative])
@pytest.mark.parametrize("block", BLOCKS)
def test_inside_another_backward(block, late):
    """As an adjoint method or an implicit layer takes it."""
    assert_as_stock(
        small(BLOCKS[block]), lambda *given: on_the_backwards_thread(torch.enable_grad()(lambda: late(*given)))
    )


def penalty_with_a_hook(inner):
    """The hook is on the first derivative, so it runs in the middle of the second."""

    def late(loss, x, weights):
        (slope,), found = grad(loss, x, create_graph=True), []
        (scaled := slope * 1e3).register_hook(lambda _: found.append(inner(loss, slope, x)))
        return grad(loss + scaled.square().sum(), weights, allow_unused=True), found

    return late


@pytest.mark.parametrize("block", BLOCKS)
def test_a_hook_may_take_a_first_derivative_of_the_same_graph(block):
    assert_as_stock(small(BLOCKS[block]), penalty_with_a_hook(lambda loss, _, x: grad(loss, x, retain_graph=True)))


def second_derivative(loss, slope, x):
    return grad(slope, x, torch.ones_like(x), retain_graph=True)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_hook_may_take_a_second_derivative_of_the_same_graph(block):
    assert_as_stock(small(BLOCKS[block]), penalty_with_a_hook(second_derivative))


@pytest.mark.parametrize("second", ["outer", "inner"])
def test_a_hooks_backward_may_share_only_some_nodes_and_only_one_of_the_two_have_grafts(second):
    """The shared ones wait in the queue when the hook runs, among others."""

    def late(loss, x, weights):
        (slope,), found = grad(loss, x, create_graph=True), []
        branches = [(x * n).sin().sum() for n in range(16)]
        with_grafts, without = sum(branches[::2], slope.square().sum()), sum(branches)
        outer, inner = (with_grafts, without) if second == "outer" else (without, with_grafts)
        once = branches[14].register_hook(lambda _: once.remove() or found.append(grad(inner, x, retain_graph=True)))
        return grad(outer, x, retain_graph=True), found

    assert_as_stock(small(), late)


def test_a_backward_whose_roots_are_unknown_keeps_its_order_and_the_hooks_says_that_its_bits_may_differ(monkeypatch):
    monkeypatch.setattr(engine, "running_roots", list)
    found = []
    with pytest.warns(UserWarning, match="a running backward has its nodes too"):
        assert_as_stock(small(), penalty_with_a_hook(lambda *given: found.append(second_derivative(*given))))
    torch.testing.assert_close(*found)


def test_a_weight_that_the_second_derivative_does_not_reach_has_no_hook_called():
    def make():
        block = Block(lambda block, x: block.linear(x.sin()))
        return block, lambda x: block(x).mul(2).sum()

    def late(loss, x, weights):
        weights[-1].register_hook(lambda gradient: gradient.clamp(-1, 1))  # the bias. Any sooner, it would run stock
        grad(loss, x, create_graph=True)[0].square().sum().backward()
        return x.grad, [weight.grad for weight in weights]

    with pytest.warns(UserWarning, match="has new hooks on its gradients"):
        assert_as_stock(make, late)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("reached", [0, 1])
def test_an_input_that_the_second_derivative_does_not_reach_has_no_hook_called(reached, checkpoints):
    def make():
        def loss_of(x):
            inputs = [x.tanh(), x.detach().requires_grad_().cos()]
            inputs[1].register_hook(lambda gradient: gradient.clamp(-1, 1))
            inputs = [*(inputs if reached == 0 else inputs[::-1]), torch.ones_like(x)]
            return (checkpoint(block, *inputs, use_reentrant=False) if checkpoints else block(*inputs)).mul(2).sum()

        return (block := Block(lambda block, a, b, c: block.linear(a.sin() * c + b.sin()))), loss_of

    def late(loss, x, weights):
        grad(loss, x, create_graph=True)[0].square().sum().backward()
        return x.grad, [weight.grad for weight in weights]

    assert_as_stock(make, late)


@pytest.mark.parametrize("with_loss", [False, True])
def test_other_code_may_wrap_the_backward_in_between(monkeypatch, with_loss):
    """Ours is then there twice. Without the loss, the last backward meets a graft's nodes and no fused one."""

    def late(loss, x, weights):
        (slope,) = grad(loss, x, create_graph=True)
        return grad(slope.square().sum() + (loss if with_loss else 0), x)

    def make():
        return (block := Block(lambda block, x: block.linear(x).sin())), lambda x: block(x).mul(2).sum()

    for _ in range(2):
        assert_as_stock(make, late)
        run = torch.autograd._engine_run_backward
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda *a, run=run, **k: run(*a, **k))


def test_it_leaves_nothing_behind():
    def late(loss, x, weights):
        (slope,) = grad(loss, x, create_graph=True)
        storages = [StorageWeakRef(y.untyped_storage()) for y in grafted_results(loss)]
        logged.append(loss + slope.square().sum())
        logged[-1].backward()
        freed.append([each.expired() for each in storages])

    freed, logged, run = [], [], torch.autograd._engine_run_backward
    gc.collect()
    gc.disable()
    try:
        assert_as_stock(small(), late)
        assert freed == [[], [True] * 3]
    finally:
        gc.enable()
    for _ in range(MOST_IN_VAIN):
        on_the_backwards_thread(list)
    assert torch.autograd._engine_run_backward is getattr(run, "args", [run])[0]


def grafted_results(loss):
    grafts = [node.metadata[GRAFT] for node in nodes_behind([loss]) if GRAFT in node.metadata]
    return [y for graft in grafts for y in graft.results.values()]
