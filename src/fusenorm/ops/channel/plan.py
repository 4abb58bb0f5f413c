"""The three paths of the channel norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from ... import reference
from ...dispatch.operands import memory_by_field
from ...dispatch.operation import Operation, Plan, Step
from ...dispatch.steps import kernel_plan, torch_plan
from ...eager.orders import NoKernelOrder
from ...runtime.layout import Memory
from ...runtime.overrides import CHANNEL_NORMS
from ...runtime.trace import Call
from ...runtime.waiting import Postponed
from ..pointwise.functions import pointwise
from ..pointwise.operands import activations_in, apply_steps, sum_of, terms_of
from ..pointwise.plan import too_many_pixels
from ..pointwise.trial import require_silu
from .launch import channel_launch, order_for
from .operands import ROLES, ChannelOperands, ChannelOptions, channel_dimensions, check_channel, shrunk_channel
from .trial import require_order


def _plan(options: ChannelOptions, o: ChannelOperands, checked: None) -> Plan:
    if reason := too_many_pixels(o.x) or (math.isnan(options.eps) and "eps is NaN"):
        return torch_plan(CHANNEL_NORM, options, reason)
    memory = _layouts(options, o) | memory_by_field(o)
    try:
        order, runs = order_for(options, memory["x"])
        silu = require_silu(options.steps, o.x.dtype, o.x.device)
        launch = channel_launch(options, memory, order, runs, silu.verdict)
        note = require_order(order, options.kind, o.x.dtype, o.x.device, [launch])
    except (NoKernelOrder, Postponed) as why:
        return Plan(Call(options.op, "split", str(why)), partial(_split, options), not isinstance(why, Postponed))
    plan = kernel_plan(Call(options.op, "kernel", note), launch, ROLES, o, {"out": memory["out"]})
    return plan if o.sum_out is None else plan._replace(step=partial(_with_sum_out, plan.step))


def _with_sum_out(step: Step, tensors: Sequence[Any], addresses: list[int]) -> Any:
    increment_version(tensors[5])
    return step(tensors, addresses)


def _split(options: ChannelOptions, tensors: Sequence[Any], addresses: list[int]) -> Tensor:
    """PyTorch finds each pixel's statistic on its own layout, and one kernel does the rest."""
    o = ChannelOperands(*tensors)
    addends: Sequence[Tensor | None] = o[:4]
    if o.sum_out is not None:
        addends = pointwise(addends, o.sum_out, traced=False), None, None, None
    seen = o.x
    if options.strides is not None:
        seen = pointwise(addends, o.x.new_empty_strided(o.x.shape, options.strides), traced=False)
    statistic = reference.channel_statistic(seen, options.kind, options.eps)
    del seen
    out = o.x.new_empty_strided(o.x.shape, _layouts(options, o)["out"].strides) if o.out is None else o.out
    steps = ("mul" if options.kind == "rms" else "div", *options.steps)
    return pointwise(addends, out, steps, [statistic, *terms_of(o)], traced=False)


def _reference(options: ChannelOptions, o: ChannelOperands) -> Tensor:
    h = sum_of(o)
    if o.sum_out is not None:
        o.sum_out.copy_(h)
    if options.strides is not None:
        h = h.new_empty_strided(h.shape, options.strides).copy_(h)
    y = apply_steps(reference.channel_norm(h, options.kind, eps=options.eps), options.steps, terms_of(o))
    return y if o.out is None else o.out.copy_(y)


def _layouts(options: ChannelOptions, o: ChannelOperands) -> dict[str, Memory]:
    return {"out": Memory.dense(tuple(o.x.shape), o.x.dtype, o.x)}


CHANNEL_NORM = Operation(
    "channel_norm", ChannelOptions, ChannelOperands, ROLES, check_channel, _reference, _plan, _layouts,
    dimensions=channel_dimensions, outputs=lambda options: ("out",), shrunk=shrunk_channel,
    replaces=lambda options, gradient: CHANNEL_NORMS | activations_in(options.steps),
)  # fmt: skip
