"""The operands and options of a row operation, and their checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.checks import broadcast_shape, check_operands, check_output
from ...dispatch.dimensions import Dimensions
from ...dispatch.errors import OperandError
from ...dispatch.norms import NORM_NAMES, NormOptions, check_norm
from ...dispatch.operands import Roles
from ...reference import Modulation, Rounding
from ...runtime.layout import Shape

MODULATIONS = ("gate", "scale", "shift")
ROLES = Roles(
    outputs=("out", "residual_out"),
    integers=("indices",),
    read_first=("residual", "x"),
    never_plain=("residual", "x"),
    names=NORM_NAMES | {"indices": "index"} | {f"{name}_term": f"{name}[1]" for name in MODULATIONS},
)


class RowOperands(NamedTuple):
    """The tensors of a row operation, in the kernel's order. A `_term` is the second half of a (table, temb) pair."""

    residual: Tensor | None
    x: Tensor
    gate: Tensor | None = None
    gate_term: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None
    scale_term: Tensor | None = None
    shift: Tensor | None = None
    shift_term: Tensor | None = None
    indices: Tensor | None = None
    out: Tensor | None = None
    residual_out: Tensor | None = None
    passed: Tensor | None = None  # an indexed table, whose gathered rows are one more result
    passed_out: Tensor | None = None

    def modulation(self, name: str) -> Modulation | None:
        table, term = getattr(self, name), getattr(self, name + "_term")
        return table if term is None else (table, term)


class RowOptions(NamedTuple):
    op: str
    norm: Any  # the fields of NormOptions, or None
    rounding: Rounding
    scale_offset: float = 1.0
    dtype: torch.dtype | None = None  # of the results, where it is not the stream's
    plain_gate: bool = False  # the index does not apply to the gate


class RowShapes(NamedTuple):
    stream: Shape  # of residual + gate * x
    result: Shape


def stream_of(operands: RowOperands) -> Tensor:
    """The operand whose dtype and layout the results take."""
    return operands.x if operands.residual is None else operands.residual


def outputs_of(options: RowOptions) -> tuple[str, ...]:
    return ("out", "residual_out") if options.op == "add_norm_modulate" else ("out",)


_OFFSET = RowOptions._fields.index("scale_offset")


def sign_of_zero_offset(options: Sequence[Any]) -> float | None:
    """A scale offset of 0.0 equals one of -0.0, but they can give zeros of different signs."""
    return math.copysign(1, options[_OFFSET]) if options[_OFFSET] == 0 else None


def check_row(options: RowOptions, operands: RowOperands) -> RowShapes:
    op, o = options.op, operands
    if options.rounding not in ("eager", "once"):
        raise ValueError(f"{op}: rounding must be 'eager' or 'once', not {options.rounding!r}")
    if not isinstance(options.scale_offset, (int, float)):
        raise TypeError(f"{op}: scale_offset must be a number, not {type(options.scale_offset).__name__}")
    check_operands(op, ROLES, o, ("x",) if op == "norm_modulate" else ("residual", "x"))
    if o.indices is not None and o.indices.ndim != 2:
        raise OperandError(f"{op}: index must be [B or 1, L], but its shape is {list(o.indices.shape)}")

    shape = tuple(o.x.shape)
    if o.residual is not None:
        shape = broadcast_shape(op, "residual", o.residual.shape, "x", shape)
    stream = shape = _with_modulation(op, o._replace(indices=None) if options.plain_gate else o, "gate", shape)
    if options.norm is not None:
        check_norm(op, NormOptions(*options.norm), o, stream)
    for field in ("weight", "bias"):
        if getattr(o, field) is not None:
            shape = broadcast_shape(op, ROLES.name(field), getattr(o, field).shape, "x", shape)
    shape = _with_modulation(op, o, "shift", _with_modulation(op, o, "scale", shape))
    dtype = options.dtype or stream_of(o).dtype
    check_output(op, "out", o.out, shape, dtype)
    check_output(op, "residual_out", o.residual_out, stream, dtype)
    return RowShapes(stream, shape)


def table_shape(op: str, operands: RowOperands, name: str) -> Shape:
    """The shape of a gate, scale or shift that is present: of its sum, if it is a pair."""
    table, term = getattr(operands, name), getattr(operands, name + "_term")
    if term is None:
        return tuple(table.shape)
    return broadcast_shape(op, f"{name}[1]", term.shape, f"{name}[0]", table.shape)


def _with_modulation(op: str, operands: RowOperands, name: str, shape: Shape) -> Shape:
    """`shape` broadcast against a gate, scale or shift."""
    if getattr(operands, name) is None:
        return shape
    own, index = table_shape(op, operands, name), operands.indices
    if index is None:
        return broadcast_shape(op, name, own, "x", shape)
    if len(own) != 3:
        raise OperandError(f"{op}: with an index, {name} must be [B or 1, K, D], but its shape is {list(own)}")
    if own[0] != index.shape[0] and own[0] != 1 and index.shape[0] != 1:
        raise OperandError(
            f"{op}: {name} of shape {list(own)} and index of shape {list(index.shape)} differ in their batch size"
        )
    rows = (index.shape[0] if own[0] == 1 else own[0], index.shape[1], own[2])
    return broadcast_shape(
        op, f"{name} of shape {list(own)} at index of shape {list(index.shape)}, which is", rows, "x", shape
    )


def row_dimensions(options: RowOptions, o: RowOperands) -> Dimensions:
    stream, result = check_row(options, o)
    results, free = {"out": result}, list(range(-len(result), 0 if options.norm is None else -1))
    if options.op == "add_norm_modulate":
        results["residual_out"] = stream
        free = [axis for axis in free if -axis <= len(stream) and stream[axis] == result[axis]]
    if o.passed is not None:
        results["passed_out"] = result
    special: dict[str, tuple[int | None, ...]] = {}
    if o.indices is not None:
        special["indices"] = (-3, -2)
        for name in (*(MODULATIONS[1:] if options.plain_gate else MODULATIONS), "passed"):
            special[name] = special[name + "_term"] = (-3, None, -1)
    return Dimensions(results, free, special)
