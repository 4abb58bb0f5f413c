"""Recognition refuses what one run on stand-ins cannot vouch for, and follows what it can check on every call."""

import contextlib
import math
import os
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, assert_same_bits, cuda_arithmetic, rand
from torch import is_grad_enabled, nn

import fusenorm
from fusenorm import Norm
from fusenorm.patching.streams import normed

D = 32
DOUBLE, CALLS, OPTIONS = False, 0, SimpleNamespace(double=False)


def rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Base(nn.Module):
    double = False

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(rand(D), requires_grad=False)

    def forward(self, x):
        return rms(x, self.weight)


def module_with(forward):
    return type("Layer", (Base,), {"forward": forward})()


def either(condition, self, x):
    return 2 * x if condition else rms(x, self.weight)


def catches(self, x):
    try:
        return F.rms_norm(x.contiguous(), (D,), self.weight, 1e-6)
    except Exception:
        return rms(x, self.weight)


def suppresses(self, x):
    with contextlib.suppress(BaseException):
        return self.weight.scale * x
    return rms(x, self.weight)


def counts(self, x):
    global CALLS
    CALLS = 1
    return rms(x, self.weight)


def imports(self, x):
    from torch import is_inference_mode_enabled

    return either(is_inference_mode_enabled(), self, x)


def turns_autocast_on(self, x):
    with torch.autocast(DEVICE, BF16):
        return F.layer_norm(x, (D,), self.weight, None, 1e-6)


class OwnBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: rms(x, weight))
    backward = staticmethod(lambda ctx, grad: (grad, None))


