"""Which `Norm` stands for a call of a module. It is asked on every call, so what recognition found is kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..norm import Norm, width_of
from ..recognition import SETTINGS, is_pytorchs, norm_of_module, tensor_names, tensors_of
from ..runtime.trace import Call, record
from .slots import is_plain

_MOST_KEPT = 4096


class _Recipe(NamedTuple):
    """A `Norm` without its tensors, which offloading replaces."""

    cls: type[Norm]
    kind: Any
    options: tuple[float, bool, bool]


_recipes: dict[tuple[Any, ...], _Recipe | None] = {}


def recognised(module: nn.Module, dtype: torch.dtype, shape: Sequence[int] | None) -> Norm | None:
    """`norm_of_module`, or None where that raises. Modules of one class with the same settings share the answer."""
    if torch.compiler.is_compiling():
        norm: Norm | None = torch.compiler.disable(recognised)(module, dtype, shape)
        return norm
    weight, bias = tensors = tensors_of(module, names := tensor_names(module))
    key = (
        type(module), type(module).forward, dtype, shape and (len(shape), shape[-1]), names,
        *[None if t is None else (t.shape, t.dtype) for t in tensors],
        *[(name, value) if type(value) in SETTINGS else name for name, value in vars(module).items()],
    )  # fmt: skip
    try:
        if key not in _recipes:
            if len(_recipes) >= _MOST_KEPT:
                _recipes.clear()
            _recipes[key] = _recipe(module, dtype, shape)
        recipe = _recipes.get(key)
    except TypeError:  # a setting cannot be a key
        return None
    return recipe and recipe.cls(recipe.kind, weight, bias, *recipe.options)


def _recipe(module: nn.Module, dtype: torch.dtype, shape: Sequence[int] | None) -> _Recipe | None:
    try:
        if shape and (width_of(module) not in (None, shape[-1]) or next(module.children(), None) is not None):
            return None
        norm = norm_of_module(module, dtype, shape)
    except ValueError:
        return None
    return _Recipe(type(norm), norm.kind, (norm.eps, norm.upcast, norm.unit_offset))


def norm_for(module: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Norm | str:
    """The `Norm` that gives what the module's `forward` gives for x, cast to `dtype`, or why there is none."""
    dtype = dtype or x.dtype
    norm = recognised(module, dtype, x.shape) if x.ndim and x.is_floating_point() and dtype != torch.float64 else None
    if norm is None:
        return f"it is not a norm that fusenorm knows, for input of {dtype}"
    if norm.kind == "rms_unfused" or norm.upcast:
        return norm  # autocast widens some operations, but these are fp32 already
    mixed = any(t is not None and t.dtype != dtype for t in (norm.weight, norm.bias))
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        if dtype == torch.float32 and not mixed:
            return norm
        if x.is_cuda and is_pytorchs(module, nn.LayerNorm):
            return replace(norm, upcast=True)
        return "autocast may change the dtype of its result"
    if mixed and is_pytorchs(module, nn.LayerNorm):
        return "its weight has another dtype than its input"
    return norm


def bypass(module: nn.Module | None, x: Tensor, dtype: torch.dtype | None = None) -> Norm | None:
    """The `Norm` to fuse in place of calling the module on x. None if it has to be called, and `trace` hears why."""
    if module is None or type(module) is nn.Identity:
        return None
    found = norm_for(module, x, dtype) if is_plain(module) else "it has hooks, or its forward was replaced"
    if isinstance(found, Norm):
        return found
    record(Call(type(module).__name__, "torch", found))
    return None
