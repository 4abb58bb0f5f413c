"""The operands and options of a rotation, and their checks."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.checks import check_fits, check_operands, check_output
from ...dispatch.dimensions import Dimensions
from ...dispatch.errors import OperandError, OperandTypeError
from ...dispatch.norms import NORM_NAMES, NormOptions, check_norm
from ...dispatch.operands import Roles
from ...reference import Arithmetic
from ...runtime.layout import Memory

HEADS = -2  # their axis in x
ROLES = Roles(outputs=("out",), read_first=("x",), never_plain=("x",), names=NORM_NAMES)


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


class RopeOptions(NamedTuple):
    op: str
    norm: Any
    interleaved: bool
    across_heads: bool
    arithmetic: Arithmetic
    widened: bool = False  # rotate in fp32, whatever the dtypes
    per_channel: bool = False  # the tables are [..., 2P], laid out like the channels. Only with "separate"
    narrowed: bool = False  # the tables are first rounded to x's dtype. Only with "separate", and not `widened`


def check_rope(options: RopeOptions, operands: RopeOperands) -> None:
    op, o = options.op, operands
    if options.arithmetic not in ("separate", "complex", "addcmul"):
        raise ValueError(f"{op}: arithmetic must be 'separate', 'complex' or 'addcmul', not {options.arithmetic!r}")
    check_operands(op, ROLES, o, ("x", "cos", "sin"))
    if o.x.ndim != 4:
        raise OperandError(f"{op}: x must be [B, L, H, Dh], but its shape is {list(o.x.shape)}")
    batch, length, heads, size = o.x.shape
    if options.per_channel:
        if o.cos.ndim == 0 or o.cos.shape[-1] > size or o.cos.shape[-1] % 2:
            raise OperandError(f"{op}: cos of shape {list(o.cos.shape)} must end in two entries for each pair of x")
    elif o.cos.ndim == 0 or 2 * o.cos.shape[-1] > size:
        raise OperandError(
            f"{op}: cos of shape {list(o.cos.shape)} must end in one entry per pair, "
            f"and x of shape {list(o.x.shape)} has at most {size // 2} pairs"
        )
    for name, table in (("cos", o.cos), ("sin", o.sin)):
        check_fits(op, name, table.shape, "x's pairs", (batch, length, heads, o.cos.shape[-1]))
    if options.arithmetic == "complex" and (o.cos.dtype != o.sin.dtype or o.cos.dtype == torch.bfloat16):
        raise OperandTypeError(
            f"{op}: complex arithmetic needs cos and sin of one dtype other than bfloat16, "
            f"but they are {o.cos.dtype} and {o.sin.dtype}"
        )
    if options.norm is not None:
        shape = (batch, length, heads * size) if options.across_heads else tuple(o.x.shape)
        check_norm(op, NormOptions(*options.norm), o, shape)
        for field in ("weight", "bias"):
            if getattr(o, field) is not None:
                check_fits(op, ROLES.name(field), getattr(o, field).shape, "x", shape)
    check_output(op, "out", o.out, tuple(o.x.shape), o.x.dtype)


def rope_dimensions(options: RopeOptions, o: RopeOperands) -> Dimensions:
    results = {"out": tuple(o.x.shape)}
    if options.norm is not None and options.across_heads:
        return Dimensions(results, [-4, -3], {"weight": (-4, -3, None), "bias": (-4, -3, None)})
    return Dimensions(results, [-4, -3, HEADS], {})


def rope_layouts(options: Any, operands: RopeOperands) -> dict[str, Memory]:
    return {"out": Memory.dense(tuple(operands.x.shape), operands.x.dtype)}
