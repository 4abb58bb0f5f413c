"""`nn.GroupNorm`, in any model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.operands import needs_gradient
from ...ops import group_norm
from ...recognition.modules import is_pytorchs
from ...sites.stock import run_stock
from ..rewrite import OptionalRewrite

# Below this, PyTorch's kernels lose less on the GPU than a patched call costs the host.
LEAST_ELEMENTS = 2**21
_GROUPS = 64  # the limit is for each so many groups of the batch, since PyTorch is quick on many short ones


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
    if needs_gradient(x, weight, bias):
        return run_stock(self, "it needs a gradient", x)
    try:
        return group_norm(x, self.num_groups, weight, bias, self.eps)
    except (TypeError, ValueError):  # callers know PyTorch's errors
        return run_stock(self, "its input does not fit it", x)


def _is_small(self: Any, x: Tensor) -> bool:
    size = x.numel()
    if size < LEAST_ELEMENTS or x.is_nested or not x.ndim:
        return size < LEAST_ELEMENTS
    return bool(size < LEAST_ELEMENTS * (x.shape[0] * self.num_groups // _GROUPS))


REWRITE = _GroupNorm(
    "torch.nn.modules.normalization.GroupNorm", _forward, leaf=True, is_small=_is_small,
    when="for input of 2^21 elements or more that needs no gradient",
)  # fmt: skip
