"""Activations that are gated, or that are concatenated to an attention's result."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.activation.functions import activation
from ..ops.activation.operands import FUNCTIONS
from ..recognition.modules import is_pytorchs
from ..sites.slots import is_plain
from .streams import are_plain


class Activated(NamedTuple):
    """`function(x) * factor`, deferred until its destination is known. With no function, x is the result."""

    x: Tensor
    function: str | None = None
    factor: Tensor | None = None

    def computed(self) -> Tensor:
        return self.x if self.function is None else activation(self.function, self.x, self.factor)

    def after(self, first: Tensor) -> Tensor:
        """`first` and this, concatenated along the last dimension. Both are written straight into the result."""
        x, width = self.x, first.shape[-1]
        if self.function is None or first.dtype != x.dtype or first.shape[:-1] != x.shape[:-1] or not are_plain(first):
            return torch.cat([first, self.computed()], -1)
        out = x.new_empty((*x.shape[:-1], width + x.shape[-1]))
        activation(None, first, out=out[..., :width])
        activation(self.function, x, self.factor, out[..., width:])
        return out


def activated(x: Tensor, module: Any, factor: Tensor | None = None, function: str | None = None) -> Activated:
    """A module that cannot be fused is called now, so modules run in upstream's order.

    `module` may also be a function whose source is known. Then `function` names what it computes.
    """
    fits = are_plain(x, factor) and x.itemsize == 2
    fits = fits and (factor is None or (factor.shape == x.shape and factor.dtype == x.dtype))
    if fits and (function := function or _function_of(module)) in FUNCTIONS:
        return Activated(x, function, factor)
    return Activated(module(x) if factor is None else module(x) * factor)


def _function_of(module: Any) -> str | None:
    if not is_plain(module):
        return None
    if is_pytorchs(module, nn.SiLU):
        return None if module.inplace else "silu"
    return f"gelu {module.approximate}" if is_pytorchs(module, nn.GELU) else None
