"""What the check of a graph cannot see: a trace that is not eager's, a later change of state, and the backward."""

import copy
import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from compiling import back_end
from programs import graph_paths
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, rand
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm.compiler import import_failure
from fusenorm.compiler.autograd.uses import Uses
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.checking.trial import Trial
from fusenorm.compiler.tracing.graphs import Effects
from fusenorm.ops.chain.source import _offset
from fusenorm.sites.attachment import attached


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.b(self.a(x).cos())


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.layers = nn.ModuleList([block(), block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture(autouse=True)
def as_for_users(request):
    if not GPU:
        request.getfixturevalue("plain_cpu")
    with back_end(real=GPU or "real_inductor" in request.node.name, emulated=False):
        yield


def pair(block, dtype=BF16, strict=True, stack=Stack):
    stock = stack(block).to(DEVICE, dtype).eval()
    model = copy.deepcopy(stock)
    return stock, model, fusenorm.compile(model, strict=strict)


def paths_of(stock, model, x):
    with torch.no_grad(), fusenorm.trace() as calls:
        assert_same_bits(model(x), stock(x))
    return graph_paths(calls)


def assert_same_gradients(stock, model):
    for want, got in zip(stock.parameters(), model.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None)
        if want.grad is not None:
            assert_same_bits(got.grad, want.grad)


def states(report):
    return {graph.state for graph in report.graphs}


class Attending(Block):
    def forward(self, x):
        q = self.a(x).unflatten(-1, (2, 16)).transpose(1, 2)
        return self.b(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2))


def test_a_later_choice_of_attention_is_followed():
    (stock, model, report), x = pair(Attending), rand(2, 40, 32)
    assert paths_of(stock, model, x) == {"kernel"}
    with sdpa_kernel(SDPBackend.MATH):
        assert paths_of(stock, model, x) == {"kernel"}
    assert paths_of(stock, model, x) == {"kernel"} and len(report.graphs) == 2


def test_a_forward_that_is_replaced_on_its_class_is_followed(monkeypatch):
    (stock, model, _), x, forward = pair(Block), rand(8, 32), nn.Linear.forward
    paths_of(stock, model, x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * forward(self, x))
    assert paths_of(stock, model, x) == {"kernel"}


class WithMultiheadAttention(Block):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x):
        return self.a(x) + self.attention(x, x, x, need_weights=False)[0]


class WithNumpy(Block):
    def forward(self, x):
        return self.a(x) * torch.from_numpy(np.exp(np.sin(np.arange(32, dtype=np.float32) / 7))).to(x)


