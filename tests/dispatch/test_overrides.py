"""Other code for PyTorch's operators, registered or assigned at any time."""

import contextlib
import dataclasses
import functools
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end
from support import DEVICE, FP32, assert_same_bits, check, rand

import fusenorm
from fusenorm import Norm, reference
from fusenorm.compat import flaggems
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.passes import allow_list
from fusenorm.ops.activation.functions import activation
from fusenorm.runtime import overrides
from fusenorm.runtime.private import interference

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
KEY = DEVICE.upper()


@contextlib.contextmanager
def registered(name, function, key=KEY):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, function, key)
        yield


def doubling(x, *rest):
    return x + x, x[..., :1], x[..., :1]


def paths_of(function, *args):
    with fusenorm.trace() as calls:
        result = function(*args)
    return result, [call.path for call in calls]


def test_nothing_is_overridden_at_first():
    import torch._dynamo
    import torch._inductor.lowering
    import torch.distributed.tensor

    assert overrides.overridden() <= {"_fused_rms_norm", "_fused_rms_norm_backward"}  # PyTorch's own, with cutlass
    assert overrides._registered is torch.library._impls
    assert f"\n{KEY}: registered" in overrides._dump("aten::native_layer_norm")


@pytest.mark.parametrize(
    ("name", "function", "key"),
    [("native_layer_norm", doubling, KEY), ("layer_norm", lambda x, *rest: x + x, f"Autograd{KEY}")],
)
def test_an_override_is_honoured_from_when_it_is_made_until_it_goes(name, function, key):
    x, scale = rand(4, 16), rand(16)
    check("norm_modulate", x, Norm("layer"), scale=scale)
    with registered(name, function, key):
        got, paths = paths_of(lambda: fusenorm.norm_modulate(x, Norm("layer"), scale=scale))
        check("norm_modulate", x, Norm("rms_unfused"))
    assert paths == ["split"]
    assert_same_bits(got, (x + x) * (1 + scale))
    check("norm_modulate", x, Norm("layer"), scale=scale)


def test_one_override_may_take_the_place_of_another_between_two_calls():
    x = rand(4, 16)
    with registered("tan", torch.sin):
        check("norm_modulate", x, Norm("layer"))
    with registered("native_layer_norm", doubling):
        assert_same_bits(fusenorm.norm_modulate(x, Norm("layer")), x + x)


def test_an_override_for_another_device_changes_nothing():
    with registered("native_layer_norm", doubling, "MPS"):
        check("norm_modulate", rand(4, 16), Norm("layer"))


def test_an_override_from_an_extension_is_found_after_its_import(monkeypatch):
    x = rand(4, 16)
    check("norm_modulate", x, Norm("layer"))
    extension = torch._C._dispatch_library("IMPL", "aten", "")  # as `TORCH_LIBRARY_IMPL`, unknown to `torch.library`
    try:
        extension.impl("native_layer_norm", KEY, doubling, False)
        monkeypatch.setitem(sys.modules, "an_extension", None)
        assert_same_bits(fusenorm.norm_modulate(x, Norm("layer")), x + x)
    finally:
        extension.reset()


def test_a_function_that_is_assigned_counts_too(monkeypatch):
    x = rand(4, 16)
    check("norm_modulate", x, Norm("rms"))
    assert paths_of(activation, "silu", x)[1] == ["kernel"]
    for name in ("rms_norm", "silu"):
        monkeypatch.setattr(F, name, functools.wraps(getattr(F, name))(lambda x, *rest: x + x))
    assert_same_bits(fusenorm.norm_modulate(x, Norm("rms")), x + x)
    assert_same_bits(activation("silu", x), x + x)


