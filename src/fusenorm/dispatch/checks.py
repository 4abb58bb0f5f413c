"""The checks that operations share. Each names the operand at fault, and none reads or writes data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.layout import Shape
from .errors import OperandError, OperandTypeError
from .operands import Operands, Roles, present


def check_operands(op: str, roles: Roles, operands: Operands, required: Sequence[str]) -> None:
    """`check_tensors` for a call's operands. The `required` ones, which include the leader, may not be None."""
    given = [(field, getattr(operands, field)) for field in required] + present(operands)
    named = {roles.name(field): t for field, t in given}
    integers = [roles.name(field) for field in roles.integers]
    check_tensors(op, named, roles.name(roles.leading_field(operands)), integers, roles.outputs)


def check_tensors(
    op: str, tensors: Mapping[str, Any], leader: str = "x", integers: Sequence[str] = (), outputs: Sequence[str] = ()
) -> None:
    """Each is a tensor on the leader's device. The `integers` hold integers or bools, and the others floats."""
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(t).__name__}")
    device = tensors[leader].device
    for name, t in tensors.items():
        if name in integers:
            if t.is_floating_point() or t.is_complex():
                raise OperandTypeError(f"{op}: {name} must be an integer or bool tensor, not {t.dtype}")
        elif not t.is_floating_point():
            raise OperandTypeError(f"{op}: {name} must be a floating-point tensor, not {t.dtype}")
        host_scalar = t.ndim == 0 and t.device.type == "cpu" and name not in outputs  # PyTorch takes these anywhere
        if t.device != device and not host_scalar:
            raise OperandError(f"{op}: {name} is on {t.device}, but {leader} is on {device}")


def broadcast_shape(op: str, name: str, shape: Sequence[int], other_name: str, other: Sequence[int]) -> Shape:
    rank = max(len(shape), len(other))
    result = []
    for a, b in zip(*((1,) * (rank - len(s)) + tuple(s) for s in (shape, other))):  # noqa: B905
        if a != b and a != 1 and b != 1:
            raise OperandError(
                f"{op}: {name} of shape {list(shape)} does not broadcast with {other_name} of shape {list(other)}"
            )
        result.append(b if a == 1 else a)
    return tuple(result)


def check_fits(op: str, name: str, shape: Sequence[int], target_name: str, target: Shape) -> None:
    if broadcast_shape(op, name, shape, target_name, target) != target:
        raise OperandError(f"{op}: {name} of shape {list(shape)} does not fit {target_name} of shape {list(target)}")


def check_output(op: str, name: str, out: Tensor | None, shape: Shape, dtype: torch.dtype) -> None:
    if out is None:
        return
    if tuple(out.shape) != shape:
        raise OperandError(f"{op}: {name} has shape {list(out.shape)}, but the result has shape {list(shape)}")
    if out.dtype != dtype:
        raise OperandTypeError(f"{op}: {name} is {out.dtype}, but the result is {dtype}")
