"""From the shapes and strides of an activation to its launch."""

from __future__ import annotations

from ...dispatch.addressing import grid_of, merge, view_of
from ...dispatch.operands import memory_by_field
from ...dispatch.tiling import row_picker, row_tiling
from ...kernels.spec import Formula
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory
from .operands import ActivationOperands

_KERNEL = Kernel.beside(__name__, "activation_kernel")


def activation_launch(operands: ActivationOperands, result: Memory) -> Launch:
    memory = memory_by_field(operands) | {"out": result}
    *leading, width = shape = result.shape or (1,)
    strides = {field: m.broadcast(len(shape)) for field, m in memory.items() if field != "table"}
    dimensions = merge(tuple(leading), strides, "x")
    tiling = row_tiling(width, None, row_picker("activation", operands.x, width, Formula()))
    grid, programs = grid_of(dimensions, tiling, vectors=False)
    views = {f: view_of(memory[f], [d.strides[f] for d in dimensions], s[-1], width) for f, s in strides.items()}
    views |= {"table": view_of(memory["table"], [], 1, 1)} if "table" in memory else {}
    arguments = (grid, tiling)
    return Launch(_KERNEL, tuple(map(views.get, operands._fields)), arguments, programs * tiling.splits, tiling.warps)
