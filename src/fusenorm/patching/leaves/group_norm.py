"""`nn.GroupNorm`, in any model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...ops import group_norm
from ...recognition.modules import is_pytorchs
from ...sites.stock import run_stock
from ..rewrite import OptionalRewrite


class _GroupNorm(OptionalRewrite):
    @property
    def functions(self) -> tuple[str, ...]:
        return ()

    def obstacle(self, module: nn.Module) -> str | None:
        return None if is_pytorchs(module, nn.GroupNorm) else "its class's forward was replaced"


def _forward(self: Any, input: Tensor) -> Any:
    x, weight, bias = input, self.weight, self.bias
    if torch.compiler.is_compiling():
        return run_stock(self, "it is being compiled", x)
    if type(x) is not Tensor or x.is_nested or x.ndim < 3:
        return run_stock(self, "its input is not a plain feature map", x)
    try:
        return group_norm(x, self.num_groups, weight, bias, self.eps)
    except (TypeError, ValueError):  # callers know PyTorch's errors
        return run_stock(self, "its input does not fit it", x)


REWRITE = _GroupNorm("torch.nn.modules.normalization.GroupNorm", _forward, leaf=True)
