"""Reading a module's attributes, quickly and in a form that can be compared."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

Reads = dict[str, object]  # the attributes that a module's `forward` read, as `setting` gives them

PLAIN = frozenset((bool, int, float, str, torch.dtype, type(None)))
_MISSING, OPAQUE = object(), object()


def setting(module: nn.Module, name: str) -> object:
    """An attribute in a form that can be kept and compared: a plain value, or a function of the class."""
    value = _attribute(module, name)
    if type(value) in PLAIN or value is _MISSING:
        return value
    if isinstance(value, tuple):
        return value if all(type(item) in PLAIN for item in value) else OPAQUE
    function = getattr(value, "__func__", value)
    return function if inspect.isfunction(function) and name not in vars(module) else OPAQUE


def _attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, without the exception that `nn.Module` raises for a missing name. It runs on every patched call."""
    if is_dynamo_compiling():
        return getattr(module, name, None)
    cls, state = type(module), vars(module)
    if name in state or hasattr(cls, name) or cls.__getattr__ is not nn.Module.__getattr__:
        return getattr(module, name, _MISSING)
    for registry in ("_parameters", "_buffers", "_modules"):
        if registry not in state:
            return getattr(module, name, _MISSING)
        if name in state[registry]:
            return state[registry][name]
    return _MISSING


def tensor_names(module: nn.Module) -> tuple[str, str]:
    """What the module calls its weight and its bias."""
    others = [name for name in vars(module).get("_parameters", ()) if name not in ("weight", "bias")]
    weight = others.pop(0) if others and not hasattr(module, "weight") else "weight"
    return weight, others[0] if others and not hasattr(module, "bias") else "bias"


def tensors_of(module: nn.Module, names: Sequence[str]) -> list[Tensor | None]:
    return [t if isinstance(t := _attribute(module, name), Tensor) else None for name in names]
