"""The operands and options of a backward."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.operands import Roles
from ...norm import Kind
from ...runtime.layout import Shape
from ..row import operands as row_operands
from ..row.operands import MODULATIONS

QUANTITIES = {f"{name}_term": name for name in MODULATIONS}  # both halves of a pair have the gradient of their sum
ROLES = Roles(leaders=("out_grad", "sum_grad"), integers=("indices",), names=row_operands.ROLES.names)


class BackwardOperands(NamedTuple):
    """The tensors of the backward of a row or rope operation. Those that it does not read are left out."""

    out_grad: Tensor | None
    sum_grad: Tensor | None  # of residual + gate * x
    stream: Tensor | None = None  # the norm's input, or the residual that it is made from
    branch: Tensor | None = None  # what is added to the residual
    gate: Tensor | None = None
    gate_term: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    scale_term: Tensor | None = None
    indices: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None

    @property
    def x(self) -> Tensor:
        """The incoming gradient that has the result's shape."""
        grad = self.sum_grad if self.out_grad is None else self.out_grad
        assert grad is not None
        return grad


class BackwardOptions(NamedTuple):
    op: str
    wanted: tuple[Any, ...]  # for each result, a `Wanted` as a plain tuple
    kind: Kind | None = None
    eps: float = 0.0
    unit_offset: bool = False
    scale_offset: float = 1.0
    adds: bool = False  # the stream does not include the branch yet
    grows: bool = False  # the modulation broadcasts the stream to a larger shape
    plain_gate: bool = False
    entries: tuple[int, ...] = ()  # how many rows each indexed table has
    interleaved: bool = False
    across_heads: bool = False
    per_channel: bool = False

    def is_indexed(self, quantity: str, operands: BackwardOperands) -> bool:
        return operands.indices is not None and quantity in MODULATIONS and not (self.plain_gate and quantity == "gate")


class Wanted(NamedTuple):
    """A gradient to compute. Both halves of a (table, temb) pair have the same quantity."""

    quantity: str  # "stream", "branch", "gate", "weight", "bias", "scale", "shift", "cos" or "sin"
    dtype: torch.dtype
    sizes: Shape  # -1 stands for the result's size, so that this does not depend on the batch size or the length

    def shape(self, options: BackwardOptions, operands: BackwardOperands) -> Shape:
        if self.quantity in ("weight", "bias", "cos", "sin"):
            return tuple(getattr(operands, self.quantity).shape)
        full = operands.x.shape[operands.x.ndim - len(self.sizes) :]
        return tuple(n if size == -1 else size for size, n in zip(self.sizes, full, strict=True))


def check_backward(options: BackwardOptions, operands: BackwardOperands) -> None:
    """The forward has checked its operands, and autograd the incoming gradients."""
