"""`fusenorm::column_sum`, the operator that a compiled graph calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...dispatch.graph_operators import graph_operator
from ...dispatch.held import graph_call
from .operands import ColumnOptions
from .plan import COLUMN_SUM


def column_sum(factors: list[Tensor], *options: Any) -> Tensor:
    """The arguments are `ColumnOperands`, and then the fields of `ColumnOptions`. Summed dimensions are kept."""
    dtypes = tuple([t.dtype for t in factors])
    result: Tensor = graph_call(COLUMN_SUM, ("column_sum", *options, dtypes), factors)
    return result


def _allocate(factors: list[Tensor], *options: Any) -> Tensor:
    own = ColumnOptions._make(("column_sum", *options, ()))
    return factors[0].new_empty(own.result(factors[0].shape), dtype=own.dtype)


OPERATOR = graph_operator(
    "column_sum(Tensor[] factors, int first, int end, ScalarType scaled, ScalarType dtype) -> Tensor",
    column_sum,
    _allocate,
    direct=True,
)
