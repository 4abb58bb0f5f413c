"""The self-checks that run on the row kernel: each summation order, and 16-bit rounding."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ... import reference
from ...dispatch.exactness import require
from ...dispatch.selfcheck import Check, Random, run_once, verdict_of
from ...eager.equality import same_bits
from ...eager.orders import MANY_ROWS
from ...kernels.powers import floor_power
from ...kernels.spec import Formula, Order
from ...norm import Norm
from ...runtime.device import facts
from ...runtime.launch import CompileFailure, Launch
from .launch import row_launch
from .operands import RowOperands

_ROWS = 128


def require_order(launch: Launch, rows: int, device: torch.device) -> str:
    """`require` the order that a launch over this many rows sums in, if it has one. Returns the note for `trace`."""
    return "" if launch.order is None else require(order_check(launch.order, rows), device, [launch]).note


def order_check(order: Order, rows: int) -> Check:
    """That PyTorch sums this many rows in this order. In fp32, a wrong order shows in about every other row."""
    batch = floor_power(rows) if order.kind == "rms_unfused" and rows < MANY_ROWS else _ROWS
    return Check((order, batch), f"{order.kind} at width {order.width}", partial(_try_order, order, batch))


def rounding_failure(device: torch.device) -> str | None:
    """Where it is in doubt, try whether a kernel runs at all, and rounds 16-bit adds and multiplies as PyTorch does."""
    check = Check("rounding", "16-bit rounding", _try_rounding)
    failed = facts(device).doubted_rounding and not verdict_of(check, device)
    return f"the self-check of {check.name} failed" if failed else None


def _try_order(order: Order, batch: int, random: Random) -> bool:
    kind: Any = order.kind
    x, weight = random(_ROWS, order.width), random(order.width)
    norm = Norm(kind, weight, random(order.width) if kind == "layer" else None)
    # Both counts are powers of two, so one launch over all the rows has the mean's factor of each batch.
    operands = RowOperands(None, x, weight=weight, bias=norm.bias, out=(out := torch.empty_like(x)))
    run_once(row_launch(operands, {}, tuple(x.shape), Formula(order), norm.eps, 1.0), operands)
    return same_bits(out, torch.cat([norm(part) for part in x.split(batch)]) if batch < _ROWS else norm(x))


def _try_rounding(random: Random) -> bool:
    def holds(dtype: torch.dtype) -> bool:
        magnitude = torch.finfo(dtype).tiny ** torch.linspace(0, 1.1, _ROWS, device=random.device)[:, None]
        residual, x = (random(2, _ROWS, 256) * magnitude).to(dtype)  # down into the subnormals
        gate, scale, shift = random(_ROWS, 256).to(dtype), random(_ROWS, 256).to(dtype), random(_ROWS, 256) * magnitude
        y, h = torch.empty_like(x), torch.empty_like(x)
        operands = RowOperands(residual, x, gate, scale=scale, shift=shift, out=y, residual_out=h)
        run_once(row_launch(operands, {}, tuple(x.shape), Formula(), 0.0, 1.0), operands)
        want = reference.add_norm_modulate(residual, x, None, gate=gate, scale=scale, shift=shift)
        return same_bits((y, h), want)

    try:
        return holds(torch.bfloat16) and holds(torch.float16)
    except (TypeError, ValueError) as error:  # this back end's launcher takes other arguments
        raise CompileFailure(f"Triton could not launch the kernel: {error}") from error
