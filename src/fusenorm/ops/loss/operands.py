"""The operands and options of the loss and of its backward."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...dispatch.operands import Roles

ROLES = Roles(outputs=("out",), integers=("target",), read_first=("x",))


class LossOperands(NamedTuple):
    x: Tensor  # the logits: contiguous, and [rows, classes]
    target: Tensor  # [rows]. One that is no class picks 0
    picked: Tensor | None = None  # [rows, 1]
    statistics: Tensor | None = None  # [rows, 2]: the maximum, and the logarithm of the sum
    out: Tensor | None = None  # the copy


class LossBackwardOperands(NamedTuple):
    x: Tensor
    target: Tensor
    gradient: Tensor  # of `picked`
    statistics: Tensor
    out: Tensor | None = None


class LossOptions(NamedTuple):
    op: str


def check_loss(options: LossOptions, operands: Any) -> None:
    """There is nothing to check: the function is not public, and `obstacle` has looked at the operands."""
