"""The three paths of a row operation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...dispatch.addressing import too_large
from ...dispatch.core import dispatch
from ...dispatch.norms import NormOptions, differentiated_norm, formula_of, norm_of
from ...dispatch.operation import FusedBackward, Operation, Plan
from ...dispatch.steps import kernel_plan, torch_plan
from ...eager.orders import NoKernelOrder, NormInput
from ...kernels.spec import Formula
from ...runtime.launch import Launch
from ...runtime.layout import Memory
from ...runtime.trace import Call
from ...runtime.waiting import Postponed
from ..backward.functions import gradients, keeper
from .launch import row_launch
from .operands import (
    ROLES,
    RowOperands,
    RowOptions,
    RowShapes,
    check_row,
    outputs_of,
    row_dimensions,
    sign_of_zero_offset,
    stream_of,
)
from .strides import row_results
from .trial import require_order


def _plan(options: RowOptions, operands: RowOperands, shapes: RowShapes) -> Plan:
    if reason := too_large(shapes.result):
        return torch_plan(ROW, options, reason)
    try:
        launch, results = _describe(options, operands, shapes)
        dtype = torch.float32 if options.rounding == "once" else stream_of(operands).dtype
        waived = require_order(launch, options, operands, math.prod(shapes.stream[:-1]), dtype)
    except (NoKernelOrder, Postponed) as why:
        return Plan(Call(options.op, "split", str(why)), partial(_split, options), not isinstance(why, Postponed))
    return kernel_plan(Call(options.op, "kernel", waived), launch, ROLES, operands, results)


def _describe(options: RowOptions, o: RowOperands, shapes: RowShapes) -> tuple[Launch, dict[str, Memory]]:
    """The one launch that does the whole operation, and the results that it writes."""
    norm, once, both = norm_of(options, o), options.rounding == "once", options.op == "add_norm_modulate"
    if shapes.stream != shapes.result and (norm or both):
        raise NoKernelOrder("the result is larger than the stream, so rows would be computed twice")
    formula = Formula(once=once)
    if norm is not None:
        sources = [t for t in (o.residual, o.x, o.gate, o.gate_term) if t is not None]
        formula = formula_of(
            NormOptions(*options.norm), o, NormInput(sources, shapes.stream, once, o.residual is not None)
        )
    formula = replace(formula, plain_gate=options.plain_gate)
    results = _new_results(options, o, shapes)
    results |= {field: Memory.of(t) for field in results if (t := getattr(o, field)) is not None}
    return row_launch(o, results, shapes.result, formula, norm.eps if norm else 0.0, options.scale_offset), results


def _new_results(options: RowOptions, o: RowOperands, shapes: RowShapes) -> dict[str, Memory]:
    """The layout of each result that has no destination. It reads no address."""
    out, stream = row_results(options, o, norm_of(options, o), shapes)
    results = {"out": out, "residual_out": stream} if options.op == "add_norm_modulate" else {"out": out}
    if o.passed is not None:
        results["passed_out"] = Memory.dense(shapes.result, out.dtype)
    return results


def _layouts(options: RowOptions, operands: RowOperands) -> dict[str, Memory]:
    layouts = _new_results(options, operands, shapes := check_row(options, operands))
    if 0 not in shapes.result:
        return layouts
    sizes = {"residual_out": shapes.stream}  # `row_results` does not handle empty tensors
    return {name: Memory.dense(sizes.get(name, shapes.result), m.dtype) for name, m in layouts.items()}


def _split(options: RowOptions, tensors: Sequence[Any], addresses: list[int]) -> Any:
    """One kernel for the add, PyTorch's norm, and one kernel for the modulation."""
    o = RowOperands(*tensors)
    norm, rounding, dtype = norm_of(options, o), options.rounding, options.dtype or stream_of(o).dtype
    wide = torch.float32 if rounding == "once" else stream_of(o).dtype
    if o.residual is None:
        h = o.x.to(wide)
    else:
        added = RowOperands(o.residual, o.x, o.gate, o.gate_term, indices=None if options.plain_gate else o.indices)
        h = dispatch(ROW, ("gated_add", None, rounding, 1.0, wide), added, traced=False)
    y, passed = h if norm is None else norm(h), []
    if norm is None or o.scale is not None or o.shift is not None or o.passed is not None:
        rest = o._replace(residual=None, x=y, gate=None, gate_term=None, weight=None, bias=None, residual_out=None)
        y = dispatch(ROW, ("norm_modulate", None, rounding, options.scale_offset, dtype), rest, traced=False)
        y, *passed = [y] if o.passed is None else y
    else:
        y = _into(o.out, y, dtype)
    sums = [_into(o.residual_out, h, dtype)] if options.op == "add_norm_modulate" else []
    return (y, *sums, *passed) if sums or passed else y


def _reference(options: RowOptions, o: RowOperands) -> Any:
    gate, scale, shift = o.modulation("gate"), o.modulation("scale"), o.modulation("shift")
    norm, dtype, index = norm_of(options, o), options.dtype or stream_of(o).dtype, o.indices
    if options.plain_gate:
        scale, shift = (None if m is None else reference.rows_of(m, index) for m in (scale, shift))
        index = None
    common: dict[str, Any] = {"index": index, "rounding": options.rounding}
    if o.residual is None:
        y = reference.modulated(o.x, norm, scale, shift, index, options.scale_offset, options.rounding)
        results = [_into(o.out, y.clone() if y is o.x else y, dtype)]  # like a kernel's result, it must not alias x
    elif options.op == "gated_add":
        return reference.gated_add(o.residual.to(dtype), o.x, gate, out=o.out, **common)
    else:
        residual = o.residual if dtype == o.residual.dtype else o.residual.float()  # only "once" has another dtype
        y, h = reference.add_norm_modulate(residual, o.x, norm, gate=gate, scale=scale, shift=shift, **common)
        results = [_into(o.out, y.clone() if y is h else y, dtype)]
        if options.op == "add_norm_modulate":
            results.append(_into(o.residual_out, h, dtype))
    if o.passed is not None:
        results.append(reference.rows_of(o.passed, o.indices).to(dtype).expand_as(results[0]).contiguous())
    return results[0] if len(results) == 1 else tuple(results)


def _into(out: Tensor | None, value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if out is None else out.copy_(value)


ROW = Operation(
    "row", RowOptions, RowOperands, ROLES, check_row, _reference, _plan,
    layouts=_layouts,
    backward=FusedBackward(keeper, gradients, covers=lambda options, operands: operands.passed is None),
    dimensions=row_dimensions,
    outputs=outputs_of,
    tiebreak=sign_of_zero_offset,
    replaces=differentiated_norm,
)  # fmt: skip
