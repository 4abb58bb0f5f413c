"""A gradient penalty through compiled graphs, and what being ready for one costs an ordinary backward."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end
from programs import Cube, added_in_place, assert_same, called, graph_paths, one_thread
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, rand
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm.compiler.autograd import backward_node, rerun
from fusenorm.compiler.backend import backend


@pytest.fixture(autouse=True)
def as_for_users(request, device_thread):
    if not GPU:
        request.getfixturevalue("plain_cpu")
    with back_end(real=GPU or "real_inductor" in request.node.name, emulated=False):
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x.tanh()).sin()


class Stack(nn.Module):
    def __init__(self, block, call):
        super().__init__()
        self.first, self.layers, self.call = nn.Linear(8, 8), nn.ModuleList([block(), block()]), call

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def pair(block, call=called):
    torch.manual_seed(0)
    stock = Stack(block, call).to(DEVICE)
    model = copy.deepcopy(stock)
    assert fusenorm.compile(model, strict=True).compiled == ["layers.0", "layers.1"]
    return stock, model


def first_derivative(model, around=contextlib.nullcontext):
    """The loss and its gradient for the input, and the paths that the graphs took."""
    torch.manual_seed(1)
    x = torch.randn(2, 4, 8, device=DEVICE, requires_grad=True)
    with around(), fusenorm.trace() as calls:
        loss = model(x).float().square().mean()
    torch.rand(3, device=DEVICE)
    return loss, torch.autograd.grad(loss, x, create_graph=True)[0], graph_paths(c for c in calls if c.op == "graph")


@one_thread()
def assert_same_penalty(stock, model, around=contextlib.nullcontext):
    found = []
    for each in (stock, model):
        loss, slope, paths = first_derivative(each, around)
        (loss + 1e3 * slope.square().sum()).backward()
        gradients = [weight.grad for weight in each.parameters()]
        found.append([loss, slope, torch.rand(3, device=DEVICE), *each.buffers(), *gradients])
    assert paths == {"kernel"}
    assert_same(found[1], found[0])


@pytest.mark.whole_matrix
def test_a_gradient_penalty_through_real_inductor():
    assert_same_penalty(*pair(Block))


class WithState(Block):
    """As in a GAN's critic. It draws, writes to buffers that it reads, and has batch norm write without saying so."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.utils.parametrizations.spectral_norm(self.linear), nn.BatchNorm1d(4)

    def forward(self, x):
        return F.dropout(self.norm(self.linear(x)), 0.3).sin()


def test_nothing_is_drawn_or_written_twice():
    with torch.backends.cudnn.flags(enabled=False):  # a block that trains cuDNN's batch norm runs eagerly
        assert_same_penalty(*pair(WithState, lambda layer, x: layer(x) + layer(2 * x)))


class Attending(Block):
    def forward(self, x):
        q = self.linear(x)[:, None]
        return x + F.scaled_dot_product_attention(q, q, q)[:, 0]


@contextlib.contextmanager
def autocast_with_plain_attention():
    with torch.autocast(DEVICE, BF16), sdpa_kernel(SDPBackend.MATH):
        yield


def test_the_forwards_autocast_and_attention_hold():
    assert_same_penalty(*pair(Attending), autocast_with_plain_attention)


def test_gradient_checkpointing():
    assert_same_penalty(*pair(Block, checkpointed))


class WithViews(Block):
    """It returns a view of its input, and two views of one result."""

    def forward(self, x):
        y = self.linear(x * 2).sin()
        return x[:1], y[:1], y[1:]


def test_views():
    def call(layer, x):
        a, b, c = layer(x)
        return x.cos() + a * b + c

    assert_same_penalty(*pair(WithViews, call))


class WithAnUnusedResult(Block):
    def forward(self, x):
        return super().forward(x), self.unused(x)


def test_an_incoming_gradient_with_other_strides():
    assert_same_penalty(*pair(Block, lambda layer, x: torch.cat([layer(x), x], -1).sin()[..., ::2]))


def test_a_result_that_the_loss_does_not_use():
    assert_same_penalty(*pair(WithAnUnusedResult, lambda layer, x: layer(x)[0]))


class WithAHiddenFunction(Block):
    def forward(self, x):
        return hidden_cube(self.linear(x))


@torch.compiler.disable
def hidden_cube(x):
    return Cube.apply(x)


def test_a_graph_whose_input_was_overwritten_unannounced_has_a_first_derivative_and_names_the_cause():
    stock, model = pair(Block, added_in_place)
    (_, want, _), (_, got, paths) = first_derivative(stock), first_derivative(model)
    assert_same_bits(got.detach(), want.detach())
    assert paths == {"kernel"}
    with pytest.raises(RuntimeError, match=r"fusenorm: Block has no second derivative, since .*written"):
        torch.autograd.grad(got.square().sum(), model.layers[1].linear.bias)


def test_a_function_has_a_second_derivative_under_the_back_end():
    x = rand(4, dtype=FP32).requires_grad_()
    with pytest.warns(UserWarning, match="runs eagerly, since .*Function"), fusenorm.trace() as calls:
        results = [f(x) for f in (torch.compile(lambda x: Cube.apply(x), backend=backend), Cube.apply)]
    assert [call.path for call in calls] == ["torch"]
    firsts = [torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in results]
    assert_same_bits(*(torch.autograd.grad(first.sum(), x)[0] for first in firsts))


def test_a_function_behind_a_graph_break_leaves_the_rest_compiled():
    assert_same_penalty(*pair(WithAHiddenFunction))


def test_the_back_end_alone_gives_a_third_derivative():
    def function(x):
        return (x * x.sin()).cos()

    found = []
    for each in (function, torch.compile(function, backend=backend, dynamic=True, options={"strict": True})):
        x = torch.linspace(0, 1, 5, device=DEVICE, requires_grad=True)
        with fusenorm.trace() as calls:
            y = each(x)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        found.append(y)
    assert_same(*found)
    assert [call.path for call in calls] == ["kernel"]


def test_a_private_name_that_is_gone_ends_in_eagers_result(monkeypatch):
    monkeypatch.delattr(backward_node, "base_of")
    x = rand(4, dtype=FP32).requires_grad_()
    with pytest.warns(UserWarning, match="runs eagerly, since .*base_of"), fusenorm.trace() as calls:
        (slope,) = torch.autograd.grad(torch.compile(torch.sin, backend=backend)(x).sum(), x, create_graph=True)
    assert_same_bits(torch.autograd.grad(slope.sum(), x)[0], -x.detach().sin())
    assert [call.path for call in calls] == ["torch"]


def test_an_ordinary_step_runs_nothing_again_and_keeps_no_input(monkeypatch):
    storages = []

    def noting(layer, x):
        storages.append(StorageWeakRef((x := x + 1).untyped_storage()))
        return layer(x)

    (_, model), x = pair(Block), rand(2, 4, 8, dtype=FP32)
    model(x).sum().backward()  # which shows that the last gradient is expanded
    model(x)
    monkeypatch.delattr(rerun.Rerun, "run_again")
    for call, freed_by_the_forward in ((noting, False), (lambda *a: checkpoint(noting, *a, use_reentrant=False), True)):
        gc.disable()
        try:
            model.call = call
            with fusenorm.trace() as calls:
                loss = model(x).sum()
            assert [each.expired() for each in storages[-2:]] == [freed_by_the_forward] * 2
            loss.backward()
            assert all(each.expired() for each in storages) and {call.path for call in calls} == {"kernel"}
        finally:
            gc.enable()
