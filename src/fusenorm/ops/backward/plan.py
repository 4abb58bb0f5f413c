"""The two paths of a backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.core import copying_plan
from ...dispatch.operation import Operation, Plan, Step
from ...dispatch.samples import Cut, Layouts, keeping
from ...dispatch.steps import torch_plan
from ...runtime.launch import launcher_of
from ...runtime.layout import Memory, Shape
from ...runtime.trace import Call
from . import formulas
from .launch import BackwardLaunches, backward_launches, beyond_kernel
from .operands import ROLES, BackwardOperands, BackwardOptions, Wanted, check_backward

_STREAMS = ("out_grad", "sum_grad", "stream", "branch")


def _plan(options: BackwardOptions, operands: BackwardOperands, checked: None) -> Plan:
    if reason := beyond_kernel(options, operands):
        return torch_plan(BACKWARD, options, reason)
    if scattered := [slot for slot, t in enumerate(operands[: len(_STREAMS)]) if _is_scattered(options, t)]:
        return copying_plan(BACKWARD, options, operands, scattered)
    launches = backward_launches(options, operands)
    step = _kernel_step(launches, _results(options, operands), operands)
    return Plan(Call(options.op, "kernel"), step, launches=[each for each in (launches.main, launches.fold) if each])


def _is_scattered(options: BackwardOptions, t: Tensor | None) -> bool:
    """Whether to copy it first: loads along a row would not be coalesced, or a row's heads are not adjacent."""
    if t is None:
        return False
    *_, head, column = Memory.of(t).broadcast(max(t.ndim, 2))
    return column > 2 or (options.across_heads and min(t.shape[2:]) > 1 and head != column * t.shape[3])


def _kernel_step(plan: BackwardLaunches, layouts: list[tuple[Shape, torch.dtype]], operands: BackwardOperands) -> Step:
    device, stored = operands.x.device, plan.stored
    main = launcher_of(plan.main, device, plan.slots)
    fold = plan.fold and launcher_of(plan.fold, device, range(len(plan.buffers) - stored + 1))

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        buffers = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in plan.buffers]
        own = [buffer.data_ptr() for buffer in buffers]
        main(addresses + own[:stored])
        if fold:
            fold(own[stored - 1 :])
        return tuple(
            buffers[buffer] if strides is None else _summed(buffers[buffer], strides, *layout)
            for (buffer, strides), layout in zip(plan.sources, layouts, strict=True)
        )

    return step


def _summed(buffer: Tensor, strides: Shape, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The gradient from a buffer. `strides` are the gradient's along the buffer's dimensions, and 0 means summed."""
    total = buffer.sum_to_size([n if stride else 1 for n, stride in zip(buffer.shape, strides, strict=True)])
    result = buffer.new_empty(shape, dtype=dtype)
    result.as_strided(total.shape, strides).copy_(total)
    return result


def _results(options: BackwardOptions, operands: BackwardOperands) -> list[tuple[Shape, torch.dtype]]:
    """The shape and dtype of each result. All are contiguous."""
    return [(w.shape(options, operands), w.dtype) for w in map(Wanted._make, options.wanted)]


def _layouts(options: BackwardOptions, operands: BackwardOperands) -> dict[str, Memory]:
    return {str(i): Memory.dense(*result) for i, result in enumerate(_results(options, operands))}


def _shrunk(options: BackwardOptions, layouts: Layouts, cut: Cut) -> tuple[BackwardOptions, Layouts]:
    """A rotation keeps its heads, and an indexed table its rows."""
    shrunk = keeping(-2, -1) if "cos" in layouts else keeping(-1)
    return shrunk(options, layouts, lambda size: size if size in options.entries else cut(size))


# Exported programs know it as "gradient".
BACKWARD = Operation(
    "gradient", BackwardOptions, BackwardOperands, ROLES, check_backward, formulas.gradients, _plan,
    layouts=_layouts, shrunk=_shrunk, table_rows=lambda options: options.entries, exact=False,
)  # fmt: skip
