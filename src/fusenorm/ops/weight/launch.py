"""From a weight's shape and strides to the one or two launches of its norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.addressing import Dimension, grid_of, transposed_view, view_of
from ...dispatch.operands import present
from ...dispatch.operation import Step
from ...kernels.spec import View
from ...runtime.launch import Integer, Kernel, Launch, launcher_of
from ...runtime.layout import Memory
from .operands import WeightOperands
from .spec import WeightTiling
from .tiling import Weight, weight_tilings

_KERNEL = Kernel.beside(__name__, "weight_norm_kernel")
_FIELDS = (*WeightOperands._fields, "out", "row_out", "sums")
_SUMMED = ("v", "w_grad", "sums")


class WeightLaunches(NamedTuple):
    """Addresses are those of the given operands, the two results, and then `scratch` fp32 elements if there are any."""

    launches: list[Launch]
    slots: list[int]
    scratch: int


def _matrix_of(t: Tensor, count: int, last: bool) -> Memory | None:
    """The tensor with one row per norm, or None if its strides allow no such view."""
    try:
        return Memory.of(t.detach().view(-1, count).t() if last else t.detach().view(count, -1))
    except RuntimeError:
        return None


def weight_launches(operands: WeightOperands, last: bool) -> WeightLaunches | None:
    """For the first or the last dimension. None if an operand has to be copied first."""
    v, count = operands.v, operands.g.numel()
    memory = {field: m for field, t in present(operands) if (m := _matrix_of(t, count, last))}
    if len(memory) < len(present(operands)):
        return None
    length, backward = v.numel() // count, operands.w_grad is not None

    def dense(width: int, dtype: torch.dtype) -> Memory:
        return Memory((count, width), (1, count) if last else (width, 1), dtype)

    tilings = weight_tilings(Weight(count, length, last, backward, v.itemsize), v.device)
    memory |= {"out": dense(length, v.dtype), "row_out": dense(1, v.dtype if backward else torch.float32)}
    if len(tilings) > 1:
        memory["sums"] = dense(tilings[0].lanes, torch.float32)
    views = {field: _view(m) for field, m in memory.items()}
    launches = [_launch(views, count, length, last, tiling) for tiling in tilings]
    return WeightLaunches(launches, list(map(_FIELDS.index, views)), count * tilings[0].lanes * (len(tilings) - 1))


def weight_step(plan: WeightLaunches, operands: WeightOperands) -> Step:
    launchers = [launcher_of(launch, operands.v.device, plan.slots) for launch in plan.launches]
    per_row = torch.float32 if operands.w_grad is None else operands.v.dtype

    def step(tensors: Sequence[Any], addresses: list[int]) -> Any:
        out = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
        row_out = torch.empty_like(tensors[1], dtype=per_row, memory_format=torch.contiguous_format)
        addresses += out.data_ptr(), row_out.data_ptr()
        if plan.scratch:
            sums = out.new_empty(plan.scratch, dtype=torch.float32)  # named, so that it outlives the launches
            addresses.append(sums.data_ptr())
        for launcher in launchers:
            launcher(addresses.copy())
        return out, row_out

    return step


def _view(m: Memory) -> View:
    row, column = m.broadcast(2)
    return transposed_view(m, [row], column) if row == 1 else view_of(m, [row], column, m.shape[1])


def _launch(views: dict[str, View], count: int, length: int, last: bool, tiling: WeightTiling) -> Launch:
    if tiling.stage == "sum":
        parts, views = tiling.lanes // tiling.taken, {field: views[field] for field in _SUMMED if field in views}
    else:
        parts = 1 if tiling.stage == "whole" else -(-length // (tiling.loads * tiling.depth * tiling.lanes))
    grid, programs = grid_of([Dimension(count, {}), Dimension(parts, {})], tiling, vectors=last)
    arguments = (grid, Integer(length, 1 if last else math.gcd(length, 8)), tiling)
    return Launch(_KERNEL, tuple(map(views.get, _FIELDS)), arguments, programs, tiling.warps)
