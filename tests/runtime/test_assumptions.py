"""What fusenorm assumes of other projects' private names: that it holds today, and the way out when it stops."""

import importlib.util
import inspect
import os
import pkgutil
import sys
from types import FunctionType, SimpleNamespace

import mock_driver
import offline
import pytest
import torch
import triton
import triton_changes
from accelerate.hooks import ModelHook as AccelerateHook
from accelerate.hooks import add_hook_to_module
from diffusers.hooks import HookRegistry, ModelHook
from mock_driver import mocks_the_driver
from support import BF16, DEVICE, FP32, GPU, check, rand
from tiny import TINY, assert_same_results, run
from torch import nn
from torch.nn.modules import module as torch_module

import fusenorm
from fusenorm import Norm
from fusenorm.dispatch import core
from fusenorm.eager import aten
from fusenorm.patching.registry import FUNCTIONS
from fusenorm.recognition import attributes
from fusenorm.runtime import device, dynamo, private
from fusenorm.runtime.launch import CompileFailure, Integer, Pointer
from fusenorm.sites import slots


def a_launch():
    """It has absent operands, nested tuples, constants, and integers and floats at run time."""
    x = torch.empty(3, 5, 64, dtype=BF16)
    (launch,) = offline.launches_of(fusenorm.norm_modulate, x=x, norm=Norm("rms", eps=0.25), shift=x[:, :1])
    slots = [slot for slot, view in enumerate(launch.views) if view is not None]
    return launch, {slot: 2**40 + 4096 * slot for slot in reversed(slots)}


def run_time_values(tree, address):
    if isinstance(tree, tuple):
        return [value for branch in tree for value in run_time_values(branch, address)]
    if isinstance(tree, Integer):
        return [tree.value]
    return [address] if isinstance(tree, Pointer) else [tree] if isinstance(tree, float) else []


@mocks_the_driver
@pytest.mark.parametrize(
    "change", ["nothing", "stream_and_function_swapped", "another_argument", "hooks_required", "source_frozen"]
)
def test_the_driver_gets_the_same_launch_whichever_launcher_triton_allows(change, compiling_process):
    launch, addresses = a_launch()
    (got,) = compiling_process(mock_driver.launched, launch, addresses, getattr(triton_changes, change))
    arguments = enumerate(launch.views + launch.arguments)
    want = [value for slot, argument in arguments for value in run_time_values(argument, addresses.get(slot))]
    assert got.direct == (change == "nothing")
    assert (got.grid, got.block) == ((launch.programs, 1, 1), (32 * launch.warps, 1, 1))
    assert (got.stream, got.function) == (mock_driver.STREAM, mock_driver.FUNCTION)
    assert got.parameters == [*want, 0, 0]  # Triton adds two scratch buffers


@mocks_the_driver
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("tensors_required", "must have data_ptr"),
        ("source_takes_other_arguments", "positional arguments"),
        ("fusion_option_renamed", "ignored enable_fp_fusion=False"),
    ],
)
def test_a_triton_that_cannot_be_used_is_found_out_before_any_launch(change, message, compiling_process):
    """test_paths.py shows that this exception leads to the "torch" path."""
    with pytest.raises(CompileFailure, match=message):
        compiling_process(mock_driver.launched, *a_launch(), getattr(triton_changes, change))


@pytest.mark.parametrize(("release", "doubted"), [("3.6.0", False), ("3.7.1", True), ("3.60.0", True)])
def test_a_triton_that_has_run_on_no_gpu_must_pass_the_self_check(release, doubted, plain_cpu, monkeypatch):
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert device.facts(torch.device("cuda")).untested == doubted


def test_a_triton_that_cannot_be_imported_leaves_the_torch_path(fresh, monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so: undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")
    check("gated_add", x := rand(2, 8), x, path="torch")
    assert "undefined symbol" in device.facts(x.device).no_kernels


def private_without(owner, name, monkeypatch):
    """A second copy of the module, imported while the name is gone."""
    spec = importlib.util.spec_from_file_location(f"{private.__name__}_copy", private.__file__)
    with monkeypatch.context() as meanwhile:
        meanwhile.delattr(pkgutil.resolve_name(owner), name)
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


def test_every_private_name_of_the_hot_path_is_found():
    assert private.interference() is None
    assert len(private.STAND_INS) == 2
    assert private._jit_tracing is torch._C._is_tracing
    assert private._environment is os.environ._data
    assert not GPU or private.current_stream is torch._C._cuda_getCurrentRawStream


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("torch:_C", "_len_torch_dispatch_stack"),
        ("torch:_C", "_get_dispatch_stack_at"),
        ("torch:_C", "_is_torch_function_mode_enabled"),
        ("torch:_C", "_get_function_stack_at"),
        ("torch:_C", "_are_functorch_transforms_active"),
        ("torch.autograd.forward_ad", "_current_level"),
    ],
)
def test_where_modes_cannot_be_seen_operations_take_the_torch_path(owner, name, monkeypatch):
    copy = private_without(owner, name, monkeypatch)
    for question in ("interception", "transformed", "foreign_mode"):
        monkeypatch.setattr(core, question, getattr(copy, question))
    check("gated_add", x := rand(2, 8), x, path="torch")
    assert "cannot tell" in copy.interference()


