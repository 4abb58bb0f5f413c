"""A checkpoint's recomputation must save what its forward did, whichever graph Dynamo would choose by then."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end
from programs import Layer, assert_compiled_once_watched, assert_same, randn, training, what_ran
from support import DEVICE
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusenorm
from fusenorm.compiler.backend import backend

pytestmark = pytest.mark.usefixtures("plain_cpu", "device_thread")
checkpointed = functools.partial(checkpoint, use_reentrant=False)
CHANGED = "recomputation meets other settings"


class WholeLayer(Layer):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.0, self.training)


class BrokenLayer(WholeLayer):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return self.norm(x).sin() * x


class ScaledLayer(Layer):
    def forward(self, x, factor):
        return super().forward(x) * factor


class Encoder(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.blocks = nn.ModuleList(layer() for _ in range(2)).to(DEVICE)

    def forward(self, x):
        return functools.reduce(lambda x, block: checkpointed(block, x), self.blocks, x).sum(1)


def tokens(length=5):
    return randn(4, length, 8).requires_grad_()


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def queries_and_documents(model):
    """The second forward of one step brings a new length, and with it a graph that also fits the first."""
    for step in range(8):
        (model(tokens()) @ model(tokens(5 if step < 6 else 7)).T).logsumexp(1).sum().backward()
    return gradients(model)


@pytest.mark.parametrize("layer", [WholeLayer, BrokenLayer])
def test_a_newer_graph_does_not_take_an_older_forwards_recomputation(layer):
    assert_compiled_once_watched(training(lambda use: queries_and_documents(use(Encoder(layer)))))


def test_nor_does_it_under_the_back_end():
    def run(prepare):
        torch.manual_seed(0)
        for block in (model := Encoder()).blocks:
            prepare(block)
        return queries_and_documents(model)

    want = run(lambda block: None)
    with back_end(emulated=False, stock_first=True), fusenorm.trace() as calls:
        got = run(lambda block: block.compile(backend=backend))
    assert_same(got, want)
    assert what_ran(calls).compiled


@contextlib.contextmanager
def scaled(model):
    """As diffusers scales a LoRA for the length of a forward. Eager recomputes with the other value."""
    for block in model.blocks:
        block.norm.eps *= 100
    yield
    for block in model.blocks:
        block.norm.eps /= 100


@contextlib.contextmanager
def frozen_afterwards(model):
    model.requires_grad_()
    yield
    model.blocks[1].linear.bias.requires_grad_(False)


SETTINGS = {
    "attention": lambda model: sdpa_kernel(SDPBackend.MATH),
    "cuDNN": lambda model: torch.backends.cudnn.flags(enabled=False),
    "the default device": lambda model: torch.device(DEVICE),
    "a frozen bias": frozen_afterwards,
}


def changed_between_the_passes(around_the_forward, layer, first_step=0):
    def program(use):
        model = use(Encoder(layer))
        for step in range(first_step + 4):
            with around_the_forward(model) if step >= first_step else contextlib.nullcontext():
                loss = model(tokens()).norm()
            loss.backward()
        return gradients(model)

    with pytest.warns(UserWarning) as caught:
        ran = training(program)
    assert any(CHANGED in reason for reason in ran.reasons), ran
    return ran, [str(each.message) for each in caught if "may not be eager's" in str(each.message)]


@pytest.mark.parametrize("layer", [WholeLayer, BrokenLayer])
@pytest.mark.parametrize("setting", [*SETTINGS, "an attribute"])
def test_what_holds_only_around_the_forward_keeps_a_block_stock(setting, layer):
    _, doubts = changed_between_the_passes(SETTINGS.get(setting, scaled), layer)
    assert not doubts


@contextlib.contextmanager
def evaluating_afterwards(model):
    model.train()
    yield
    model.eval()


@pytest.mark.parametrize("layer", [WholeLayer, BrokenLayer])
@pytest.mark.parametrize("setting", [evaluating_afterwards, frozen_afterwards])
def test_a_late_change_is_recomputed_as_its_forward_ran_and_warns(setting, layer):
    ran, doubts = changed_between_the_passes(setting, layer, first_step=5)
    assert ran.compiled and doubts


@pytest.mark.parametrize("arranged", [lambda x: x.transpose(0, 1), lambda x: x[:1].expand(5, 4, 8)])
def test_offloading_that_begins_late_and_changes_an_inputs_strides(arranged):
    def program(use):
        model = use(Encoder())
        for step in range(5):
            packing = saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t)
            with packing if step == 4 else contextlib.nullcontext():
                loss = model(arranged(randn(4, 4, 8).requires_grad_())).norm()
            loss.backward()
        return gradients(model)

    with pytest.warns(UserWarning, match=CHANGED):
        assert training(program, real=True).compiled


@pytest.mark.parametrize("layer", [WholeLayer, BrokenLayer])
def test_the_backwards_thread_may_have_another_number_of_cpu_threads(layer, request):
    """As it has once a `DataLoader` has started its thread for pinning."""
    usual = torch.get_num_threads()

    def backward(loss, threads):
        loss.register_hook(lambda _: torch.set_num_threads(threads))
        loss.backward()

    def program(use):
        model = use(Encoder(layer))
        for _ in range(5):
            backward(model(tokens()).norm(), usual + 1)
        return gradients(model)

    request.addfinalizer(lambda: backward(tokens().sum(), usual))
    assert_compiled_once_watched(training(program))


@pytest.mark.parametrize("layer", [WholeLayer, BrokenLayer])
def test_a_processs_first_attention_may_come_after_a_block(layer, request):
    """On an H100 it changes the order of the back ends, as it does after a UNet's first residual block."""
    usual = torch._C._get_sdp_priority_order()
    request.addfinalizer(functools.partial(torch._C._set_sdp_priority_order, usual))

    def program(use):
        model = use(Encoder(layer))
        torch._C._set_sdp_priority_order(usual[::-1])
        for _ in range(5):
            loss = model(tokens()).norm()
            torch._C._set_sdp_priority_order(usual)
            loss.backward()
        return gradients(model)

    assert_compiled_once_watched(training(program))


