"""Modules and parametrizations with PyTorch's constructors and state dicts."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import ops

__all__ = ["weight_norm"]

_Module = TypeVar("_Module", bound=nn.Module)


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
