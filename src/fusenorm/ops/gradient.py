"""The backward of the row and rope operations, as an operation of its own with a kernel path and a PyTorch path."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference_backward
from ..operands import GradientOperands, GradientOptions, Shape, Wanted
from ..runtime.backward_layout import BackwardLaunches, backward_launches, beyond_kernel
from ..runtime.launch import launcher_of
from ..runtime.layout import Memory
from ..runtime.trace import Call
from .dispatch import Operation, Plan, Step, dispatch, torch_plan

_STREAMS = ("out_grad", "sum_grad", "stream", "branch")


def result_layouts(options: GradientOptions, operands: GradientOperands) -> list[tuple[Shape, torch.dtype]]:
    """The shape and dtype of each result. All are contiguous."""
    return [(w.shape(options, operands), w.dtype) for w in map(Wanted._make, options.wanted)]


def _check(options: GradientOptions, operands: GradientOperands) -> None:
    """The forward has checked its operands, and autograd the incoming gradients."""


def _plan(options: GradientOptions, operands: GradientOperands, checked: None) -> Plan:
    if reason := beyond_kernel(options, operands):
        return torch_plan(GRADIENT, options, reason)
    call = Call(options.op, "kernel")
    if scattered := [slot for slot, t in enumerate(operands[: len(_STREAMS)]) if _is_scattered(options, t)]:
        return Plan(call, partial(_on_copies, options, scattered))
    return Plan(call, _kernel_step(backward_launches(options, operands), result_layouts(options, operands), operands))


def _is_scattered(options: GradientOptions, t: Tensor | None) -> bool:
    """Whether a row's elements lie so far apart that a copy is quicker, or at steps that the kernel cannot follow."""
    if t is None:
        return False
    *_, head, column = Memory.of(t).broadcast(max(t.ndim, 2))
    return column > 2 or (options.across_heads and min(t.shape[2:]) > 1 and head != column * t.shape[3])


def _on_copies(options: GradientOptions, slots: list[int], tensors: Sequence[Any], addresses: list[int]) -> Any:
    copies = [t.contiguous() if slot in slots else t for slot, t in enumerate(tensors)]
    return dispatch(GRADIENT, options, copies, traced=False)


def _kernel_step(plan: BackwardLaunches, layouts: list[tuple[Shape, torch.dtype]], operands: GradientOperands) -> Step:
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
    """A new tensor that has these strides along the buffer's dimensions. Those where it has none are summed."""
    total = buffer.sum_to_size([n if stride else 1 for n, stride in zip(buffer.shape, strides, strict=True)])
    result = buffer.new_empty(shape, dtype=dtype)
    result.as_strided(total.shape, strides).copy_(total)
    return result


GRADIENT = Operation(GradientOptions, GradientOperands, _check, reference_backward.gradients, _plan)
