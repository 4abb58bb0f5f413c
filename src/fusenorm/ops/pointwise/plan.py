"""The two paths of a pointwise pass."""

from __future__ import annotations

from torch import Tensor

from ...dispatch.addressing import too_large
from ...dispatch.operands import memory_by_field
from ...dispatch.operation import Operation, Plan
from ...dispatch.steps import kernel_plan, torch_plan
from ...eager.orders import NoKernelOrder
from ...runtime.trace import Call
from .launch import pointwise_launch
from .operands import (
    ROLES,
    PointwiseOperands,
    PointwiseOptions,
    activations_in,
    apply_steps,
    check_pointwise,
    shrunk_maps,
    sum_of,
    terms_of,
)
from .trial import require_silu


def too_many_pixels(x: Tensor) -> str | None:
    return too_large((x.numel() // x.shape[1], x.shape[1]))


def _plan(options: PointwiseOptions, o: PointwiseOperands, checked: None) -> Plan:
    if reason := too_many_pixels(o.x):
        return torch_plan(POINTWISE, options, reason)
    try:
        silu = require_silu(options.steps, o.x.dtype, o.x.device)
    except NoKernelOrder as why:
        return torch_plan(POINTWISE, options, str(why))
    memory = memory_by_field(o)
    launch = pointwise_launch(memory, options.steps, silu.verdict)
    return kernel_plan(Call(options.op, "kernel", silu.note), launch, ROLES, o, {"out": memory["out"]})


def _reference(options: PointwiseOptions, o: PointwiseOperands) -> Tensor:
    assert o.out is not None
    return o.out.copy_(apply_steps(sum_of(o), options.steps, terms_of(o)))


POINTWISE = Operation(
    "pointwise", PointwiseOptions, PointwiseOperands, ROLES, check_pointwise, _reference, _plan,
    replaces=lambda options, gradient: activations_in(options.steps), shrunk=shrunk_maps,
)  # fmt: skip
