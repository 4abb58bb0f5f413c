"""The three paths of GroupNorm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ... import reference
from ...dispatch.operation import Operation, Plan, Step
from ...dispatch.steps import torch_plan
from ...eager.orders import NoKernelOrder
from ...eager.strides import suggests_channels_last
from ...runtime.layout import Memory
from ...runtime.overrides import GROUP_NORMS
from ...runtime.trace import Call
from ...runtime.waiting import Postponed
from ..pointwise.functions import pointwise
from ..pointwise.operands import activations_in, apply_steps, shrunk_maps, terms_of
from ..pointwise.plan import too_many_pixels
from ..pointwise.trial import require_silu
from .launch import group_launches, group_step
from .operands import ROLES, GroupOperands, GroupOptions, check_group, group_dimensions
from .order import has_strides
from .trial import require_form


def _plan(options: GroupOptions, o: GroupOperands, checked: None) -> Plan:
    if reason := too_many_pixels(o.x):
        return torch_plan(GROUP_NORM, options, reason)
    try:
        if math.prod(o.x.shape[2:]) == 1:
            raise NoKernelOrder("PyTorch has another formula for a single pixel")
        if any(t is not None and t.dtype != o.x.dtype for t in (o.weight, o.bias)):
            raise NoKernelOrder("the weight or bias has another dtype than the input")
        form, silu = require_form(options, o), require_silu(options.steps, o.x.dtype, o.x.device)
    except (NoKernelOrder, Postponed) as why:
        return Plan(Call(options.op, "split", str(why)), partial(_split, options), not isinstance(why, Postponed))
    launches = group_launches(options, o, form.verdict, silu.verdict)
    step = group_step(launches, o)
    if not has_strides(Memory.of(o.x), launches.source):
        step = partial(_on_a_copy, step, launches.source)
    return Plan(Call(options.op, "kernel", form.note or silu.note), step, launches=launches[:3])


def _on_a_copy(step: Step, source: Memory, tensors: Sequence[Any], addresses: list[int]) -> Any:
    """With no destination, the result overwrites the copy."""
    x, weight, bias, out = tensors[:4]
    copy = pointwise((x, None, None, None), x.new_empty_strided(source.shape, source.strides), traced=False)
    return step((copy, weight, bias, copy if out is None else out), [copy.data_ptr(), *addresses[1:]])


def _split(options: GroupOptions, tensors: Sequence[Any], addresses: list[int]) -> Tensor:
    """PyTorch's norm, and one kernel for the epilogue and the layout."""
    o = GroupOperands(*tensors)
    y = _norm(options, o)
    if o.out is None and not options.steps:
        return y
    return pointwise((y, None, None, None), y if o.out is None else o.out, options.steps, terms_of(o), traced=False)


def _reference(options: GroupOptions, o: GroupOperands) -> Tensor:
    y = apply_steps(_norm(options, o), options.steps, terms_of(o))
    return y if o.out is None else o.out.copy_(y)


def _norm(options: GroupOptions, o: GroupOperands) -> Tensor:
    return reference.group_norm(o.x, options.groups, o.weight, o.bias, options.eps)


def _layouts(options: GroupOptions, o: GroupOperands) -> dict[str, Memory]:
    """Whether PyTorch keeps a channels-last layout depends on the device and the release, so it is asked."""
    shape = tuple(o.x.shape)
    if suggests_channels_last(shape, o.x.stride()):
        probe = o.x.new_empty((1, 2, 2, 2)).movedim(-1, 1)
        if not reference.group_norm(probe, 1).is_contiguous():
            last = Memory.dense((shape[0], *shape[2:], shape[1]), o.x.dtype).strides
            return {"out": Memory(shape, (last[0], 1, *last[1:-1]), o.x.dtype)}
    return {"out": Memory.dense(shape, o.x.dtype)}


GROUP_NORM = Operation(
    "group_norm", GroupOptions, GroupOperands, ROLES, check_group, _reference, _plan, _layouts,
    dimensions=group_dimensions, replaces=lambda options, gradient: GROUP_NORMS | activations_in(options.steps),
    shrunk=shrunk_maps,
)  # fmt: skip
