"""The operands and options of a weight norm, and their checks."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch.checks import check_operands
from ...dispatch.dimensions import Dimensions
from ...dispatch.errors import DimensionError, OperandError, OperandTypeError
from ...dispatch.operands import Roles, present

ROLES = Roles(leaders=("v",), never_plain=("v", "w_grad"))


class WeightOperands(NamedTuple):
    v: Tensor
    g: Tensor
    w_grad: Tensor | None = None  # given with `norms`, for the backward
    norms: Tensor | None = None


class WeightOptions(NamedTuple):
    op: str
    dim: int


def check_weight(options: WeightOptions, operands: WeightOperands) -> None:
    (op, dim), o = options, operands
    backward = op == "weight_norm_backward"
    check_operands(op, ROLES, o, o._fields if backward else ("v", "g"))
    whole = op == "weight_norm" and dim == -1
    if not whole:
        _check_dim(op, dim, o.v)
    count = 1 if whole else o.v.shape[dim]
    for name, t in (("g", o.g), ("norms", o.norms)):
        if t is not None and math.prod(t.shape) != count:
            raise OperandError(
                f"{op}: {name} of shape {list(t.shape)} must have one element per norm, "
                f"and v of shape {list(o.v.shape)} has {count} with dim={dim}"
            )
        if t is not None and t.device != o.v.device:
            raise OperandError(f"{op}: {name} is on {t.device}, but v is on {o.v.device}")
    if o.w_grad is not None and o.w_grad.shape != o.v.shape:
        raise OperandError(f"{op}: w_grad has shape {list(o.w_grad.shape)}, but v has shape {list(o.v.shape)}")
    if op != "weight_norm" or dim in (0, o.v.ndim - 1):  # elsewhere PyTorch promotes
        wanted = {"g": o.v.dtype, "w_grad": o.v.dtype, "norms": torch.promote_types(o.v.dtype, torch.float32)}
        for name, t in present(o)[1:]:
            if t.dtype != wanted[name]:
                raise OperandTypeError(f"{op}: {name} is {t.dtype}, but v of {o.v.dtype} needs {wanted[name]}")


def _check_dim(op: str, dim: int, v: Tensor) -> None:
    if not isinstance(dim, int):
        raise TypeError(f"{op}: dim must be an integer, not {type(dim).__name__}")
    if not -v.ndim <= dim < v.ndim:
        raise DimensionError(f"{op}: dim={dim} is not a dimension of v, whose shape is {list(v.shape)}")


def weight_dimensions(options: WeightOptions, o: WeightOperands) -> Dimensions:
    results = {"w": tuple(o.v.shape), "per_norm": tuple(o.g.shape)}
    if options.op == "weight_norm" and options.dim == -1:
        return Dimensions(results, [], {})
    axis, count = options.dim % o.v.ndim - o.v.ndim, o.v.shape[options.dim]
    shapes = {"g": o.g.shape, "per_norm": o.g.shape, "norms": (o.g if o.norms is None else o.norms).shape}
    if count < 2 or any(count not in shape for shape in shapes.values()):  # no one dimension counts the norms
        return Dimensions(results, [], {})
    return Dimensions(results, [axis], {field: (axis,) * len(shape) for field, shape in shapes.items()})
