"""The check of each graph, and what the back end does when a graph fails it."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end
from support import DEVICE, FP32, GPU, assert_same_bits, rand
from torch._inductor import config, lowering

import fusenorm
from fusenorm.compiler import inductor
from fusenorm.compiler.backend import Backend, backend
from fusenorm.compiler.checking.trial import Trial
from fusenorm.compiler.lowerings import floats
from fusenorm.eager.elementwise import ENTRIES


@pytest.fixture(autouse=True)
def as_for_users(request):
    if not GPU:
        request.getfixturevalue("plain_cpu")


def compiled(function, **settings):
    own = Backend(**settings)
    return torch.compile(function, backend=own, dynamic=False), own.outcomes


def product(x, y):
    return (x + y).atan() * y


@pytest.fixture
def wrong_entry(monkeypatch):
    monkeypatch.setitem(
        ENTRIES, "mul", ENTRIES["mul"]._replace(formula=lambda m, a, b: m.div(a, m.div(m.number(1.0), b)))
    )


def test_a_wrong_entry_is_caught_and_named(wrong_entry):
    x, y = rand(2, 64, dtype=FP32), rand(2, 64, dtype=FP32)
    with back_end(real=True, emulated=False), fusenorm.trace() as calls:
        function, outcomes = compiled(product)
        with pytest.warns(UserWarning, match=r"differs from eager, first in mul at .*test_backend.py:\d+") as warned:
            results = function(x, y), function(x, y)
    assert len([w for w in warned if "fusenorm" in str(w.message)]) == 1
    assert [outcome.state for outcome in outcomes] == ["eager"] and [call.path for call in calls] == ["torch"] * 2
    for got in results:
        assert_same_bits(got, product(x, y))


def off_by_one(graph, inputs):
    return lambda *inputs: [y + 1 for y in graph(*inputs)]


def wrong_backward(graph, inputs):
    return lambda *inputs: [y + (y - y.detach()) for y in graph(*inputs)]


def refuses(graph, inputs):
    raise ValueError("no lowering")


def fails_later(graph, inputs):
    return lambda *inputs: 1 / 0


FAULTS = {
    off_by_one: "differs from eager",
    wrong_backward: "first in the gradient of x",
    refuses: "could not be compiled: ValueError: no lowering",
    fails_later: "compiled code failed: ZeroDivisionError",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_graph_that_fails_runs_eagerly_or_raises(fault, monkeypatch):
    x, y = rand(3, 8).requires_grad_(), rand(3, 8)
    monkeypatch.setattr(inductor, "compiled", fault)
    with back_end(real=True, emulated=False):
        with pytest.warns(UserWarning, match=FAULTS[fault]):
            got = compiled(product)[0](x, y)
        with pytest.raises(RuntimeError, match=f"strict: .*{FAULTS[fault]}"):
            compiled(product, strict=True)[0](x, y)
    assert_same_bits(got, want := product(x, y))
    assert_same_bits(*(torch.autograd.grad(t.sum(), x)[0] for t in (got, want)))


def shifts_in_place(x, y):
    x.add_(y)
    return y + 1


def scales_in_place(x, y):
    x.mul_(y)
    return y + 1


@pytest.mark.parametrize("function", [shifts_in_place, scales_in_place])
@pytest.mark.parametrize("needs_one", [True, False], ids=["has a gradient", "gains one"])
def test_a_graph_that_writes_to_an_input_with_a_gradient_runs_eagerly(function, needs_one):
    def gradients(run):
        run(x := data * 1, y)
        return torch.autograd.grad(x.sum(), [data, y][not needs_one :])

    data, y = rand(3, 8, dtype=FP32).requires_grad_(needs_one), rand(3, 8, dtype=FP32).requires_grad_()
    with back_end(emulated=False), pytest.warns(UserWarning, match="writes to an input that has a gradient"):
        run, outcomes = compiled(function)
        got = gradients(run)
    assert [outcome.state for outcome in outcomes] == ["eager"]
    for pair in zip(got, gradients(function), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", ["constrain_to_fake_tensor", "fallback_handler", "broadcast_tensors"])
def test_a_private_name_that_is_gone_ends_in_eagers_result(name, monkeypatch):
    x, y = rand(3, 8, dtype=FP32), rand(3, 8, dtype=FP32)
    kept = {key: value for key, value in vars(lowering).items() if key != name}
    for user in (inductor, floats):
        monkeypatch.setattr(user, "lowering", type("lowering", (), kept))
    with back_end(real=True, emulated=False), pytest.warns(UserWarning, match=f"could not be compiled.*{name}"):
        assert_same_bits(compiled(product)[0](x, y), product(x, y))


def test_inductor_keeps_the_draws_in_their_order():
    """It fuses the first step with the last, which reads the later draw."""

    def function(a, b):
        return (a * a) @ b, torch.native_dropout(b, 0.5, True)[0], a + torch.native_dropout(b @ b, 0.5, True)[0]

    with back_end(real=True, emulated=False):
        ours, outcomes = compiled(function, strict=True)
        ours(rand(8, 8, dtype=FP32), rand(8, 8, dtype=FP32))
    assert [outcome.state for outcome in outcomes] == ["equal"]


def test_the_check_draws_and_writes_nothing_twice():
    def function(x, total, norm):
        total += x.sum()
        x.mul_(2)
        return F.dropout(norm(x), 0.5) + torch.randn_like(x)

    def outcome(function):
        torch.manual_seed(1)
        x, total, norm = (
            rand(4, 8, dtype=FP32),
            torch.zeros((), device=DEVICE),
            torch.nn.InstanceNorm1d(4, device=DEVICE),
        )
        return function(x, total, norm), function(x, total, norm), x, total, rand(3)

    with back_end(emulated=False):
        ours, outcomes = compiled(function, strict=True)
        for got, want in zip(outcome(ours), outcome(function), strict=True):
            assert_same_bits(got, want)
    assert {outcome.state for outcome in outcomes} == {"equal"}


def test_it_is_only_close_where_eager_does_not_repeat_itself(monkeypatch):
    def with_noise(trial, run, outcome=Trial.outcome):
        return outcome(trial, lambda x: [y + 1e-6 * torch.randn(64, generator=own).to(y) for y in run(x)])

    own = torch.Generator().manual_seed(1)
    monkeypatch.setattr(Trial, "outcome", with_noise)
    with back_end(emulated=False):
        function, outcomes = compiled(lambda x: x.cos(), strict=True)
        function(rand(64, dtype=FP32))
    assert [outcome.state for outcome in outcomes] == ["close"]


def test_bad_input_raises_eagers_error_and_spoils_nothing():
    with back_end(emulated=False):
        function, outcomes = compiled(lambda x: torch.linalg.cholesky(x) * 2, strict=True)
        with pytest.raises(torch.linalg.LinAlgError):
            function(-torch.eye(3, device=DEVICE))
        function(torch.eye(3, device=DEVICE))
    assert [outcome.state for outcome in outcomes] == ["equal"]


def test_an_input_that_is_no_longer_aligned_runs_eagerly():
    x = rand(65, dtype=FP32)
    with back_end(emulated=False), fusenorm.trace() as calls:
        function, _ = compiled(lambda x: x.cos().sum() + x.sum())
        function(x[:64]), function(x[1:])
    assert [call.path for call in calls] == ["kernel", "torch"]


def writes_then_reads(x, other, scale):
    x += scale
    return other * scale


PAIRS = {
    "apart": lambda t: (t[:4].clone(), t[4:].clone()),
    "neighbours": lambda t: (t[:4], t[4:]),
    "overlapping": lambda t: (t[:4], t[2:6]),
    "twins": lambda t: (t[:4], t[:4]),
}


def run_on_pair(function, pair, data, training):
    """With `training`, another input has a gradient."""
    scale = data[0].clone().requires_grad_(training)
    x, other = PAIRS[pair](whole := data.clone())
    y = function(x, other, scale)
    return y, x, whole, *(torch.autograd.grad(y.square().sum(), scale) if training else ())


def writes_then_scales(x, other, scale):
    x.add_(1)
    return (x + other) * scale


@pytest.mark.parametrize("training", [False, True])
def test_a_call_whose_written_input_shows_in_another_runs_eagerly(training):
    data = rand(8, 4, dtype=FP32).mul(8).round()  # whole numbers add up alike in any order
    stock = writes_then_scales if training else writes_then_reads
    with back_end(real=True, emulated=False), fusenorm.trace() as calls:
        function, outcomes = compiled(stock, strict=True)
        for pair in PAIRS:
            results = [run_on_pair(f, pair, data, training) for f in (function, stock)]
            for got, want in zip(*results, strict=True):
                assert_same_bits(got, want)
    assert [outcome.state for outcome in outcomes] == ["equal"]
    assert [call.path for call in calls] == ["kernel", "torch" if training else "kernel", "torch", "torch"]


def test_a_call_whose_written_input_shows_in_a_weight_runs_eagerly():
    def run(function, shared):
        weight = torch.nn.Parameter(data.clone(), requires_grad=False)
        return function(weight.data if shared else data.clone(), weight, data[0].clone())

    data = rand(4, 4, dtype=FP32)
    with back_end(real=True, emulated=False), fusenorm.trace() as calls:
        function, _ = compiled(writes_then_reads, strict=True)
        for shared in (False, True):
            assert_same_bits(run(function, shared), run(writes_then_reads, shared))
    assert [call.path for call in calls] == ["kernel", "torch"]


def test_a_graph_that_is_traced_on_such_inputs_is_not_compiled():
    data = rand(8, 4, dtype=FP32)
    with back_end(emulated=False), pytest.warns(UserWarning, match="mutates an input that aliases another"):
        function, outcomes = compiled(writes_then_reads)
        for pair in reversed(PAIRS):
            results = [run_on_pair(f, pair, data, False) for f in (function, writes_then_reads)]
            for got, want in zip(*results, strict=True):
                assert_same_bits(got, want)
    assert [outcome.state for outcome in outcomes] == ["eager"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("writes", [False, True])
def test_inputs_that_share_memory_and_are_only_read_stay_compiled(mode, dynamic, writes):
    """As the two halves that one of Flux's blocks hands to the next: in one buffer, but not views to autograd."""

    def joined(text, image, total):
        if writes:
            total.data.add_(1)
        return torch.cat([text, image], 1).mul(total)

    data, scale = rand(2, 9, 8, dtype=FP32), rand(8, dtype=FP32)
    with back_end(emulated=False), mode(), fusenorm.trace() as calls:
        function = torch.compile(joined, backend=(owner := Backend(strict=True)), dynamic=dynamic)
        halves = [half.data.requires_grad_(mode is torch.enable_grad) for half in data.clone().split([3, 6], 1)]
        got, want = scale.clone(), scale.clone()
        assert_same_bits(function(*halves, got), joined(*halves, want))
    assert_same_bits(got, want)
    assert [outcome.state for outcome in owner.outcomes] == ["equal"] and [call.path for call in calls] == ["kernel"]


