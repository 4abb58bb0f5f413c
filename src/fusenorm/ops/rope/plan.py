"""The three paths of `norm_rope`."""

from __future__ import annotations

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
from ...dispatch.samples import keeping
from ...dispatch.steps import kernel_plan, torch_plan
from ...eager.orders import NoKernelOrder, NormInput
from ...kernels.spec import Formula
from ...runtime.launch import Launch
from ...runtime.layout import Memory
from ...runtime.trace import Call
from ...runtime.waiting import Postponed
from ..backward.functions import gradients, keeper
from ..row.trial import require_order
from .launch import rope_launch, rotation_of
from .operands import HEADS, ROLES, RopeOperands, RopeOptions, check_rope, rope_dimensions, rope_layouts
from .trial import require_arithmetic


def _plan(options: RopeOptions, operands: RopeOperands, checked: None) -> Plan:
    x = operands.x
    if reason := too_large(x.shape):
        return torch_plan(ROPE, options, reason)
    try:
        form, waived = require_arithmetic(options.arithmetic, x)
    except NoKernelOrder as why:
        return torch_plan(ROPE, options, str(why))
    try:
        launch, results = _describe(options, operands, form)
        rows = x.shape[: 2 if options.across_heads else 3].numel()
        waived = require_order(launch, options, operands, rows, x.dtype) or waived
    except (NoKernelOrder, Postponed) as why:
        return Plan(Call(options.op, "split", str(why)), partial(_split, options), not isinstance(why, Postponed))
    return kernel_plan(Call(options.op, "kernel", waived), launch, ROLES, operands, results)


def _describe(options: RopeOptions, o: RopeOperands, form: str) -> tuple[Launch, dict[str, Memory]]:
    """The one launch that does the whole operation, and the result that it writes."""
    norm = norm_of(options, o)
    across, formula = bool(norm and options.across_heads), Formula()
    heads, size = o.x.shape[2:]
    if norm is not None:
        # Where flatten cannot give a view, eager normalises a contiguous copy.
        copied = across and heads > 1 and size > 1 and o.x.stride(2) != size * o.x.stride(3)
        seen = o.x.new_empty((*o.x.shape[:2], heads * size), device="meta") if copied else o.x
        seen = seen.flatten(2) if across else seen
        formula = formula_of(NormOptions(*options.norm), o, NormInput([seen], tuple(seen.shape), fresh=copied))
    rotation = rotation_of(o.x, o.cos, o.sin, bool(options.interleaved), across, options.per_channel)
    rotation = replace(rotation, arithmetic=form, widened=options.widened, narrowed=options.narrowed)
    result = Memory.dense(tuple(o.x.shape), o.x.dtype) if o.out is None else Memory.of(o.out)
    return rope_launch(o, result, formula, rotation, norm.eps if norm else 0.0), {"out": result}


def _split(options: RopeOptions, tensors: Sequence[Any], addresses: list[int]) -> Any:
    """PyTorch's norm, and one kernel for the rotation."""
    o = RopeOperands(*tensors)
    norm = NormOptions(*options.norm).with_tensors(o)
    y = norm(o.x.flatten(2) if options.across_heads else o.x).to(o.x.dtype).reshape(o.x.shape)
    return dispatch(ROPE, options._replace(norm=None), RopeOperands(y, o.cos, o.sin, out=o.out), traced=False)


def _reference(options: RopeOptions, o: RopeOperands) -> Tensor:
    cos, sin = (t.to(torch.promote_types(t.dtype, torch.float32)) if options.widened else t for t in (o.cos, o.sin))
    if options.narrowed:
        cos, sin = cos.to(o.x.dtype), sin.to(o.x.dtype)
    if not options.per_channel:
        return reference.norm_rope(
            o.x, cos, sin, interleaved=options.interleaved, norm=norm_of(options, o),
            across_heads=options.across_heads, arithmetic=options.arithmetic, out=o.out,
        )  # fmt: skip
    x, width, axis = o.x, cos.shape[-1], -1 if options.interleaved else -2
    if (norm := norm_of(options, o)) is not None:
        x = norm(x.flatten(2) if options.across_heads else x).to(x.dtype).reshape(x.shape)
    a, b = x[..., :width].unflatten(-1, (width // 2, 2) if options.interleaved else (2, width // 2)).unbind(axis)
    y = x.clone(memory_format=torch.contiguous_format)
    y[..., :width] = x[..., :width] * cos + torch.stack([-b, a], axis).flatten(-2) * sin
    return y if o.out is None else o.out.copy_(y)


ROPE = Operation(
    "rope", RopeOptions, RopeOperands, ROLES, check_rope, _reference, _plan,
    layouts=rope_layouts, backward=FusedBackward(keeper, gradients, lambda options, _: not options.narrowed),
    dimensions=rope_dimensions, replaces=differentiated_norm, shrunk=keeping(HEADS, -1),
)  # fmt: skip