OTHERS = {
    "gather": (lambda t, dim, index, **_: t.new_ones(index.shape), "gated_add"),
    "silu": (torch.sin, "group_norm"),
    "native_group_norm": (doubling, "group_norm"),
    "rsqrt": (torch.sin, "channel_norm"),
    "_weight_norm_interface": (lambda v, g, dim=0: (v + v, g.float()), "weight_norm"),
    "_weight_norm": (lambda v, g, dim=0: v + v, "weight_norm"),
}
CALLS = {
    "gated_add": lambda ops, x: ops.gated_add(x, x, x, index=torch.zeros_like(x[..., 0], dtype=torch.long)),
    "group_norm": lambda ops, x: ops.group_norm(x, 2, activation="silu"),
    "channel_norm": lambda ops, x: ops.channel_norm(x, "rms"),
    "weight_norm": lambda ops, x: ops.weight_norm(x, x[:, :1, :1]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_every_operation_yields(name):
    (function, op), x = OTHERS[name], rand(2, 4, 8)
    plain, paths = paths_of(CALLS[op], fusenorm, x)
    with registered(name, function, f"Autograd{KEY}"), fusenorm.trace() as calls:
        got, want = CALLS[op](fusenorm, x), CALLS[op](reference, x)
        assert bool(interference()) == (name == "gather")
    assert (paths, calls[0].path, calls[0].reason) == (["kernel"], "torch", f"PyTorch's {name} is overridden")
    assert_same_bits(got, want)
    assert not torch.equal(got, plain)


def test_an_overridden_backward_gives_the_gradient():
    x = rand(4, 16, dtype=FP32).requires_grad_()
    with registered("native_layer_norm_backward", lambda grad, *rest: (grad + 2, None, None)):
        y, paths = paths_of(fusenorm.norm_modulate, x, Norm("layer"))
        assert torch.autograd.grad(y.sum(), x)[0].eq(3).all()
    assert paths == ["torch"]


def test_an_override_of_sum_is_honoured_in_a_compiled_graph():
    """As `PYTORCH_SUM_INNER_TREE=1` makes one."""

    def first_column(x, *args, **named):
        return x[:, :1].clone() if x.is_floating_point() else torch.tensor(len(x.nonzero()), device=x.device)

    x, backend = rand(4, 16, dtype=FP32), Backend(strict=True)
    compiled = torch.compile(lambda x: x * (x * x).sum(-1, True), backend=backend, dynamic=False)
    with back_end(emulated=False) as graphs:
        assert paths_of(compiled, x.round())[1] == ["kernel"] * 2
        with registered("sum.dim_IntList", first_column):
            got, paths = paths_of(compiled, x)
            assert paths == ["torch", "kernel"]  # the chain, and then its graph
            assert_same_bits(got, x * (x * x)[:, :1])
            compiled(x[:3])
    assert "fusenorm.chain.default" in graphs[0] and "aten.sum.dim_IntList" in graphs[1]


def test_every_operator_that_a_graph_fuses_is_watched():
    names = {op.overloadpacket.__name__ for op in allow_list._ELEMENTWISE if op.namespace == "aten"}
    assert names | {"sum", "mean", "amax"} <= overrides._WATCHED


@pytest.mark.parametrize(("serves", "path"), [(False, "kernel"), (True, "split")])
def test_pytorchs_own_rms_norm_counts_only_on_a_device_that_it_serves(serves, path, fresh, monkeypatch):
    """From torch 2.13, the CuTe DSL's presence registers it for every NVIDIA GPU."""
    registry = pytest.importorskip("torch._native.registry")
    own = pytest.importorskip("torch._native.ops.norm.rmsnorm_impl")
    monkeypatch.setattr(own, "_is_supported", lambda x: serves)
    route = SimpleNamespace(
        op_symbol="_fused_rms_norm", dispatch_key=KEY, active=True, cond_fn=own._fused_rms_norm_cond
    )
    assert {field.name for field in dataclasses.fields(registry._OverrideNode)} >= vars(route).keys()
    monkeypatch.setattr(registry, "_graphs", {"any key": [route]})
    x, original = rand(4, 16), lambda x, shape, weight, eps: (x, x[:, :1].float())
    with registered("_fused_rms_norm", original):
        with torch._subclasses.FakeTensorMode():  # as when a compile is the first to ask
            assert bool(overrides.override_among(overrides.ROW_NORMS["rms"], x.device)) == serves
        assert paths_of(fusenorm.norm_modulate, x, Norm("rms"))[1] == [path]
        with registered("_fused_rms_norm", original, f"Autograd{KEY}"):  # someone else's as well
            assert paths_of(fusenorm.norm_modulate, x, Norm("rms"))[1] == ["split"]


def test_an_operator_in_a_graph_honours_a_later_override():
    x = rand(4, 16)
    compiled = torch.compile(lambda x: fusenorm.norm_modulate(x, Norm("layer")), backend="eager", fullgraph=True)
    assert paths_of(compiled, x)[1] == ["kernel"]
    with registered("native_layer_norm", doubling):
        assert_same_bits(compiled(x), x + x)


@pytest.mark.parametrize("path", ["kernel", "torch"])
@pytest.mark.parametrize("dim", [0, 1])
def test_flaggems_functions_may_be_the_overrides(dim, path, fresh, monkeypatch):
    """On a GPU this includes the self-check, which has to reach the kernels that they displace."""
    v, w_grad, g = rand(4, 4, dtype=FP32).requires_grad_(), rand(4, 4, dtype=FP32), rand(4, dtype=FP32)
    g = g.unsqueeze(1 - dim).requires_grad_()

    def results(function):
        return (w := function(v, g, dim)), *torch.autograd.grad(w, (v, g), w_grad)

    want = results(torch._weight_norm)
    monkeypatch.setenv("FUSENORM_DISABLE", str(int(path == "torch")))
    with (
        registered("_weight_norm_interface", flaggems.weight_norm_interface),
        registered("_weight_norm_interface_backward", flaggems.weight_norm_interface_backward),
        torch.autograd.set_multithreading_enabled(False),
    ):
        got, paths = paths_of(results, torch._weight_norm)
        torch.testing.assert_close(results(fusenorm.weight_norm), want)
    assert paths == [path, path]
    torch.testing.assert_close(got, want)
