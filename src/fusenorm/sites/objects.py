"""Walking the Python objects that a model, an argument or a result holds."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (str, bytes, int, float, complex)
_NOT_ENTERED = ("torch._", "torch.distributed.")  # their state follows compiled code and other processes


def reachable(root: Any, modules: bool) -> Iterator[Any]:
    """Depth first, through containers and attributes. Each container comes once, and a leaf wherever it is held.

    An object is followed by its `__dict__`. Functions, classes and the standard library's objects are leaves.
    """
    waiting, seen = [root], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, nn.Module) and not modules:
            continue
        parts = _parts(value)
        if parts is None or id(value) not in seen:
            yield value
        if parts is not None and id(value) not in seen:
            seen.add(id(value))
            waiting += reversed(parts)


def _parts(value: Any) -> list[Any] | None:
    if value is None or isinstance(value, (*_PLAIN, Tensor, type)) or _is_array(value):
        return None
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, (list, tuple, deque)):
        return list(value)
    home = str(type(value).__module__)
    foreign = home.partition(".")[0] in sys.stdlib_module_names or home.startswith(_NOT_ENTERED)
    if foreign and not isinstance(value, (nn.Module, SimpleNamespace)):
        return None
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        return [attributes]
    return [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())] or None


def _is_array(value: Any) -> bool:
    """NumPy's, or a picture of PIL."""
    return hasattr(type(value), "__array_interface__")


def tensors_of(root: Any) -> list[Tensor]:
    """The tensors that it holds outside any module, and a copy of each array of numbers."""
    found = []
    for value in reachable(root, modules=False):
        if isinstance(value, Tensor):
            found.append(value)
        elif _is_array(value) and (array := sys.modules["numpy"].array(value, order="C")).dtype.kind in "biufc":
            found.append(torch.from_numpy(array))
    return found


def plain_values_of(root: Any) -> list[Any]:
    return [value for value in reachable(root, modules=False) if isinstance(value, _PLAIN)]


def models_of(target: Any) -> dict[str, nn.Module]:
    """The module itself, or a pipeline's. Those of transformers are plain attributes."""
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)
    parts = components if isinstance(components, Mapping) else getattr(target, "__dict__", {})
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not models and parts is not components:
        kind = type(target).__name__
        raise TypeError(f"model_or_pipeline must be an nn.Module or a diffusers or transformers pipeline, not {kind}")
    return models


def modules_of(target: Any) -> Iterator[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    for name, model in models_of(target).items():
        yield from model.named_modules(seen, name)
