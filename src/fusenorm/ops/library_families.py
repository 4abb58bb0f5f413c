"""What the operators need to know about each operation. Exported programs hold the names in `FAMILIES`."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..checks import check_row
from ..operands import GradientOperands, GradientOptions, RopeOperands, RowOperands, RowOptions
from ..runtime.layout import Memory
from . import backward, gradient, weight
from .axis_rope import AXIS_ROPE
from .dispatch import Operation
from .rope import ROPE
from .row_plan import ROW, new_results


class Family(NamedTuple):
    operation: Operation
    layouts: Callable[[Any, Any], dict[str, Memory]]  # of the results, in order. It reads no address
    backward: ModuleType | None = None  # has `keep` and `gradients`, for the calls that `fused` accepts
    fused: Callable[[Any, Any], bool] = lambda options, operands: backward.has_backward(operands)


def _row_layouts(options: RowOptions, operands: RowOperands) -> dict[str, Memory]:
    layouts = new_results(options, operands, shapes := check_row(options, operands))
    if 0 not in shapes.result:
        return layouts
    sizes = {"residual_out": shapes.stream}  # kernels get no empty call, so their rules do not cover one
    return {name: Memory.dense(sizes.get(name, shapes.result), m.dtype) for name, m in layouts.items()}


def _rope_layouts(options: Any, operands: RopeOperands) -> dict[str, Memory]:
    return {"out": Memory.dense(tuple(operands.x.shape), operands.x.dtype)}


def _gradient_layouts(options: GradientOptions, operands: GradientOperands) -> dict[str, Memory]:
    return {str(i): Memory.dense(*layout) for i, layout in enumerate(gradient.result_layouts(options, operands))}


FAMILIES = {
    "row": Family(ROW, _row_layouts, backward),
    "rope": Family(ROPE, _rope_layouts, backward),
    "axis_rope": Family(AXIS_ROPE, _rope_layouts),
    "weight": Family(weight.WEIGHT, weight.result_layouts, weight, weight.has_backward),
    "gradient": Family(gradient.GRADIENT, _gradient_layouts),
}