UNSEEN = {
    "catches": catches,
    "suppresses": suppresses,
    "hasattr": lambda self, x: either(hasattr(self.weight, "scale"), self, x),
    "getattr": lambda self, x: either(getattr(x, "scale", None), self, x),
    "hasattr of a result": lambda self, x: either(hasattr(x.to(x.dtype), "scale"), self, x),
    "hasattr of each": lambda self, x: either(any(hasattr(t, "scale") for t in (x, self.weight)), self, x),
    "isinstance": lambda self, x: either(isinstance(self.weight, nn.Parameter), self, x),
    "type": lambda self, x: either(type(self.weight) is not torch.Tensor, self, x),
    "__class__": lambda self, x: either(x.__class__ is not torch.Tensor, self, x),
    "requires_grad": lambda self, x: either(self.weight.requires_grad, self, x),
    "the device": lambda self, x: either(x.device.type == "cuda", self, x),
    "grad mode": lambda self, x: either(torch.is_grad_enabled(), self, x),
    "grad mode, imported": lambda self, x: either(is_grad_enabled(), self, x),
    "grad mode, by name": lambda self, x: either(getattr(torch, "is_grad_enabled")(), self, x),  # noqa: B009
    "inference mode": imports,
    "autocast": lambda self, x: either(torch.is_autocast_enabled(), self, x),
    "turns autocast on": turns_autocast_on,
    "compiling": lambda self, x: either(torch.compiler.is_compiling(), self, x),
    "a back end's flag": lambda self, x: either(torch.backends.cudnn.benchmark, self, x),
    "the default dtype": lambda self, x: either(torch.get_default_dtype() == BF16, self, x),
    "the environment": lambda self, x: either(os.environ.get("DOUBLE"), self, x),
    "chance": lambda self, x: either(random.random() > 1, self, x),
    "a global object": lambda self, x: either(OPTIONS.double, self, x),
    "sets a global": counts,
    "its own backward": lambda self, x: OwnBackward.apply(x, self.weight),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_cannot_be_seen_is_refused(name):
    module = module_with(UNSEEN[name])
    assert not fusenorm.patch(module).patched
    with pytest.raises(ValueError, match="Layer runs operations that no Norm reproduces"):
        Norm.from_module(module)
    assert CALLS == 0


def without_autocast(self, x):
    import torch.nn.functional as functional

    with torch.autocast("cuda", enabled=False):
        return functional.layer_norm(x.float(), (D,), self.weight.float(), None, 1e-6).to(x.dtype)


HARMLESS = {
    "hasattr of itself": lambda self, x: either(hasattr(self, "gate") or getattr(self, "bias", None), self, x),
    "hasattr of PyTorch": lambda self, x: either(not hasattr(F, "rms_norm") or torch.__version__ < "2", self, x),
    "is it a tensor": lambda self, x: either(isinstance(x, (list, tuple)) or not isinstance(x, torch.Tensor), self, x),
    "numbers": lambda self, x: either(torch.finfo(x.dtype).eps > math.sqrt(len(x.shape)), self, x),
    "a parent by name": lambda self, x: Base.forward(self, x),
    "without autocast": without_autocast,
}


def paths_if_equal(module, call=None):
    x = rand(3, D)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        assert_same_bits((call or module)(x), type(module).forward(module, x))
    return [each.path for each in calls]


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_code_is_recognised(name):
    fusenorm.patch(module := module_with(HARMLESS[name]))
    assert paths_if_equal(module) == ["kernel"]


def test_from_module_allows_a_device_that_changes_nothing():
    module = module_with(lambda self, x: rms(x, self.weight.to(x.device)))
    assert Norm.from_module(module).kind == "rms_unfused"


def helper(x, weight):
    return rms(x, weight)


class Child(Base):
    def forward(self, x):
        return 2 * x if DOUBLE or Base.double else helper(super().forward(x) if self.double else x, self.weight)


class Heir(Base):
    def forward(self, x):
        return super().forward(x)


LATER = {
    "a global": (Child, sys.modules[__name__], "DOUBLE", True),
    "a class's flag": (Child, Base, "double", True),
    "its own class's flag": (Child, Child, "double", True),
    "a helper": (Child, sys.modules[__name__], "helper", lambda x, weight: 2 * x),
    "a parent's forward": (Heir, Base, "forward", lambda self, x: 2 * x),
}


@pytest.mark.parametrize("name", LATER)
def test_a_later_change_is_followed(name, monkeypatch):
    cls, *change = LATER[name]
    fusenorm.patch(module := cls())
    assert paths_if_equal(module) == ["kernel"]
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(*change)
        assert paths_if_equal(module) == ["torch"]
    assert paths_if_equal(module) == ["kernel"]


@pytest.mark.parametrize("compiled", [False, True])
def test_so_is_a_change_to_a_closure_or_in_compiled_code(compiled, monkeypatch):
    double = False
    fusenorm.patch(module := module_with(lambda self, x: either(double or DOUBLE, self, x)))
    in_a_block = torch.compile(lambda x: normed(x, module).modulated(), backend="eager", fullgraph=True)
    call = in_a_block if compiled else module
    x = rand(3, D)
    for double, flag in ((False, False), (True, False), (False, True)):
        monkeypatch.setitem(globals(), "DOUBLE", flag)
        with fusenorm.trace() as calls:
            assert torch.equal(call(x), 2 * x) == (double or flag)
        assert calls[0].path == ("torch" if double or flag else "kernel")


@pytest.mark.parametrize("base", [Base, nn.LayerNorm])
def test_a_module_with_its_own_call_is_no_norm(base):
    cls = type("Steered", (base,), {"__call__": lambda self, x: base.__call__(self, x) + 1})
    with pytest.raises(ValueError, match="Steered has a __call__ of its own"):
        fusenorm.norm_modulate(rand(3, D), cls() if base is Base else cls(D))


@pytest.mark.parametrize("shape", [(2**40, 4096), (2**50,)])
def test_nothing_of_a_weights_size_is_allocated(shape):
    """Any attempt would fail, and be the cause that the error gives."""
    module = Base()
    module.weight = nn.Parameter(torch.empty(shape, device="meta"))
    with pytest.raises(ValueError, match="too large"):
        Norm.from_module(module)
    assert not fusenorm.patch(module).patched


def test_no_other_tensor_is_computed_on():
    module = module_with(lambda self, x: rms(x, self.table.float()))
    module.register_buffer("table", torch.ones((), dtype=BF16).expand(2**50))
    with pytest.raises(ValueError, match="it reads a tensor other than"):
        Norm.from_module(module)


def test_with_no_thread_to_be_had_the_stock_code_runs(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    fusenorm.patch(module := module_with(lambda self, x: rms(x, self.weight)))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert paths_if_equal(module) == ["torch"]


def test_a_thread_may_outlive_the_main_one():
    program = """if True:
        import threading, torch, fusenorm
        class Layer(torch.nn.Module):
            def forward(self, x):
                return torch.nn.functional.rms_norm(x.float(), (8,), None, 1e-6).to(x.dtype)
        def later():
            threading.main_thread().join()
            print(*layer(torch.ones(1, 2, 3, 8)).shape)
        assert fusenorm.patch(layer := Layer()).patched
        threading.Thread(target=later).start()
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "1 2 3 8\n", done.stderr
