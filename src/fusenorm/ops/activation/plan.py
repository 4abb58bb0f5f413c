"""The two paths of an activation, and its lookup tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.addressing import too_large
from ...dispatch.operation import Operation, Plan
from ...dispatch.steps import kernel_plan, torch_plan
from ...runtime.device import capturing
from ...runtime.layout import Memory
from ...runtime.overrides import ACTIVATIONS
from ...runtime.trace import Call
from ...runtime.waiting import Postponed
from .launch import activation_launch
from .operands import FUNCTIONS, ROLES, ActivationOperands, ActivationOptions, activation_dimensions, check_activation

_tables: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}


def _plan(options: ActivationOptions, o: ActivationOperands, checked: None) -> Plan:
    if reason := too_large(o.x.shape) or (o.x.itemsize != 2 and "only 16-bit values can be looked up"):
        return torch_plan(ACTIVATION, options, reason)
    if options.function and (options.function, o.x.dtype, o.x.device) not in _tables and capturing(o.x.device):
        raise Postponed("the activation's table cannot be made inside a graph capture")
    table = _table(options.function, o.x.dtype, o.x.device) if options.function else None
    result = Memory.dense(tuple(o.x.shape), o.x.dtype, o.x) if o.out is None else Memory.of(o.out)
    o = o._replace(table=table)
    plan = kernel_plan(Call(options.op, "kernel"), activation_launch(o, result), ROLES, o, {"out": result})
    launch, constants = plan.step, [] if table is None else [table.data_ptr()]

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        return launch(tensors, addresses + constants)

    return plan._replace(step=step)


def _table(function: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The function's value at every 16-bit pattern. It is never freed, since plans and CUDA graphs hold its address."""
    if (function, dtype, device) not in _tables:
        table = FUNCTIONS[function](torch.arange(2**16, device=device).to(torch.int16).view(dtype))
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()  # any stream may read it
        _tables.setdefault((function, dtype, device), table)
    return _tables[function, dtype, device]


def _reference(options: ActivationOptions, o: ActivationOperands) -> Tensor:
    y = FUNCTIONS[options.function](o.x) if options.function else o.x.clone()
    y = y if o.factor is None else y * o.factor
    return y if o.out is None else o.out.copy_(y)


ACTIVATION = Operation(
    "activation", ActivationOptions, ActivationOperands, ROLES, check_activation, _reference, _plan,
    dimensions=activation_dimensions,
    replaces=lambda options, gradient: ACTIVATIONS.intersection((options.function or "").split()),
)  # fmt: skip