class WithAnAverage(Block):
    """Its state is too large to be copied for the check unless it is known to be written."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(16384, 32))

    def forward(self, x):
        self.average.data.mul_(0.5).add_(x[0, 0])
        return self.a(x) + self.average[0]


@pytest.mark.parametrize("block", [WithMultiheadAttention, WithNumpy, WithAnAverage])
def test_code_that_dynamo_would_trace_in_another_way(block):
    stock, model, report = pair(block, FP32)
    assert paths_of(stock, model, rand(2, 9, 32, dtype=FP32)) == {"kernel"} and states(report) == {"equal"}


class WithAMarker(Block):
    def forward(self, x):
        y = self.a(x)
        return self.b(y) * (y != "Rep") + 2 * (y == "Rep") + (y == 0) - 3 * (y != x)


def test_comparing_a_tensor_with_text_breaks_no_graph():
    stock, model, report = pair(WithAMarker, FP32)
    assert paths_of(stock, model, rand(2, 9, 32, dtype=FP32)) == {"kernel"}
    assert [graph.state for graph in report.graphs] == ["equal"]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: torch.addcdiv(a, a.cos(), a, value=0.3),
        lambda a: a.clone().addcmul_(a, a, value=0.3),
        lambda a: a.cos().add_(a, alpha=0.3),
        lambda a: a.view(2, 4, 32)[..., :16] @ a[:16].expand(3, 16).T,
        lambda a: a.view(4, 2, 32).transpose(0, 1) @ a[:32],
        lambda a: a[:8] @ a.view(4, 8, 8),
        lambda a: torch.linalg.svdvals(a.view(16, 16).float()),
    ],
)
def test_a_call_that_tracing_would_spell_in_another_way_stays_whole(function):
    x, own = rand(256), Backend(strict=True)
    assert_same_bits(torch.compile(function, backend=own, fullgraph=True)(x), function(x))
    assert [outcome.state for outcome in own.outcomes] == ["equal"]


class Untraceable(Block):
    def forward(self, x):
        for _ in range(2):
            if (x := self.a(x)).sum() > 1e9:
                break
        return x


def test_a_block_that_runs_no_graph_is_reported():
    (stock, model, report), x = pair(Untraceable, strict=False), rand(8, 32)
    with pytest.warns(UserWarning, match="Untraceable runs eagerly, since Dynamo could not trace it") as warned:
        assert paths_of(stock, model, x) == {"torch"}
    assert len([w for w in warned if "fusenorm" in str(w.message)]) == 1 and states(report) == {"eager"}


def test_a_padded_batch_of_pytorchs_encoder_is_nested():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    stock, model, _ = pair(layer, FP32, stack=lambda layer: nn.TransformerEncoder(layer, 2))
    x, padding = rand(2, 9, 32, dtype=FP32), (torch.arange(9) >= torch.tensor([[9], [5]])).to(DEVICE)
    with torch.no_grad(), fusenorm.trace() as calls:
        assert_same_bits(*(each(x, src_key_padding_mask=padding) for each in (model, stock)))
    assert {call.reason for call in calls} == {"it was given a nested tensor"}


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "forward mode": tangent,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
}
if HAS_TORCHSCRIPT := hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRANSFORMS["jit.trace"] = lambda model, x: torch.jit.trace(model, x)(x)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_runs_stock_code_and_spoils_nothing(name):
    (stock, model, _), x = pair(Block, FP32), rand(8, 32, dtype=FP32)
    with torch.no_grad():
        model(x)
        assert_same_bits(TRANSFORMS[name](model, x), TRANSFORMS[name](stock, x))
    assert paths_of(stock, model, x) == {"kernel"}


def test_inference_mode():
    (stock, model, report), x = pair(Block), rand(8, 32)
    with torch.inference_mode():
        assert paths_of(stock, model, x) == {"kernel"} and states(report) == {"equal"}


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("way_in", [fusenorm.patch, fusenorm.compile])
@pytest.mark.filterwarnings("ignore:fusenorm. .*could not trace it")
def test_scripted_parts_are_left_alone(way_in):
    model, x = Stack(lambda: torch.jit.script(Block())).to(DEVICE).requires_grad_(False), rand(8, 32, dtype=FP32)
    want = model(x)
    assert not [name for name in way_in(model).patched if name.startswith("layers")]
    assert_same_bits(model(x), want)


def test_a_lazy_module():
    class Lazy(Block):
        def __init__(self):
            super().__init__()
            self.a = nn.LazyLinear(32)

    model, x = Stack(Lazy).to(DEVICE), rand(8, 32, dtype=FP32)
    report = fusenorm.compile(model, strict=True)
    with torch.no_grad():
        got = model(x)
        fusenorm.unpatch(model)
        assert_same_bits(got, model(x))
    assert states(report) == {"equal"}


def test_without_dynamos_names_the_model_runs_as_it_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "fusenorm.compiler.tracing.scope", None)
    monkeypatch.setattr("fusenorm.entry.import_failure", import_failure.__wrapped__)
    with pytest.warns(UserWarning, match="no block is compiled, since this release of PyTorch lacks"):
        stock, model, report = pair(Block, strict=False)
    assert paths_of(stock, model, rand(8, 32)) == set() and list(report.skipped) == ["layers.0", "layers.1"]


def test_unpatch_frees_the_compiled_code():
    stock, model, _ = pair(Block)
    paths_of(stock, model, rand(8, 32))
    (graph,) = attached(model.layers[0]).ways[-1]._ways[-1].backend._graphs
    code = weakref.ref(graph._compiled)
    fusenorm.unpatch(model)
    gc.collect()
    assert code() is None


def test_the_check_rewinds_only_the_generators_that_the_graph_draws_from():
    before = torch.get_rng_state()
    Trial([], Effects([], [])).outcome(lambda: [torch.rand(1)])
    assert not torch.equal(torch.get_rng_state(), before)


class WithAnFp32Router(Block):
    def forward(self, x):
        with torch.autocast(DEVICE, enabled=False):
            gate = self.a(x.float()).sigmoid()
        return self.b(gate).float()


def test_real_inductor_keeps_an_fp32_regions_gradients_and_can_retain_the_graph():
    (stock, model, report), x = pair(WithAnFp32Router, FP32), rand(8, 32, dtype=FP32)
    for each in (stock, model):
        with torch.autocast(DEVICE, BF16):
            loss = each(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(stock, model)
    assert states(report) == {"equal"}


class TwoStreams(Block):
    def forward(self, streams):
        x, text = streams
        return self.a(x + text), self.b(text.cos())


def test_weights_that_lead_only_to_an_unused_output_get_no_gradient():
    (stock, model, report), streams = pair(TwoStreams, FP32), (rand(8, 32, dtype=FP32), rand(8, 32, dtype=FP32))
    for each in (stock, model):
        sum(layer(streams)[0].square().sum() for layer in each.layers).backward()
    assert_same_gradients(stock, model)
    assert model.layers[1].b.weight.grad is None and states(report) == {"equal"}


def gives_views_of_one_result(block, x, y):
    h = block.a(y)
    return h[:1], block.b(y), h[1:]


def gives_a_view_of_an_input(block, x, y):
    return block.a(y), block.b(y), x.t()


@pytest.mark.parametrize("forward", [gives_views_of_one_result, gives_a_view_of_an_input])
def test_whichever_result_the_loss_uses_the_same_tensors_get_gradients(forward):
    stock, model, report = pair(type("Own", (Block,), {"forward": forward}), FP32)
    data = rand(2, 8, 32, dtype=FP32)

    def gradients(block, used):
        x, y = (t.clone().requires_grad_() for t in data)
        results = block(x, y)
        loss = sum(results[i].square().sum() for i in used)
        return torch.autograd.grad(loss, [x, y, *block.parameters()], allow_unused=True)

    for used in ([0], [1], [2], [0, 2]):
        with fusenorm.trace() as calls, mock.patch.object(Uses, "why_stock", return_value=""):  # each is a surprise
            ours = gradients(model.layers[0], used)
        assert graph_paths(calls) == {"kernel"}
        for got, want in zip(ours, gradients(stock.layers[0], used), strict=True):
            assert (got is None) == (want is None)
            if want is not None:
                assert_same_bits(got, want)
    assert states(report) == {"equal"}


def test_a_hook_can_ask_for_the_gradient_of_what_it_saw():
    (stock, model, _), x, seen = pair(Block), rand(8, 32), []
    for each in (stock, model):
        each.layers[0].a.register_forward_hook(lambda module, inputs, y: seen.append(y))
        with fusenorm.trace() as calls:
            loss = each(x).float().square().sum()
        seen[-1].retain_grad()
        loss.backward()
    assert_same_bits(seen[1].grad, seen[0].grad)
    assert [call.path for call in calls] == ["torch", "kernel"]


def test_an_offset_within_a_row_has_64_bits_where_it_needs_them():
    assert ["int64" in _offset("column", [(24, stride), (128, 1)]) for stride in (2**26, 2**27)] == [False, True]
