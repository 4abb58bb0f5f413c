"""Making a call through a `torch.library` operator, which is how compilers, tracers and dispatch modes see it.

`library` defines the operators. Dynamo traces this file.
"""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.dynamo import autocasts, constant, fixed
from .operands import Operands, present
from .operation import OPERATIONS, Operation
from .operator_text import text_of


def call_text(operation: Operation, options: Any, operands: Operands) -> str | None:
    """The operators' first argument. None if the operation has no operator, or an option is not a plain value."""
    if operation.layouts is None:
        return None
    roles = operation.roles
    fields = [field for field, _ in present(operands) if field not in roles.outputs] + roles.given_outputs(operands)
    return _describe(operation.name, fixed(options), tuple(fields), roles.leader(operands).device.type)


def through_operator(text: str, operation: Operation, options: Any, operands: Operands) -> Any:
    """What `dispatch` returns, from one call of an operator. A single result is not in a tuple."""
    roles = operation.roles
    inputs = [t for field, t in present(operands) if field not in roles.outputs]
    if outputs := [getattr(operands, field) for field in roles.given_outputs(operands)]:
        other = torch.ops.fusenorm.compute_into.default(text, inputs, outputs)
        written = roles.outputs if operation.outputs is None else operation.outputs(options)
        results = [other if getattr(operands, field) is None else getattr(operands, field) for field in written]
    else:
        results = torch.ops.fusenorm.compute.default(text, inputs)
    return results[0] if len(results) == 1 else tuple(results)


def autocast_dtype(device: str) -> torch.dtype | None:
    """None if autocast is off."""
    return torch.get_autocast_dtype(device) if autocasts(device) else None


@constant
def _describe(name: str, options: tuple[Any, ...], fields: tuple[str, ...], device: str) -> str | None:
    named = dict(zip(OPERATIONS[name].options._fields, options, strict=True))
    if autocast := autocast_dtype(device):
        named["autocast"] = autocast
    try:
        return text_of(name, fields, named)
    except TypeError:
        return None
