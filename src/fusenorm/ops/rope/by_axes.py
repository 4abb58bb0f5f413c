"""RoPE on split halves from compact tables, one per axis of the token grid. The rope kernel reads them in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import reference
from ...dispatch.addressing import too_large
from ...dispatch.checks import check_operands
from ...dispatch.core import dispatch
from ...dispatch.dimensions import Dimensions
from ...dispatch.operation import Operation, Plan
from ...dispatch.samples import keeping
from ...dispatch.steps import kernel_plan, torch_plan
from ...eager.orders import NoKernelOrder
from ...kernels.spec import Formula
from ...runtime.layout import Memory
from ...runtime.trace import Call
from .launch import rope_launch
from .operands import HEADS, ROLES, RopeOperands, rope_layouts
from .spec import Axes, Rotation
from .trial import require_arithmetic

MOST_TABLES = 3


class AxisOptions(NamedTuple):
    op: str
    first_head: int
    pad: int
    pad_every: int


def axis_rope(
    x: Tensor, tables: Sequence[tuple[Tensor, Tensor]], *, first_head: int, pad: int, pad_every: int, out: Tensor | None
) -> Tensor:
    """Rotate with the arithmetic of "addcmul". The caller has checked the shapes.

    Count a token's pairs across its heads from `first_head`, and subtract `pad`. With A tables, pair n then uses column
    n // A of table n % A, and a pair with a negative n stays as it is.

    Args:
        x: [B, I, J, K, H, Dh], with the tokens as a grid.
        tables: One to three (cos, sin), of one dtype. Each broadcasts to [B, I, J, K, 1, its own width].
        first_head: The number of x's first head.
        pad: See above.
        pad_every: If not 0, each head whose number is a multiple of it also keeps its first `pad` pairs.
        out: Receives the result.
    """
    first, *others = tables
    tensors = (x, *first, None, None, out, *(t for pair in others for t in pair))
    result: Tensor = dispatch(AXIS_ROPE, ("norm_rope", first_head, pad, pad_every), tensors)
    return result


def _tables(o: RopeOperands) -> list[tuple[Tensor, Tensor]]:
    pairs = (o.cos, o.sin), (o.cos1, o.sin1), (o.cos2, o.sin2)
    return [(cos, sin) for cos, sin in pairs if cos is not None and sin is not None]


def _check(options: AxisOptions, operands: RopeOperands) -> None:
    check_operands(options.op, ROLES, operands, ("x", "cos", "sin"))


def _plan(options: AxisOptions, o: RopeOperands, checked: None) -> Plan:
    heads, size = o.x.shape[-2:]
    if reason := too_large(o.x.shape) or too_large([(options.first_head + heads) * size + options.pad]):
        return torch_plan(AXIS_ROPE, options, reason)
    try:
        waived = require_arithmetic("addcmul", o.x).note
    except NoKernelOrder as why:
        return torch_plan(AXIS_ROPE, options, str(why))
    axes = Axes(len(_tables(o)), options.pad, options.pad_every)
    rotation = Rotation(heads, size, size // 2, False, "addcmul", across_heads=False, shared_tables=False, axes=axes)
    result = Memory.dense(tuple(o.x.shape), o.x.dtype) if o.out is None else Memory.of(o.out)
    launch = rope_launch(o, result, Formula(), rotation, 0.0, options.first_head)
    return kernel_plan(Call(options.op, "kernel", waived), launch, ROLES, o, {"out": result})


def _reference(options: AxisOptions, o: RopeOperands) -> Tensor:
    x, tables, half = o.x, _tables(o), o.x.shape[-1] // 2
    heads = torch.arange(x.shape[-2], device=x.device)[:, None] + options.first_head
    slots = torch.arange(half, device=x.device)
    number = heads * half + slots - options.pad
    turned = number >= 0
    if options.pad_every:
        turned = turned & ((heads % options.pad_every != 0) | (slots >= options.pad))
    angles = [o.cos.new_zeros(()), o.sin.new_zeros(())]
    for a, pair in enumerate(tables):
        for i, table in enumerate(pair):
            if width := table.shape[-1]:
                entries = table[..., 0, :][..., (number // len(tables)).clamp(0, width - 1)]
                angles[i] = torch.where(number % len(tables) == a, entries, angles[i])
    cos, sin = (t.expand(*x.shape[:-1], half).flatten(1, 3) for t in angles)
    y = reference.norm_rope(x.flatten(1, 3), cos, sin, interleaved=False, arithmetic="addcmul").reshape(x.shape)
    y = torch.where(torch.cat([turned, turned, turned[:, : x.shape[-1] % 2]], 1), y, x)
    return y if o.out is None else o.out.copy_(y)


def _dimensions(options: AxisOptions, o: RopeOperands) -> Dimensions:
    grid, tables = [-6, -5, -4, -3], ("cos", "sin", "cos1", "sin1", "cos2", "sin2")
    special: dict[str, tuple[int | None, ...]] = dict.fromkeys(tables, (*grid, None, None))
    return Dimensions({"out": tuple(o.x.shape)}, [*grid, HEADS], special, (("first_head", HEADS),))


AXIS_ROPE = Operation(
    "axis_rope",
    AxisOptions,
    RopeOperands,
    ROLES,
    _check,
    _reference,
    _plan,
    layouts=rope_layouts,
    dimensions=_dimensions,
    shrunk=keeping(HEADS, -1),
)
