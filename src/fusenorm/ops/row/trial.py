"""The self-checks that run on the row kernel: one for each summation order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dispatch.exactness import require
from ...dispatch.norms import eager_dtype
from ...dispatch.selfcheck import Check, Random, run_once
from ...eager.equality import same_bits
from ...eager.orders import MANY_ROWS
from ...kernels.powers import floor_power
from ...kernels.spec import Formula, Order
from ...norm import Norm
from ...runtime.launch import Launch
from .launch import row_launch
from .operands import RowOperands

_ROWS = 128
_MOST_ELEMENTS = 2**25  # of a trial's input. A larger call counts as one of this size
_DRAWN_ELEMENTS = 2**22  # among so many results, about `_ROWS` are within one fp32 ulp of a tie in bf16


def require_order(launch: Launch, options: Any, operands: Any, rows: int, dtype: torch.dtype) -> str:
    """`require` the order that a launch over these rows sums in, if it has one. Returns the note for `trace`."""
    if (order := launch.order) is None:
        return ""
    affine = operands.weight is not None, operands.bias is not None
    return require_order_for(order, rows, eager_dtype(options, operands, dtype), affine, operands.x.device, [launch])


def require_order_for(
    order: Order, rows: int, dtype: torch.dtype, affine: tuple[bool, bool], device: torch.device,
    launches: Sequence[Launch] = (),
) -> str:  # fmt: skip
    """`dtype` is that in which PyTorch's norm would get the rows, and `affine` whether it has a weight and a bias."""
    note = require(order_check(order, rows), device, launches).note
    if order.kind != "rms_unfused" or rows >= MANY_ROWS:  # fewer have orders of their own, tried at their own count
        require(_call_check(order, rows, dtype, affine), device)
    return note


def order_check(order: Order, rows: int) -> Check:
    """That PyTorch sums this many rows in this order. In fp32, a wrong order shows in about every other row."""
    batch = floor_power(rows) if order.kind == "rms_unfused" and rows < MANY_ROWS else _ROWS
    return Check((order, batch), f"{order.kind} at width {order.width}", partial(_try_order, order, batch))


def _call_check(order: Order, rows: int, dtype: torch.dtype, affine: tuple[bool, bool]) -> Check:
    """That PyTorch runs the same arithmetic for this dtype and about this many rows as it did in `order_check`.

    It compares PyTorch with itself, so it compiles nothing.
    """
    most = floor_power(max(_MOST_ELEMENTS // order.width, _ROWS))
    counts = min(floor_power(rows), most), min(2 * floor_power(rows), most)
    affine = (False, False) if order.kind == "rms_unfused" else affine  # those are separate operations
    name = f"{order.kind} at width {order.width} for {counts[0]} to {counts[1]} rows of {dtype}"
    return Check((name, affine), name, partial(_try_call, order, counts, dtype, affine))


def order_sensitive_rows(width: int, random: Random) -> Tensor:
    """Every other row lies about zero, so that its lanes' means differ in size and merging them rounds.

    Its first column is zero. With no bias there, that result is a multiple of the mean, and shows its last bit.
    """
    x = random(_ROWS, width)
    x[::2] -= 0.3
    x[::2, 0] = 0
    return x


def _try_order(order: Order, batch: int, random: Random) -> bool:
    kind: Any = order.kind
    x, weight, bias = order_sensitive_rows(order.width, random), random(order.width), random(order.width)
    bias[0] = 0
    norm = Norm(kind, weight, bias if kind == "layer" else None)
    # Both counts are powers of two, so one launch over all the rows has the mean's factor of each batch.
    operands = RowOperands(None, x, weight=weight, bias=norm.bias, out=(out := torch.empty_like(x)))
    run_once(row_launch(operands, {}, tuple(x.shape), Formula(order), norm.eps, 1.0), operands)
    return same_bits(out, torch.cat([norm(part) for part in x.split(batch)]) if batch < _ROWS else norm(x))


def _try_call(
    order: Order, counts: tuple[int, int], dtype: torch.dtype, affine: tuple[bool, bool], random: Random
) -> bool:
    kind: Any = order.kind
    weight, bias = (random(order.width).to(dtype) if given else None for given in affine)
    norm, wide = Norm(kind, weight, bias), Norm(kind, weight, bias, upcast=True)
    x = random(_ROWS, order.width) if dtype == torch.float32 else _rows_near_ties(wide, order.width, dtype, random)
    want = wide(x).to(dtype)

    def holds(count: int) -> bool:
        if count < _ROWS:
            return torch.equal(torch.cat([norm(part) for part in x.split(count)]), want)
        got = norm(x.repeat(count // _ROWS, 1)).view(-1, *x.shape)
        return torch.equal(got, want.expand_as(got))

    return all(map(holds, set(counts)))


def _rows_near_ties(wide: Norm, width: int, dtype: torch.dtype, random: Random) -> Tensor:
    """Rounding to 16 bits hides a change of order, except in a result that lies halfway between two values."""
    drawn = random(_ROWS, max(_DRAWN_ELEMENTS // (_ROWS * width), 1), width).to(dtype)
    step = 2**16 if dtype == torch.bfloat16 else 2**13  # between 16-bit values, in fp32 ulps
    distance = wide(drawn).view(torch.int32).bitwise_and_(step - 1).sub_(step // 2).abs_()
    nearest = distance.flatten(1).argmin(1) // width
    return drawn.gather(1, nearest.view(-1, 1, 1).expand(-1, 1, width)).squeeze(1)
