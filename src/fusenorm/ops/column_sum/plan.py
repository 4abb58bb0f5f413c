"""The two paths of a column sum."""

from __future__ import annotations

from ...dispatch.exactness import require
from ...dispatch.operands import present
from ...dispatch.operation import Operation, Plan
from ...dispatch.steps import torch_plan
from ...eager.orders import NoKernelOrder
from ...runtime.layout import Memory
from ...runtime.trace import Call
from .launch import prepared
from .operands import ROLES, ColumnOperands, ColumnOptions, check_columns
from .trial import columns_check, in_pytorch

_MOST_BYTES = 2**31 - 1  # of the terms, which PyTorch otherwise sums in parts


def _plan(options: ColumnOptions, operands: ColumnOperands, checked: None) -> Plan:
    given, device = [t for _, t in present(operands)], operands.x.device
    layouts = [*map(Memory.of, given)]
    try:
        if operands.x.numel() * options.dtype.itemsize > _MOST_BYTES or not all(t.is_contiguous() for t in given):
            raise NoKernelOrder("its terms take 2 GiB, or are not contiguous")
        waived = require(columns_check(options, layouts, device), device).note
    except NoKernelOrder as why:
        return torch_plan(COLUMN_SUM, options, str(why))
    run = prepared(options, layouts, device)
    return Plan(Call(options.op, "kernel", waived), lambda tensors, addresses: run(tensors[0], addresses))


COLUMN_SUM = Operation(
    "column_sum", ColumnOptions, ColumnOperands, ROLES, check_columns, in_pytorch, _plan,
    replaces=lambda options, gradient: frozenset({"sum"}),
)  # fmt: skip
