"""Function modes and dispatch modes. One that is not PyTorch's own may change results, so it sees PyTorch's calls."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FP32, Idle, assert_same_bits, check, rand
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm
from fusenorm import Norm, reference
from fusenorm.runtime.private import interference

aten = torch.ops.aten


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        y = func(*args, **kwargs or {})
        return y / 2 if func in (F.layer_norm, F.group_norm, torch._weight_norm, torch.rsqrt) else y


class HalvingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        y = func(*args, **kwargs or {})
        norms = aten.native_layer_norm, aten.native_group_norm, aten._weight_norm_interface
        return (y[0] / 2, *y[1:]) if func.overloadpacket in norms else y


class IdleOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


CALLS = {
    "norm_modulate": lambda ops, x: ops.norm_modulate(x, Norm("layer"), scale=x[:1]),
    "weight_norm": lambda ops, x: ops.weight_norm(x, x[:, :1]),
    "group_norm": lambda ops, x: ops.group_norm(x.view(1, 4, 16), 2),
}


@pytest.mark.parametrize("mode", [Halving, HalvingOperators])
@pytest.mark.parametrize("name", CALLS)
def test_a_mode_that_changes_a_norm_is_honoured(name, mode):
    x, call = rand(4, 16, dtype=FP32), CALLS[name]
    with fusenorm.trace() as calls:
        plain = call(fusenorm, x)
        with mode():
            got, want = call(fusenorm, x), call(reference, x)
            assert interference()
        call(fusenorm, x)
    assert [each.path for each in calls] == ["kernel", "torch", "kernel"]
    assert calls[1].reason == f"the mode {mode.__name__} is active"
    assert_same_bits(got, want)
    torch.testing.assert_close(got, plain / 2)


@pytest.mark.parametrize("make", [fusenorm.nn.LayerNorm, LlamaRMSNorm])
def test_a_mode_sees_a_modules_own_spelling(make):
    module, x = make(16).to(DEVICE), rand(4, 16, dtype=FP32)
    plain = module(x)
    fusenorm.patch(module)
    with Halving():
        torch.testing.assert_close(module(x), plain / 2)


def test_a_mode_is_honoured_in_compiled_code():
    x, call = rand(4, 16, dtype=FP32), partial(CALLS["norm_modulate"], fusenorm)
    compiled = torch.compile(lambda x: call(x), backend="aot_eager", fullgraph=True)
    with fusenorm.trace() as calls:
        plain = compiled(x)
        with Halving():
            torch.testing.assert_close(compiled(x), plain / 2)
        with torch.device(DEVICE):
            assert_same_bits(compiled(x), plain)
    assert [each.path for each in calls] == ["kernel", "torch", "kernel"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_default_device_leaves_the_kernels_on(device, fresh):
    x = rand(4, 16)
    with torch.device(device), fusenorm.trace() as calls:
        assert interference() is None
        got = fusenorm.norm_modulate(x, Norm("rms"))
        with Idle():
            fusenorm.norm_modulate(x, Norm("rms"))
    assert [each.path for each in calls] == ["kernel", "torch"]
    assert_same_bits(got, check("norm_modulate", x, Norm("rms")))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "modes", [(Idle, None), (IdleOperators, None), (None, Idle), (Halving, Halving)], ids=lambda modes: str(modes)
)
def test_each_pass_of_a_checkpoint_may_have_its_own_mode(name, modes):
    """A function mode around a model is off in the second pass, since it handles `backward` itself."""
    x = rand(4, 16, dtype=FP32).requires_grad_()
    first, second = (mode or contextlib.nullcontext for mode in modes)

    def gradient(ops):
        def block(x):
            return CALLS[name](ops, x.sin()).sin().sum()

        return torch.autograd.grad(checkpoint(block, x, use_reentrant=False, context_fn=lambda: (first(), second())), x)

    with fusenorm.trace() as calls:
        got = gradient(fusenorm)
    assert calls[0].path == ("torch" if modes[0] or name == "group_norm" else "kernel")
    torch.testing.assert_close(got, gradient(reference), rtol=1e-4, atol=1e-4)
