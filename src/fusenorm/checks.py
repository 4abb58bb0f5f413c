"""The checks that name the operand at fault. Nothing here reads or writes data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .operands import (
    OUTPUTS,
    NormOptions,
    Operands,
    RopeOperands,
    RopeOptions,
    RowOperands,
    RowOptions,
    RowShapes,
    Shape,
    WeightOperands,
    WeightOptions,
    present,
    public_name,
    stream_of,
)


def check_row(options: RowOptions, operands: RowOperands) -> RowShapes:
    op, o = options.op, operands
    if options.rounding not in ("eager", "once"):
        raise ValueError(f"{op}: rounding must be 'eager' or 'once', not {options.rounding!r}")
    if not isinstance(options.scale_offset, (int, float)):
        raise TypeError(f"{op}: scale_offset must be a number, not {type(options.scale_offset).__name__}")
    _check_operands(op, o, ("x",) if op == "norm_modulate" else ("residual", "x"))
    if o.indices is not None and o.indices.ndim != 2:
        raise ValueError(f"{op}: index must be [B or 1, L], but its shape is {list(o.indices.shape)}")

    shape = tuple(o.x.shape)
    if o.residual is not None:
        shape = _broadcast(op, "residual", o.residual.shape, "x", shape)
    stream = shape = _with_modulation(op, o._replace(indices=None) if options.plain_gate else o, "gate", shape)
    if options.norm is not None:
        _check_norm(op, NormOptions(*options.norm), o, stream)
    for field in ("weight", "bias"):
        if getattr(o, field) is not None:
            shape = _broadcast(op, public_name(field), getattr(o, field).shape, "x", shape)
    shape = _with_modulation(op, o, "shift", _with_modulation(op, o, "scale", shape))
    dtype = options.dtype or stream_of(o).dtype
    _check_output(op, "out", o.out, shape, dtype)
    _check_output(op, "residual_out", o.residual_out, stream, dtype)
    return RowShapes(stream, shape)


def check_rope(options: RopeOptions, operands: RopeOperands) -> None:
    op, o = options.op, operands
    if options.arithmetic not in ("separate", "complex", "addcmul"):
        raise ValueError(f"{op}: arithmetic must be 'separate', 'complex' or 'addcmul', not {options.arithmetic!r}")
    _check_operands(op, o, ("x", "cos", "sin"))
    if o.x.ndim != 4:
        raise ValueError(f"{op}: x must be [B, L, H, Dh], but its shape is {list(o.x.shape)}")
    batch, length, heads, size = o.x.shape
    if options.per_channel:
        if o.cos.ndim == 0 or o.cos.shape[-1] > size or o.cos.shape[-1] % 2:
            raise ValueError(f"{op}: cos of shape {list(o.cos.shape)} must end in two entries for each pair of x")
    elif o.cos.ndim == 0 or 2 * o.cos.shape[-1] > size:
        raise ValueError(
            f"{op}: cos of shape {list(o.cos.shape)} must end in one entry per pair, "
            f"and x of shape {list(o.x.shape)} has at most {size // 2} pairs"
        )
    for name, table in (("cos", o.cos), ("sin", o.sin)):
        check_fits(op, name, table.shape, "x's pairs", (batch, length, heads, o.cos.shape[-1]))
    if options.arithmetic == "complex" and (o.cos.dtype != o.sin.dtype or o.cos.dtype == torch.bfloat16):
        raise TypeError(
            f"{op}: complex arithmetic needs cos and sin of one dtype other than bfloat16, "
            f"but they are {o.cos.dtype} and {o.sin.dtype}"
        )
    if options.norm is not None:
        shape = (batch, length, heads * size) if options.across_heads else tuple(o.x.shape)
        _check_norm(op, NormOptions(*options.norm), o, shape)
        for field in ("weight", "bias"):
            if getattr(o, field) is not None:
                check_fits(op, public_name(field), getattr(o, field).shape, "x", shape)
    _check_output(op, "out", o.out, tuple(o.x.shape), o.x.dtype)


def check_weight(options: WeightOptions, operands: WeightOperands) -> None:
    (op, dim), o = options, operands
    backward = op == "weight_norm_backward"
    _check_operands(op, o, o._fields if backward else ("v", "g"))
    whole = op == "weight_norm" and dim == -1
    if not whole:
        check_dim(op, dim, o.v)
    count = 1 if whole else o.v.shape[dim]
    for name, t in (("g", o.g), ("norms", o.norms)):
        if t is not None and math.prod(t.shape) != count:
            raise ValueError(
                f"{op}: {name} of shape {list(t.shape)} must have one element per norm, "
                f"and v of shape {list(o.v.shape)} has {count} with dim={dim}"
            )
        if t is not None and t.device != o.v.device:
            raise ValueError(f"{op}: {name} is on {t.device}, but v is on {o.v.device}")
    if o.w_grad is not None and o.w_grad.shape != o.v.shape:
        raise ValueError(f"{op}: w_grad has shape {list(o.w_grad.shape)}, but v has shape {list(o.v.shape)}")
    if op != "weight_norm" or dim in (0, o.v.ndim - 1):  # elsewhere PyTorch promotes
        wanted = {"g": o.v.dtype, "w_grad": o.v.dtype, "norms": torch.promote_types(o.v.dtype, torch.float32)}
        for name, t in present(o)[1:]:
            if t.dtype != wanted[name]:
                raise TypeError(f"{op}: {name} is {t.dtype}, but v of {o.v.dtype} needs {wanted[name]}")


def check_dim(op: str, dim: int, v: Tensor) -> None:
    if not isinstance(dim, int):
        raise TypeError(f"{op}: dim must be an integer, not {type(dim).__name__}")
    if not -v.ndim <= dim < v.ndim:
        raise ValueError(f"{op}: dim={dim} is not a dimension of v, whose shape is {list(v.shape)}")


def check_tensors(op: str, tensors: Mapping[str, Any], leader: str = "x") -> None:
    """Each is a floating-point tensor on the leader's device, but for "index", which holds integers."""
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(t).__name__}")
    device = tensors[leader].device
    for name, t in tensors.items():
        if name == "index":
            if t.is_floating_point() or t.is_complex():
                raise TypeError(f"{op}: index must be an integer or bool tensor, not {t.dtype}")
        elif not t.is_floating_point():
            raise TypeError(f"{op}: {name} must be a floating-point tensor, not {t.dtype}")
        host_scalar = t.ndim == 0 and t.device.type == "cpu" and name not in OUTPUTS  # PyTorch takes these anywhere
        if t.device != device and not host_scalar:
            raise ValueError(f"{op}: {name} is on {t.device}, but {leader} is on {device}")


