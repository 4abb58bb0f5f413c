"""The operands and options of a call, by name."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .norm import Kind, Norm
from .reference import Arithmetic, Modulation, Rounding

Shape = tuple[int, ...]
MODULATIONS = ("gate", "scale", "shift")
OUTPUTS = ("out", "residual_out")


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
    passed: Tensor | None = None  # a table whose chosen rows are one more result
    passed_out: Tensor | None = None

    def modulation(self, name: str) -> Modulation | None:
        table, term = getattr(self, name), getattr(self, name + "_term")
        return table if term is None else (table, term)


class RopeOperands(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    out: Tensor | None = None
    cos1: Tensor | None = None  # with compact tables, those of the second and third axis
    sin1: Tensor | None = None
    cos2: Tensor | None = None
    sin2: Tensor | None = None


class WeightOperands(NamedTuple):
    v: Tensor
    g: Tensor
    w_grad: Tensor | None = None  # these two make it the backward
    norms: Tensor | None = None

    @property
    def x(self) -> Tensor:
        """The operand whose device the others must have."""
        return self.v


class ActivationOperands(NamedTuple):
    x: Tensor
    factor: Tensor | None = None
    out: Tensor | None = None
    table: Tensor | None = None  # the function's value at each of x's bit patterns


class GradientOperands(NamedTuple):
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


Operands = RowOperands | RopeOperands | WeightOperands | ActivationOperands | GradientOperands


class NormOptions(NamedTuple):
    """A `Norm` without its tensors, so that it can be a key."""

    cls: type[Norm]
    kind: Kind
    eps: float
    upcast: bool
    unit_offset: bool
    module_width: int | None  # of the module that it came from, if that says
    autocast: bool  # it is on, and may change what this norm computes

    def with_tensors(self, operands: RowOperands | RopeOperands) -> Norm:
        return self.cls(self.kind, operands.weight, operands.bias, self.eps, self.upcast, self.unit_offset)


class RowOptions(NamedTuple):
    op: str
    norm: Any  # the fields of NormOptions, or None
    rounding: Rounding
    scale_offset: float = 1.0
    dtype: torch.dtype | None = None  # of the results, where it is not the stream's
    plain_gate: bool = False  # the index does not apply to the gate


class RopeOptions(NamedTuple):
    op: str
    norm: Any
    interleaved: bool
    across_heads: bool
    arithmetic: Arithmetic
    widened: bool = False  # rotate in fp32, whatever the dtypes
    per_channel: bool = False  # the tables are [..., 2P], laid out like the channels. Only with "separate"


class WeightOptions(NamedTuple):
    op: str
    dim: int


class ActivationOptions(NamedTuple):
    op: str
    function: str | None


class GradientOptions(NamedTuple):
    op: str
    wanted: tuple[Any, ...]  # the fields of a `Wanted` for each result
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

    def is_indexed(self, quantity: str, operands: GradientOperands) -> bool:
        return operands.indices is not None and quantity in MODULATIONS and not (self.plain_gate and quantity == "gate")


class Wanted(NamedTuple):
    """A gradient to compute. The halves of a pair are the same quantity."""

    quantity: str  # "stream", "branch", "gate", "weight", "bias", "scale", "shift", "cos" or "sin"
    dtype: torch.dtype
    sizes: Shape  # -1 stands for the result's size, so that this does not depend on the batch size or the length

    def shape(self, options: GradientOptions, operands: GradientOperands) -> Shape:
        if self.quantity in ("weight", "bias", "cos", "sin"):
            return tuple(getattr(operands, self.quantity).shape)
        full = operands.x.shape[operands.x.ndim - len(self.sizes) :]
        return tuple(n if size == -1 else size for size, n in zip(self.sizes, full, strict=True))


class RowShapes(NamedTuple):
    stream: Shape  # of residual + gate * x
    result: Shape


def norm_of(options: RowOptions | RopeOptions, operands: RowOperands | RopeOperands) -> Norm | None:
    return None if options.norm is None else NormOptions(*options.norm).with_tensors(operands)


def public_name(field: str) -> str:
    """An operand's name as the caller wrote it."""
    if field.endswith("_term"):
        return field.removesuffix("_term") + "[1]"
    return {"indices": "index", "weight": "norm.weight", "bias": "norm.bias"}.get(field, field)


def present(operands: Operands) -> list[tuple[str, Tensor]]:
    """(field, tensor) for each operand that was given."""
    return [(field, t) for field, t in zip(operands._fields, operands) if t is not None]  # noqa: B905


def slots_of(operands: Operands) -> list[int]:
    """The positions of the operands that were given."""
    return [slot for slot, t in enumerate(operands) if t is not None]


# For code that Dynamo traces. In torch 2.10 it cannot read a property of a named tuple.
def x_of(operands: Operands) -> Tensor:
    return operands.v if isinstance(operands, WeightOperands) else operands.x


def stream_of(operands: RowOperands) -> Tensor:
    """The operand whose dtype and layout the results take."""
    return operands.x if operands.residual is None else operands.residual


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
