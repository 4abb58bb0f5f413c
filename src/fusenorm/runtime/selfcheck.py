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

from .. import reference
from ..kernels.spec import Formula, Order, Rotation
from ..norm import Norm
from ..operands import RopeOperands, RowOperands, present, slots_of
from .device import capturing, facts
from .launch import Launch, launcher_of
from .layout import Memory, rope_launch, row_launch
from .orders import MANY_ROWS, floor_power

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
    if arithmetic == "separate":
        return True
    return _verdict(device, arithmetic, f"{arithmetic} RoPE", partial(_try_arithmetic, arithmetic))


def _verdict(device: torch.device, key: Hashable, name: str, attempt: Callable[[_Random], bool]) -> bool:
    if facts(device).interpreted:
        return True
    with _locks.setdefault((device, key), threading.Lock()):
        if (device, key) not in _verdicts:
            if capturing(device):
                raise Postponed(f"the self-check of {name} cannot run inside a graph capture")
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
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


def _run(launch: Launch, operands: RowOperands | RopeOperands) -> None:
    launcher_of(launch, operands.x.device, slots_of(operands))([t.data_ptr() for _, t in present(operands)])
