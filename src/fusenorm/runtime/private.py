"""Every private name of PyTorch and CPython that the hot path uses. Each has a public twin that is too slow."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
from torch.autograd import forward_ad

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


def interference() -> str | None:
    """Why no kernel may run right now, whatever its operands: something must see each PyTorch operation."""
    if _environment.get(_SWITCH) not in _OFF:
        return "FUSENORM_DISABLE is set"
    if _dispatch_modes() or _jit_tracing():
        return "a dispatch mode or tracer is active"
    if _transforms() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    return None
