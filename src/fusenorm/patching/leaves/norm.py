"""Any module that computes a norm. It is recognised by the operations that it runs."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.operands import needs_gradient
from ...norm import Norm, result_dtype, width_of
from ...ops.row.functions import norm_modulate_as
from ...recognition.attributes import tensor_names, tensors_of
from ..norms import is_autocast, norm_for, recognised
from ..rewrite import Rewrite, run_stock

# Below this, PyTorch's single kernel loses less on the GPU than a patched call costs the host.
LEAST_ELEMENTS = 2**23
_AS_QUICK = "PyTorch's own kernel is as quick at this size"
_TELLING_NAMES = {"rsqrt", "pow", "mean", "layer_norm", "rms_norm"}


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
        if next(module.children(), None) is not None:
            return False
        weight = tensors_of(module, tensor_names(module))[0]
        try:
            width = width_of(module) or (weight.shape[-1] if weight is not None and weight.ndim else 8)
        except (TypeError, ValueError):
            return False
        dtypes = (torch.bfloat16, torch.float32, torch.float16)
        return any(recognised(module, dtype, (1, 1, width)) for dtype in dtypes)

    def obstacle(self, module: nn.Module) -> None:
        """There is no source to check: each call is recognised."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor) or args[0].is_nested:
            return run_stock(module, "it was not given one plain tensor, by position", *args, **kwargs)
        return _normalise(module, args[0])


def _normalise(module: nn.Module, x: Tensor) -> Any:
    # A compiler would not run PyTorch's kernel, and so would not give its bits.
    small = not torch.compiler.is_compiling() and x.numel() < LEAST_ELEMENTS
    if small and _surely_runs_one_kernel(module, x):
        return run_stock(module, _AS_QUICK, x)
    norm = norm_for(module, x)
    if isinstance(norm, str):
        return run_stock(module, norm, x)
    if small and _is_one_kernel(norm, x):
        return run_stock(module, _AS_QUICK, x)
    if x.itemsize == 2 and (norm.upcast or norm.kind == "rms_unfused") and needs_gradient(x, norm.weight, norm.bias):
        x = x.clone()  # the stock module saves an fp32 copy, so a model is free to change x in place afterwards
    return norm_modulate_as(result_dtype(norm, x.dtype), x, norm)


def _surely_runs_one_kernel(module: nn.Module, x: Tensor) -> bool:
    """`_is_one_kernel` for PyTorch's own modules, without the cost of making their `Norm`."""
    if type(module) is nn.LayerNorm:
        return not is_autocast(x)
    if type(module) is nn.RMSNorm:
        return not is_autocast(x) and ((weight := module.weight) is None or weight.dtype == x.dtype)
    return False


def _is_one_kernel(norm: Norm, x: Tensor) -> bool:
    casts = (norm.upcast and x.dtype != torch.float32) or (norm.weight is not None and norm.weight.dtype != x.dtype)
    return norm.kind != "rms_unfused" and not norm.unit_offset and not casts


REWRITE = _Norm("", _normalise)
