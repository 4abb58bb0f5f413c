"""Reading a module's attributes, quickly and in a form that can be compared."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

PLAIN = frozenset((bool, int, float, str, torch.dtype, type(None)))
MISSING, OPAQUE = object(), object()
_COMPARABLE = PLAIN | {FunctionType, BuiltinFunctionType}


class Outside:
    """A variable that is not the module's: an entry of some globals, or an attribute of a package, class or cell."""

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name = holder, name
        self._in_cell = _reader_of(holder) if type(holder) is CellType else None

    def __hash__(self) -> int:
        return hash((id(self.holder), self.name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outside) and other.holder is self.holder and other.name == self.name

    def setting(self) -> object:
        if self._in_cell is not None:
            value = self._in_cell()
        elif type(self.holder) is dict:
            value = self.holder.get(self.name, MISSING)
        else:
            value = getattr(self.holder, self.name, MISSING)
        if type(value) in _COMPARABLE or isinstance(value, (type, ModuleType)):
            return value
        if type(value) is tuple and all(type(item) in PLAIN for item in value):
            return value
        return OPAQUE


def _reader_of(cell: Any) -> Callable[[], Any]:
    """A closure over the cell, which is the only way in which Dynamo can read one."""
    return FunctionType((lambda: cell).__code__, globals(), closure=(cell,))


Reads = dict[Any, object]  # what a `forward` read, by name or `Outside`, and as `setting` gives it


def setting(module: nn.Module, name: str | Outside) -> object:
    """An attribute in a form that can be kept and compared: a plain value, or a function of the class."""
    if isinstance(name, Outside):
        return name.setting()
    value = _attribute(module, name)
    if type(value) in PLAIN or value is MISSING:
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
        return getattr(module, name, MISSING)
    for registry in ("_parameters", "_buffers", "_modules"):
        if registry not in state:
            return getattr(module, name, MISSING)
        if name in state[registry]:
            return state[registry][name]
    return MISSING


def tensor_names(module: nn.Module) -> tuple[str, str]:
    """What the module calls its weight and its bias."""
    others = [name for name in vars(module).get("_parameters", ()) if name not in ("weight", "bias")]
    weight = others.pop(0) if others and not hasattr(module, "weight") else "weight"
    return weight, others[0] if others and not hasattr(module, "bias") else "bias"


def tensors_of(module: nn.Module, names: Sequence[str]) -> list[Tensor | None]:
    return [t if isinstance(t := _attribute(module, name), Tensor) else None for name in names]
