"""From the logits' shape to the launches of the loss and of its backward."""

from __future__ import annotations

from typing import Any

import torch

from ...dispatch.addressing import view_of
from ...dispatch.operands import memory_by_field
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory
from .operands import LossOperands
from .spec import STEP


class _KeepingSubnormals(Kernel):
    keeps_subnormals = True


_FORWARD, _BACKWARD = (_KeepingSubnormals(f"{__package__}.kernel", f"{op}_kernel") for op in ("loss", "loss_backward"))


def results_of(operands: Any) -> dict[str, Memory]:
    """In the order in which a call returns them."""
    x, out = operands.x, operands.out
    whole = {"out": Memory.dense(tuple(x.shape), x.dtype) if out is None else Memory.of(out)}
    if not isinstance(operands, LossOperands):
        return whole
    return {name: Memory.dense((len(x), n), torch.float32) for name, n in (("picked", 1), ("statistics", 2))} | whole


def loss_launch(operands: Any) -> Launch:
    memory, (rows, width) = memory_by_field(operands) | results_of(operands), operands.x.shape
    views = tuple(view_of(memory[field], [], 1, 1) for field in operands._fields)
    if isinstance(operands, LossOperands):
        return Launch(_FORWARD, views, (width,), rows, 16)
    return Launch(_BACKWARD, views, (width,), rows * -(-width // STEP), 8)
