"""Any module that computes a norm. It is recognised by the operations that it runs."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...norm import Norm, result_dtype, width_of
from ...ops.row.functions import norm_modulate_as
from ...recognition.attributes import tensor_names, tensors_of
from ...runtime.private import running_transform
from ...sites.stock import run_stock
from ..norms import norm_for, recognised
from ..rewrite import Rewrite

_TELLING_NAMES = {"rsqrt", "pow", "mean", "layer_norm", "rms_norm"}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def may_be_norm(cls: type) -> bool:
    """Recognition runs a module's `forward`, so only classes whose code names a norm's operations get that far."""
    methods = [value for base in cls.__mro__ if base is not nn.Module for value in vars(base).values()]
    functions = [f for method in methods if inspect.isfunction(f := getattr(method, "__func__", method))]
    functions += [f for caller in functions for name in caller.__code__.co_names if (f := _global(caller, name))]
    return any(_TELLING_NAMES.intersection(function.__code__.co_names) for function in functions)


def _global(caller: Any, name: str) -> Any:
    return function if inspect.isfunction(function := caller.__globals__.get(name)) else None


class _Norm(Rewrite):
    def recognises(self, module: nn.Module) -> bool:
        """A module with a weight must be a norm for input of that dtype. Others may be so only for fp32."""
        weight, norms = _weight_of(module), _norms_of(module)
        return weight.dtype in norms if weight is not None and weight.dtype in _DTYPES else bool(norms)

    def condition(self, module: nn.Module) -> str:
        return "for fp32 input" if [*_norms_of(module)] == [torch.float32] else ""

    def obstacle(self, module: nn.Module) -> None:
        """There is no source to check: each call is recognised."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor) or args[0].is_nested:
            return run_stock(module, "it was not given one plain tensor, by position", *args, **kwargs)
        return _normalise(module, args[0])


def _weight_of(module: nn.Module) -> Tensor | None:
    return tensors_of(module, tensor_names(module))[0]


def _norms_of(module: nn.Module) -> dict[torch.dtype, Norm]:
    """For each dtype of input for which it is one."""
    if next(module.children(), None) is not None:
        return {}
    weight = _weight_of(module)
    try:
        width = width_of(module) or (weight.shape[-1] if weight is not None and weight.ndim else 8)
    except (TypeError, ValueError):
        return {}
    return {dtype: norm for dtype in _DTYPES if (norm := recognised(module, dtype, (1, 1, width)))}


def _normalise(module: nn.Module, x: Tensor) -> Any:
    norm = norm_for(module, x)
    if isinstance(norm, str):
        return run_stock(module, norm, x)
    if not torch.compiler.is_compiling() and (reason := running_transform()) and _is_one_kernel(norm, x.dtype):
        return run_stock(module, reason, x)
    return norm_modulate_as(result_dtype(norm, x.dtype), x, norm)


def _is_one_kernel(norm: Norm, dtype: torch.dtype) -> bool:
    casts = (norm.upcast and dtype != torch.float32) or (norm.weight is not None and norm.weight.dtype != dtype)
    return norm.kind != "rms_unfused" and not norm.unit_offset and not casts


REWRITE = _Norm("", _normalise, leaf=True)
