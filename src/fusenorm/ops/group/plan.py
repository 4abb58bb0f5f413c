"""The three paths of GroupNorm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...dispatch.operation import Operation, Plan, Step
from ...dispatch.selfcheck import Postponed
from ...dispatch.steps import torch_plan
from ...eager.orders import NoKernelOrder
from ...runtime.layout import Memory
from ...runtime.overrides import GROUP_NORMS
from ...runtime.trace import Call
from ..pointwise.functions import pointwise
from ..pointwise.operands import activations_in, apply_steps, terms_of
from ..pointwise.plan import too_many_pixels
from ..pointwise.trial import require_silu
from .launch import group_launches, group_step
from .operands import ROLES, GroupOperands, GroupOptions, check_group, group_dimensions
from .trial import require_generation


def _plan(options: GroupOptions, o: GroupOperands, checked: None) -> Plan:
    if reason := too_many_pixels(o.x):
        return torch_plan(GROUP_NORM, options, reason)
    try:
        if math.prod(o.x.shape[2:]) == 1:
            raise NoKernelOrder("PyTorch has another formula for a single pixel")
        if any(t is not None and t.dtype != o.x.dtype for t in (o.weight, o.bias)):
            raise NoKernelOrder("the weight or bias has another dtype than the input")
        generation, silu = require_generation(options, o), require_silu(options.steps, o.x.dtype, o.x.device)
    except (NoKernelOrder, Postponed) as why:
        return Plan(Call(options.op, "split", str(why)), partial(_split, options), not isinstance(why, Postponed))
    call = Call(options.op, "kernel", generation.note or silu.note)
    step = group_step(group_launches(options, o, generation.verdict, silu.verdict), o)
    return Plan(call, step if o.x.is_contiguous() else partial(_on_a_contiguous_copy, step))


def _on_a_contiguous_copy(step: Step, tensors: Sequence[Any], addresses: list[int]) -> Any:
    """With no destination, the result overwrites the copy."""
    x, weight, bias, out = tensors[:4]
    copy = pointwise((x, None, None, None), torch.empty_like(x, memory_format=torch.contiguous_format), traced=False)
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
    """On a CPU, PyTorch keeps a channels-last layout."""
    kept = o.x.is_cpu and o.x.ndim in (4, 5) and o.x.movedim(1, -1).is_contiguous()
    return {"out": Memory.dense(tuple(o.x.shape), o.x.dtype, o.x if kept else None)}


GROUP_NORM = Operation(
    "group_norm", GroupOptions, GroupOperands, ROLES, check_group, _reference, _plan, _layouts,
    dimensions=group_dimensions, replaces=lambda options, gradient: GROUP_NORMS | activations_in(options.steps),
)  # fmt: skip