def test_a_factor_that_differs_between_blocks():
    """As a LoRA's does with peft's `alpha_pattern`. Its second value is traced inside the checkpoint."""

    def program(use):
        blocks = use(nn.ModuleList(ScaledLayer() for _ in range(2)).to(DEVICE))
        for _ in range(5):
            checkpointed(blocks[1], checkpointed(blocks[0], tokens(), 0.3), 0.7).norm().backward()
        return gradients(blocks)

    assert_compiled_once_watched(training(program))


def test_a_weight_that_changes_its_dtype_between_the_passes_is_an_error_as_in_eager():
    fusenorm.compile(model := Encoder(), wait=True)
    with back_end(emulated=False, stock_first=True):
        for _ in range(4):
            model(tokens()).norm().backward()
        loss = model(tokens()).norm()
        model.half()
        with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"as torch.float16 .* as torch.float32"):
            loss.backward()


@pytest.mark.filterwarnings(f"ignore:.*{CHANGED}")
def test_a_flop_counter_around_one_backward():
    def program(use):
        model = use(Encoder())
        for step in range(5):
            with fusenorm.trace() as calls:
                loss = model(tokens()).norm()
            with FlopCounterMode(display=False) if step == 4 else contextlib.nullcontext():
                loss.backward()
        last_forwards.append(what_ran(calls))
        return gradients(model)

    last_forwards = []
    with torch.autograd.set_multithreading_enabled(False):  # the stand-in for a device's thread would lack the mode
        training(program)
    last_forwards[1].assert_all_compiled()


def test_a_block_that_was_stock_for_a_hook_stays_so_in_a_checkpoint_of_several():
    def program(use):
        model, features = use(nn.Sequential(Layer(), Layer(), Layer()).to(DEVICE)), []
        for _ in range(5):
            with model[0].linear.register_forward_hook(lambda *call: features.append(call[-1])):
                loss = checkpointed(model, tokens()).norm() + features.pop().norm()
            loss.backward()
        return gradients(model)

    assert training(program).compiled == 2 * 4  # the backward's thread is not traced
