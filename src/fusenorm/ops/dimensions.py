"""Along which dimensions a call can be cut into independent parts, and where each operand has those dimensions.

An axis is a dimension of the call's first result, counted from the end as in broadcasting.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..checks import check_row
from ..operands import (
    MODULATIONS,
    ActivationOperands,
    Operands,
    RopeOperands,
    RopeOptions,
    RowOperands,
    RowOptions,
    Shape,
    WeightOperands,
    WeightOptions,
)

HEADS = -2


class Dimensions(NamedTuple):
    results: dict[str, Shape]  # in the order in which they are returned, each under the name of its `out=`
    free: list[int]  # the axes that can be cut. Every result spans them
    special: dict[str, tuple[int | None, ...]]  # the axes of the last dimensions, where they are not broadcasting's

    def spanned(self, field: str, shape: Sequence[int]) -> dict[int, int]:
        """For each free axis along which an operand or result is not broadcast, its dimension there."""
        axes, whole = self.special.get(field), next(iter(self.results.values()))
        found = {}
        for dim in range(len(shape)):
            axis = dim - len(shape) if axes is None else axes[dim - len(shape)]
            if axis is not None and axis in self.free and shape[dim] == whole[axis]:
                found[axis] = dim
        return found


def dimensions_of(options: Any, operands: Operands) -> Dimensions:
    """For operands that have passed their checks."""
    if isinstance(operands, RowOperands):
        return _of_row(options, operands)
    if isinstance(operands, WeightOperands):
        return _of_weight(options, operands)
    if isinstance(operands, RopeOperands):
        return _of_rope(options, operands) if isinstance(options, RopeOptions) else _of_axis_rope(operands)
    if isinstance(operands, ActivationOperands):
        return Dimensions({"out": tuple(operands.x.shape)}, list(range(-operands.x.ndim, 0)), {})
    raise TypeError(f"{options.op}: its operands cannot be DTensors")


def options_of_part(options: Any, starts: dict[int, int]) -> Any:
    """The options for the part that starts at these positions. Only `axis_rope` cares where a part lies."""
    if "first_head" in options._fields:
        return options._replace(first_head=options.first_head + starts.get(HEADS, 0))
    return options


def _of_row(options: RowOptions, o: RowOperands) -> Dimensions:
    stream, result = check_row(options, o)
    results, free = {"out": result}, list(range(-len(result), 0 if options.norm is None else -1))
    if options.op == "add_norm_modulate":
        results["residual_out"] = stream
        free = [axis for axis in free if -axis <= len(stream) and stream[axis] == result[axis]]
    if o.passed is not None:
        results["passed_out"] = result
    special: dict[str, tuple[int | None, ...]] = {}
    if o.indices is not None:
        special["indices"] = (-3, -2)
        for name in (*(MODULATIONS[1:] if options.plain_gate else MODULATIONS), "passed"):
            special[name] = special[name + "_term"] = (-3, None, -1)
    return Dimensions(results, free, special)


def _of_rope(options: RopeOptions, o: RopeOperands) -> Dimensions:
    results = {"out": tuple(o.x.shape)}
    if options.norm is not None and options.across_heads:
        return Dimensions(results, [-4, -3], {"weight": (-4, -3, None), "bias": (-4, -3, None)})
    return Dimensions(results, [-4, -3, HEADS], {})


def _of_axis_rope(o: RopeOperands) -> Dimensions:
    grid, tables = [-6, -5, -4, -3], ("cos", "sin", "cos1", "sin1", "cos2", "sin2")
    return Dimensions({"out": tuple(o.x.shape)}, [*grid, HEADS], dict.fromkeys(tables, (*grid, None, None)))


def _of_weight(options: WeightOptions, o: WeightOperands) -> Dimensions:
    results = {"w": tuple(o.v.shape), "per_norm": tuple(o.g.shape)}
    if options.op == "weight_norm" and options.dim == -1:
        return Dimensions(results, [], {})
    axis, count = options.dim % o.v.ndim - o.v.ndim, o.v.shape[options.dim]
    shapes = {"g": o.g.shape, "per_norm": o.g.shape, "norms": (o.g if o.norms is None else o.norms).shape}
    if count < 2 or any(count not in shape for shape in shapes.values()):  # no one dimension counts the norms
        return Dimensions(results, [], {})
    return Dimensions(results, [axis], {field: (axis,) * len(shape) for field, shape in shapes.items()})
