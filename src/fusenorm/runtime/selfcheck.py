"""The self-check: does the live PyTorch still compute what the kernels reproduce?

Each summation order and each fused RoPE arithmetic is tried once per device, in fp32, where a wrong order shows in
about every other row. A table of versions could not do this: what else is installed changes PyTorch's kernels.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import aten, reference
from ..kernels.spec import Formula, Order, Rotation
from ..norm import Norm
from ..operands import RopeOperands, RowOperands, WeightOperands, present, slots_of
from .device import capturing, facts
from .launch import CompileFailure, Launch, launcher_of
from .layout import Memory, rope_launch, row_launch
from .orders import MANY_ROWS, floor_power
from .tuning import trying
from .weight_layout import weight_launches

_ROWS = 128
_locks: dict[tuple[torch.device, Hashable], threading.Lock] = {}
_verdicts: dict[tuple[torch.device, Hashable], bool] = {}


class Postponed(Exception):
    """The check has not run and cannot now: it would synchronise inside a graph capture."""


def order_holds(order: Order, rows: int, device: torch.device) -> bool:
    """Whether PyTorch sums in this order, which it is expected to use for this many rows."""
    batch = floor_power(rows) if order.kind == "rms_unfused" and rows < MANY_ROWS else _ROWS
    return _verdict(device, (order, batch), f"{order.kind} at width {order.width}", partial(_try_order, order, batch))


def arithmetic_holds(arithmetic: reference.Arithmetic, device: torch.device) -> bool:
    """Whether PyTorch fuses the same products of a rotation as the kernel does."""
    return _verdict(device, arithmetic, f"{arithmetic} RoPE", partial(_try_arithmetic, arithmetic))


def weight_norm_holds(last: bool, backward: bool, device: torch.device) -> bool:
    """Whether PyTorch's weight norm along the first or last dimension sums and fuses as the kernel does."""
    name = weight_norm_name(last, backward)
    return _verdict(device, name, name, partial(_try_weight_norm, last, backward))


def weight_norm_name(last: bool, backward: bool) -> str:
    return f"weight norm{' backward' * backward} of the {'last' if last else 'first'} dimension"


def rounding_holds(device: torch.device) -> bool:
    """Whether a kernel runs here at all, and rounds 16-bit adds and multiplies as PyTorch does."""
    return not facts(device).doubted_rounding or _verdict(device, "rounding", "16-bit rounding", _try_rounding)


def _verdict(device: torch.device, key: Hashable, name: str, attempt: Callable[[_Random], bool]) -> bool:
    if facts(device).interpreted:
        return True
    with _locks.setdefault((device, key), threading.Lock()):
        if (device, key) not in _verdicts:
            if capturing(device):
                raise Postponed(f"the self-check of {name} cannot run inside a graph capture")
            # Its launch shapes are the rules', and a `fusenorm tune` in progress does not see them.
            with torch.no_grad(), torch.autocast(device.type, enabled=False), trying({}):
                _verdicts[device, key] = attempt(_Random(device))
            if not _verdicts[device, key]:
                warnings.warn(
                    f"fusenorm: on {device}, PyTorch's {name} differs from the kernel's, so PyTorch's runs in its "
                    "place. Results stay the same; only speed is lost.",
                    stacklevel=2,
                )
        return _verdicts[device, key]


class _Random:
    """Seeded fp32 input from a generator of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device).normal_(0.3, generator=self._generator)


def _try_order(order: Order, batch: int, random: _Random) -> bool:
    kind: Any = order.kind
    x, weight = random(_ROWS, order.width), random(order.width)
    norm = Norm(kind, weight, random(order.width) if kind == "layer" else None)
    # Both counts are powers of two, so one launch over all the rows has the mean's factor of each batch.
    operands = RowOperands(None, x, weight=weight, bias=norm.bias, out=(out := torch.empty_like(x)))
    _run(row_launch(operands, {}, tuple(x.shape), Formula(order), norm.eps, 1.0), operands)
    return torch.equal(out, torch.cat([norm(part) for part in x.split(batch)]) if batch < _ROWS else norm(x))


def _try_arithmetic(arithmetic: reference.Arithmetic, random: _Random) -> bool:
    x, cos, sin = random(1, 64, 8, 128), random(1, 64, 1, 64), random(1, 64, 1, 64)
    operands = RopeOperands(x, cos, sin, out=(out := torch.empty_like(x)))
    rotation = Rotation(8, 128, 64, True, arithmetic, across_heads=False, shared_tables=True)
    _run(rope_launch(operands, Memory.of(out), Formula(), rotation, 0.0), operands)
    return torch.equal(out, reference.norm_rope(x, cos, sin, interleaved=True, arithmetic=arithmetic))


def _try_weight_norm(last: bool, backward: bool, random: _Random) -> bool:
    v, g = random(1000, _ROWS) if last else random(_ROWS, 1000), random(_ROWS)
    operands, want = WeightOperands(v, g), aten.weight_norm_interface(v, g, int(last))
    if backward:
        operands = WeightOperands(v, g, w_grad := random(*v.shape), want[1])
        want = aten.weight_norm_backward(w_grad, v, g, want[1], int(last))
    plan, got = weight_launches(operands, last), (torch.empty_like(v), torch.empty_like(g))
    assert plan is not None and not plan.scratch
    addresses = [t.data_ptr() for t in (*operands, *got) if t is not None]
    launcher_of(plan.launches[0], v.device, plan.slots)(addresses)
    return all(map(torch.equal, got, want))


def _try_rounding(random: _Random) -> bool:
    def holds(dtype: torch.dtype) -> bool:
        magnitude = torch.finfo(dtype).tiny ** torch.linspace(0, 1.1, _ROWS, device=random.device)[:, None]
        residual, x = (random(2, _ROWS, 256) * magnitude).to(dtype)  # down into the subnormals
        gate, scale, shift = random(_ROWS, 256).to(dtype), random(_ROWS, 256).to(dtype), random(_ROWS, 256) * magnitude
        y, h = torch.empty_like(x), torch.empty_like(x)
        operands = RowOperands(residual, x, gate, scale=scale, shift=shift, out=y, residual_out=h)
        _run(row_launch(operands, {}, tuple(x.shape), Formula(), 0.0, 1.0), operands)
        want = reference.add_norm_modulate(residual, x, None, gate=gate, scale=scale, shift=shift)
        return all(map(torch.equal, (y, h), want))

    try:
        return holds(torch.bfloat16) and holds(torch.float16)
    except (TypeError, ValueError) as error:  # this back end's launcher takes other arguments
        raise CompileFailure(f"Triton could not launch the kernel: {error}") from error


def _run(launch: Launch, operands: RowOperands | RopeOperands) -> None:
    launcher_of(launch, operands.x.device, slots_of(operands))([t.data_ptr() for _, t in present(operands)])
