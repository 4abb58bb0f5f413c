"""The private names of PyTorch and CPython that a call uses. Each has no public twin, or one that is too slow."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..tracing import constant

STAND_INS = (FakeTensor, FunctionalTensor)  # what tracers put in place of a plain tensor

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforms = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_environment = os.environ._data  # type: ignore[attr-defined]
_SWITCH = os.environ.encodekey("FUSENORM_DISABLE")
_OFF = (None, os.environ.encodevalue(""), os.environ.encodevalue("0"))
_SWITCHED_OFF = "FUSENORM_DISABLE is set"
_TRANSFORMED = "a torch.func transform or forward-mode differentiation is active"


def interference() -> str | None:
    """Why no kernel may be launched directly right now, whatever its operands."""
    if _environment.get(_SWITCH) not in _OFF:
        return _SWITCHED_OFF
    if _dispatch_modes() or _jit_tracing():
        return "a dispatch mode or tracer is active"
    if _transforms() or forward_ad._current_level >= 0:
        return _TRANSFORMED
    return None


def switched_off() -> str | None:
    if is_dynamo_compiling():  # which guards on the public spelling
        off = os.environ.get("FUSENORM_DISABLE", "") not in ("", "0")
    else:
        off = _environment.get(_SWITCH) not in _OFF
    return _SWITCHED_OFF if off else None


@constant
def needs_plain_operations() -> str | None:
    """Why an operator of fusenorm's will not do either. Dynamo guards on the transforms itself."""
    if _jit_tracing() or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()):
        return "torch.jit.trace or an ONNX export is active"
    if _transforms() or forward_ad._current_level >= 0:
        return _TRANSFORMED
    return None


def example_of(size: Any) -> Any:
    """What a symbolic size is in the call that is being traced, or None if that is not known. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size
