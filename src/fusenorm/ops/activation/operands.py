"""The operands and options of an activation."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.dimensions import Dimensions
from ...dispatch.operands import Roles

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: F.silu(x),  # looked up on each call, since a library may assign to it
    "sigmoid": torch.sigmoid,
    "gelu none": lambda x: F.gelu(x),
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
}
ROLES = Roles(outputs=("out",), read_first=("x",), never_plain=("x",))


class ActivationOperands(NamedTuple):
    x: Tensor
    factor: Tensor | None = None
    out: Tensor | None = None
    table: Tensor | None = None  # the function's value at each of x's bit patterns


class ActivationOptions(NamedTuple):
    op: str
    function: str | None


def check_activation(options: ActivationOptions, operands: ActivationOperands) -> None:
    """There is nothing to check: the function is not public, and its callers have looked at the operands."""


def activation_dimensions(options: ActivationOptions, operands: ActivationOperands) -> Dimensions:
    return Dimensions({"out": tuple(operands.x.shape)}, list(range(-operands.x.ndim, 0)), {})
