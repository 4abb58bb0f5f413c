"""The two paths of the loss, and those of its backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.operation import Operation, Plan
from ...dispatch.steps import kernel_plan
from ...eager.aten import log_softmax_backward
from ...runtime.overrides import LOSS as REPLACED
from ...runtime.trace import Call
from .launch import loss_launch, results_of
from .operands import ROLES, LossBackwardOperands, LossOperands, LossOptions, check_loss


def _plan(options: LossOptions, operands: Any, checked: None) -> Plan:
    return kernel_plan(Call(options.op, "kernel"), loss_launch(operands), ROLES, operands, results_of(operands))


def picked_from(logarithms: Tensor, target: Tensor) -> Tensor:
    inside = target.clamp(0, logarithms.shape[1] - 1)
    return logarithms.gather(1, inside[:, None]).where((inside == target)[:, None], 0)


def _reference(options: LossOptions, o: LossOperands) -> tuple[Tensor, ...]:
    logarithms = F.log_softmax(wide := o.x.float(), -1)
    return picked_from(logarithms, o.target), torch.stack([wide.amax(1), 0 - logarithms.amax(1)], 1), o.x.clone()


def _backward_reference(options: LossOptions, o: LossBackwardOperands) -> Tensor:
    logarithms = o.x.float() - o.statistics[:, :1] - o.statistics[:, 1:]
    given = o.gradient.where(torch.arange(o.x.shape[1], device=o.x.device) == o.target[:, None], 0)
    found = log_softmax_backward(given, logarithms).to(o.x.dtype)
    return found if o.out is None else o.out.copy_(found)


_operation = partial(Operation, roles=ROLES, check=check_loss, plan=_plan, replaces=lambda options, gradient: REPLACED)
LOSS = _operation("loss", LossOptions, LossOperands, reference=_reference)
LOSS_BACKWARD = _operation("loss_backward", LossOptions, LossBackwardOperands, reference=_backward_reference)