@pytest.mark.parametrize(
    ("owner", "name"),
    [("torch:_C", "_is_tracing"), ("os:environ", "_data"), ("torch._subclasses.fake_tensor", "FakeTensor")],
)
def test_other_private_names_of_the_hot_path_can_go(owner, name, monkeypatch):
    copy = private_without(owner, name, monkeypatch)
    assert copy.interference() is None
    monkeypatch.setenv("FUSENORM_DISABLE", "1")
    assert copy.interference() == copy.switched_off() == "FUSENORM_DISABLE is set"


def test_dynamo_marks_a_constant_result_as_fusenorm_does():
    assert vars(torch.compiler.assume_constant_result(lambda: None)) == vars(dynamo.constant(lambda: None))


@pytest.mark.parametrize(("shape", "dim"), [((5, 3, 4), 0), ((5, 3, 4), 2), ((6,), 0)])
def test_without_pytorchs_weight_norm_operators_their_formulas_run(shape, dim, monkeypatch):
    v, w_grad, g = rand(*shape, dtype=FP32), rand(*shape, dtype=FP32), rand(shape[dim], dtype=FP32)

    def results():
        w, norms = aten.weight_norm_interface(v, g, dim)
        whole = aten.weight_norm(v, g[:1], -1)
        return aten.weight_norm(v, g, dim), whole, w, norms, *aten.weight_norm_backward(w_grad, v, g, norms, dim)

    want = results()
    public = {name: value for name, value in vars(torch).items() if not name.startswith("_")}
    monkeypatch.setattr(aten, "torch", SimpleNamespace(**public | {"ops": SimpleNamespace(aten=None)}))
    torch.testing.assert_close(results(), want)


def test_a_call_of_a_module_looks_at_no_other_hooks():
    names = {name for name in nn.Module._call_impl.__code__.co_names if name.endswith("_hooks")}
    names -= {"_global_forward_hooks_always_called"}
    assert names == {name for name in slots.is_plain.__code__.co_names if name.endswith("_hooks")}
    assert set(nn.Module._wrapped_call_impl.__code__.co_names) == {"_compiled_call_impl", "_call_impl"}


@pytest.mark.parametrize("name", ["_forward_pre_hooks", "_global_backward_hooks", "_compiled_call_impl"])
def test_a_module_whose_hooks_cannot_be_seen_is_not_plain(name, monkeypatch):
    module = nn.LayerNorm(8)
    assert slots.is_plain(module)
    monkeypatch.delattr(next(owner for owner in (module, torch_module, nn.Module) if name in vars(owner)), name)
    assert not slots.is_plain(module)
    assert slots.pre_hooks(module) == []


def test_a_modules_attributes_are_found_without_its_registry_of_parameters():
    module = nn.Module()
    module.register_buffer("weight", weight := torch.ones(8))
    del vars(module)["_parameters"]
    found, absent = attributes.tensors_of(module, attributes.tensor_names(module))
    assert found is weight and absent is None


def diffusers_hook(module, moved):
    (registry := HookRegistry.check_if_exists_or_initialize(module)).register_hook(ModelHook(), "idle")
    if moved:
        registry.references = vars(registry).pop("_fn_refs")


def accelerate_hook(module, moved):
    add_hook_to_module(module, AccelerateHook())
    if moved:
        inner = vars(module).pop("_old_forward")
        module.forward = lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize("moved", [False, True], ids=["today", "moved"])
@pytest.mark.parametrize("wrap", [diffusers_hook, accelerate_hook])
def test_a_forward_that_is_kept_in_an_unknown_place_stays_unpatched(wrap, moved, plain_cpu):
    wan = TINY["wan"]
    model, inputs = wan.build(BF16, DEVICE), wan.inputs(BF16, DEVICE)
    want, _ = run(wan, model, inputs)
    for module in (model.blocks[0], model.blocks[1].norm2):
        wrap(module, moved)
    assert list(fusenorm.patch(model).skipped) == ["blocks.0", "blocks.1.norm2"] * moved
    assert_same_results(run(wan, model, inputs)[0], want)


def test_hub_kernels_that_are_kept_in_an_unknown_place_stay():
    def forward(self):
        return self.moved_functions

    class Wrapped(nn.Module):
        pass

    assert not slots.has_hub_kernels(Wrapped())
    Wrapped.forward = FunctionType(forward.__code__, {"__name__": "kernels.layer"})
    assert slots.has_hub_kernels(Wrapped())


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name.endswith(".__call__")])
def test_a_processors_fingerprint_covers_the_names_of_its_attention_settings(name):
    """So a release that renames one changes the fingerprint, and that attention stays unpatched."""
    source = inspect.getsource(pkgutil.resolve_name(name))
    if not name.endswith(".AttnProcessor2_0.__call__"):  # which calls PyTorch's attention itself
        assert "self._attention_backend" in source and "self._parallel_config" in source


def test_the_quick_walk_finds_what_modules_does():
    model = nn.Sequential(shared := nn.Linear(2, 2), nn.Sequential(shared, nn.ReLU()))
    shared.owner = model
    assert set(slots.descendants(model)) == set(model.modules()) - {model}
