"""An activation that is gated, or written into a slice. PyTorch's own kernels are slow on such strides.

A 16-bit value has only 65,536 bit patterns. PyTorch computes the function once on all of them, and the kernel looks
its results up. So they are PyTorch's on any GPU, and need no self-check.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import ActivationOperands, ActivationOptions
from ..runtime.device import capturing
from ..runtime.layout import Memory, activation_launch, too_large
from ..runtime.selfcheck import Postponed
from ..runtime.trace import Call
from .dispatch import Operation, Plan, dispatch, kernel_step, torch_plan

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu none": F.gelu,
    "gelu tanh": functools.partial(F.gelu, approximate="tanh"),
}


def activation(function: str | None, x: Tensor, factor: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """function(x) * factor. With neither, it is a copy.

    The caller sees to it that all three have one shape and dtype, and that `out` overlaps neither input.
    """
    result: Tensor = dispatch(ACTIVATION, ("activation", function), (x, factor, out))
    return result


def _plan(options: ActivationOptions, o: ActivationOperands, checked: None) -> Plan:
    if reason := too_large(o.x.shape) or (o.x.itemsize != 2 and "only 16-bit values can be looked up"):
        return torch_plan(ACTIVATION, options, reason)
    if options.function and (options.function, o.x.dtype, o.x.device) not in _tables and capturing(o.x.device):
        raise Postponed("the activation's table cannot be made inside a graph capture")
    table = _table(options.function, o.x.dtype, o.x.device) if options.function else None
    result = Memory.dense(tuple(o.x.shape), o.x.dtype, o.x) if o.out is None else Memory.of(o.out)
    o = o._replace(table=table)
    launch = kernel_step(activation_launch(o, result), o, {"out": result})
    constants = [] if table is None else [table.data_ptr()]

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        return launch(tensors, addresses + constants)

    return Plan(Call(options.op, "kernel"), step)


_tables: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}


def _table(function: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It is never freed or replaced, since plans and CUDA graphs hold its address."""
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


ACTIVATION = Operation(ActivationOptions, ActivationOperands, lambda options, operands: None, _reference, _plan)
