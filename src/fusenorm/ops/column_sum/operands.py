"""The operands and options of a column sum."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch.operands import Roles
from ...runtime.layout import Shape

ROLES = Roles()


class ColumnOperands(NamedTuple):
    """The terms are x * ((y - mean) * scale). All are contiguous."""

    x: Tensor
    y: Tensor | None = None  # of x's shape
    scale: Tensor | None = None  # likewise, but 1 in each dimension after the summed ones
    mean: Tensor | None = None  # of the scale's shape


class ColumnOptions(NamedTuple):
    op: str
    first: int  # of the summed dimensions
    end: int
    scaled: torch.dtype  # what the second factor is rounded to
    dtype: torch.dtype  # of the terms and the result
    given: tuple[torch.dtype, ...]  # of the operands

    def extents(self, shape: Shape) -> tuple[int, int, int]:
        """The groups, the rows of each, and their width."""
        return math.prod(shape[: self.first]), math.prod(shape[self.first : self.end]), math.prod(shape[self.end :])

    def result(self, shape: Shape) -> Shape:
        return tuple(1 if self.first <= d < self.end else n for d, n in enumerate(shape))


def check_columns(options: ColumnOptions, operands: ColumnOperands) -> None:
    """There is nothing to check: the compiler has chosen the operands."""