def two_faced(x):
    return x.float().mul(3).to(x.dtype).add(x) if torch.compiler.is_compiling() else x * 4.01


def test_the_branch_for_eager_mode_is_the_one_compiled():
    x = rand(64)
    with back_end(emulated=False):
        function, outcomes = compiled(lambda x: two_faced(x.cos()), strict=True)
        assert_same_bits(function(x), two_faced(x.cos()))
        assert [outcome.state for outcome in outcomes] == ["equal"]
        assert not torch.equal(torch.compile(two_faced, backend="eager")(x), two_faced(x))
        assert_same_bits(torch.compile(two_faced, backend=backend, fullgraph=True)(x), two_faced(x))


def test_under_fullgraph_a_branch_for_compilers_is_taken_where_eagers_cannot_be_traced():
    def function(x):
        return x.cos() if torch.compiler.is_compiling() or x.sum() > -1e9 else x

    with back_end(emulated=False), pytest.warns(UserWarning, match="with fullgraph=True, function in"):
        torch.compile(function, backend=backend, fullgraph=True)(rand(64))


def test_a_setting_of_inductors_that_is_gone_stops_the_compile(monkeypatch):
    monkeypatch.setitem(inductor._SETTINGS, "renamed", False)
    with back_end(real=True, emulated=False), pytest.raises(RuntimeError, match="Inductor has no setting renamed"):
        compiled(torch.cos, strict=True)[0](rand(3))


