"""Modules and parametrizations with PyTorch's constructors and state dicts."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import ops
from .dispatch.errors import OperandError
from .dispatch.operands import needs_gradient
from .norm import ModuleRMSNorm, Norm, as_run, result_dtype, saves_a_copy
from .ops.row.functions import norm_modulate_as
from .runtime.dynamo import autocasts
from .runtime.trace import record_fallback

__all__ = ["LayerNorm", "RMSNorm", "weight_norm"]

_Module = TypeVar("_Module", bound=nn.Module)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by fusenorm's kernels in both directions."""

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):  # a proxy of torch.fx
            return super().forward(input)
        norm: Norm | str | None = _obstacle(self, input, input.is_cuda or not autocasts(input.device.type))
        if norm is None:
            norm = as_run(
                Norm("layer", _flat(self, "weight"), _flat(self, "bias"), float(self.eps)), input, input.dtype, True
            )
        if isinstance(norm, str):
            record_fallback("LayerNorm", norm)
            return super().forward(input)
        return _normalise(self, input, norm)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by fusenorm's kernels in both directions."""

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            return super().forward(x)
        fp32 = x.dtype == torch.float32 and _has_dtype(self, x.dtype)
        known = fp32 if autocasts(x.device.type) else len(self.normalized_shape) == 1 or _has_dtype(self, x.dtype)
        if reason := _obstacle(self, x, known):
            record_fallback("RMSNorm", reason)
            return super().forward(x)
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        return _normalise(self, x, (Norm if fp32 else ModuleRMSNorm)("rms", _flat(self, "weight"), None, float(eps)))


def _obstacle(module: nn.LayerNorm | nn.RMSNorm, x: Tensor, known: bool) -> str | None:
    """Why PyTorch's own `forward` must run. `known` says that its rules for these dtypes are reproduced."""
    shape = tuple(module.normalized_shape)
    if x.is_nested or not x.is_floating_point() or not shape or x.shape[-len(shape) :] != shape:
        return "its input is not a floating-point tensor that ends in its shape"
    if len(shape) > 1 and not x.is_contiguous():
        return "its input is not contiguous"
    return None if known and x.dtype != torch.float64 else "PyTorch has rules of its own for these dtypes"


def _normalise(module: nn.LayerNorm | nn.RMSNorm, x: Tensor, norm: Norm) -> Tensor:
    rank = len(module.normalized_shape)
    if needs_gradient(x) and saves_a_copy(norm, x):
        x = x.clone()  # PyTorch saves a copy here, so the caller is free to change x in place
    y = norm_modulate_as(result_dtype(norm, x.dtype), x.flatten(-rank), norm)
    return y if rank == 1 else y.view(x.shape)


def _flat(module: nn.LayerNorm | nn.RMSNorm, name: str) -> Tensor | None:
    """A parameter as a vector. The operation checks the length of one that is a vector already."""
    parameter: Tensor | None = getattr(module, name)
    if parameter is None or parameter.ndim == 1 == len(module.normalized_shape):
        return parameter
    if list(parameter.shape) != (shape := list(module.normalized_shape)):
        raise OperandError(f"{name} has shape {list(parameter.shape)}, but normalized_shape is {shape}")
    return parameter.flatten()


def _has_dtype(module: nn.RMSNorm, dtype: torch.dtype) -> bool:
    return module.weight is None or module.weight.dtype == dtype


class _WeightNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return ops.weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.norm_except_dim(weight, 2, self.dim), weight


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """`torch.nn.utils.parametrizations.weight_norm`, computed by `fusenorm.weight_norm`.

    The two have the same parameters and state dicts, and both load those of the older `torch.nn.utils.weight_norm`.

    Args:
        module: Is changed in place, and returned.
        name: The parameter to split into a magnitude and a direction.
        dim: The norm is taken over every other dimension. None or -1 means over all of them.
    """
    dim = -1 if dim is None else dim
    nn.utils.parametrizations.weight_norm(module, name, dim)
    parametrizations: Any = module.parametrizations
    parametrizations[name][-1] = _WeightNorm(dim).train(module.training)
    return module