def _check_operands(op: str, operands: Operands, required: Sequence[str]) -> None:
    given = [(field, getattr(operands, field)) for field in required] + present(operands)
    check_tensors(op, {public_name(field): t for field, t in given}, "x" if "x" in required else "v")


def _check_norm(op: str, norm: NormOptions, operands: Operands, shape: Shape) -> None:
    if not shape:
        raise ValueError(f"{op}: x has no dimension to normalise")
    if norm.module_width is not None and norm.module_width != shape[-1]:
        raise ValueError(f"{op}: norm is a module of width {norm.module_width}, but x has shape {list(shape)}")
    if norm.kind == "rms_unfused":
        return  # its weight and bias broadcast like any other operand
    for field in ("weight", "bias"):
        t = getattr(operands, field)
        if t is not None and tuple(t.shape) != shape[-1:]:
            raise ValueError(
                f"{op}: norm.{field} has shape {list(t.shape)}, but x of shape {list(shape)} needs [{shape[-1]}]"
            )


def table_shape(op: str, operands: RowOperands, name: str) -> Shape:
    """The shape of a gate, scale or shift that is present: of its sum, if it is a pair."""
    table, term = getattr(operands, name), getattr(operands, name + "_term")
    if term is None:
        return tuple(table.shape)
    return _broadcast(op, f"{name}[1]", term.shape, f"{name}[0]", table.shape)


def _with_modulation(op: str, operands: RowOperands, name: str, shape: Shape) -> Shape:
    """`shape` broadcast against a gate, scale or shift."""
    if getattr(operands, name) is None:
        return shape
    own, index = table_shape(op, operands, name), operands.indices
    if index is None:
        return _broadcast(op, name, own, "x", shape)
    if len(own) != 3:
        raise ValueError(f"{op}: with an index, {name} must be [B or 1, K, D], but its shape is {list(own)}")
    if own[0] != index.shape[0] and own[0] != 1 and index.shape[0] != 1:
        raise ValueError(
            f"{op}: {name} of shape {list(own)} and index of shape {list(index.shape)} differ in their batch size"
        )
    rows = (index.shape[0] if own[0] == 1 else own[0], index.shape[1], own[2])
    return _broadcast(
        op, f"{name} of shape {list(own)} at index of shape {list(index.shape)}, which is", rows, "x", shape
    )


def _broadcast(op: str, name: str, shape: Sequence[int], other_name: str, other: Sequence[int]) -> Shape:
    rank = max(len(shape), len(other))
    result = []
    for a, b in zip(*((1,) * (rank - len(s)) + tuple(s) for s in (shape, other))):  # noqa: B905
        if a != b and a != 1 and b != 1:
            raise ValueError(
                f"{op}: {name} of shape {list(shape)} does not broadcast with {other_name} of shape {list(other)}"
            )
        result.append(b if a == 1 else a)
    return tuple(result)


def check_fits(op: str, name: str, shape: Sequence[int], target_name: str, target: Shape) -> None:
    if _broadcast(op, name, shape, target_name, target) != target:
        raise ValueError(f"{op}: {name} of shape {list(shape)} does not fit {target_name} of shape {list(target)}")


def _check_output(op: str, name: str, out: Tensor | None, shape: Shape, dtype: torch.dtype) -> None:
    if out is None:
        return
    if tuple(out.shape) != shape:
        raise ValueError(f"{op}: {name} has shape {list(out.shape)}, but the result has shape {list(shape)}")
    if out.dtype != dtype:
        raise TypeError(f"{op}: {name} is {out.dtype}, but the result is {dtype}")