def test_no_setting_or_table_of_inductors_changes():
    def state():
        return config.get_config_copy(), dict(lowering.lowerings), set(lowering.fallbacks), dict(os.environ)

    with back_end(real=True, emulated=False):
        compiled(torch.cos, strict=True)[0](rand(3))  # Inductor's first compile finishes its own set-up
        before = state()
        compiled(lambda x: F.layer_norm(x, (8,)).softmax(-1) @ x.T, strict=True)[0](rand(3, 8))
        assert state() == before


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="options are strict and cuda_graphs, not max_autotune"):
        torch.compile(torch.cos, backend=backend, options={"max_autotune": True})(rand(3))


PROGRAM = """
import torch, fusenorm
from torch._dynamo.utils import counters
device = "cuda" if torch.cuda.is_available() else "cpu"
block = lambda: torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.GELU())
model, x = torch.nn.Sequential(block(), block()).to(device).requires_grad_(False), torch.ones(3, 8, device=device)
want, report = model(x), fusenorm.compile(model, strict=True)
print(torch.equal(model(x), want), [graph.state for graph in report.graphs], counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_second_process_reuses_the_cache(tmp_path, pytestconfig):
    paths = os.pathsep.join([str(pytestconfig.rootpath / "src"), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths, "TRITON_INTERPRET": "0"}
    printed = [subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, text=True) for _ in range(2)]
    assert printed == ["True ['equal'] 0\n", "True ['equal'] 1\n"]
