"""Norm modules that arrive on every call, and that would take milliseconds to recognise each time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..norm import Norm

_SETTINGS = (bool, int, float, str, torch.dtype, torch.Size, type(None))
_seen: WeakKeyDictionary[nn.Module, dict[Any, Norm | None]] = WeakKeyDictionary()


def recognised(module: nn.Module, dtype: torch.dtype) -> Norm | None:
    """`Norm.from_module`, or None where that raises. It is asked again once a setting of the module has changed."""
    tensors: dict[str, Any] = {name: getattr(module, name, None) for name in ("weight", "bias")}
    tensors = {name: t for name, t in tensors.items() if isinstance(t, Tensor)}
    settings = [item for part in module.modules() for item in vars(part).items() if isinstance(item[1], _SETTINGS)]
    key = (type(module).forward, dtype, *settings, *((name, t.shape, t.dtype) for name, t in tensors.items()))
    known = _seen.setdefault(module, {})
    if key not in known:
        try:
            norm = Norm.from_module(module, dtype)
            # No weight is kept: offloading replaces them.
            known[key] = replace(norm, **{name: torch.empty(0) for name in tensors})  # type: ignore[arg-type]
        except ValueError:
            known[key] = None
    return None if (found := known[key]) is None else replace(found, **tensors)
