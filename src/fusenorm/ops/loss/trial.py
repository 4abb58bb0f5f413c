"""The self-check of the loss: whether PyTorch sums a row of this width, and differentiates it, as the kernels do."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ...dispatch.selfcheck import Check, Random, run_once
from ...eager.aten import log_softmax_backward
from ...eager.equality import same_bits
from ...runtime.layout import allocate
from .launch import loss_launch, results_of
from .operands import LossBackwardOperands, LossOperands

_ROWS = 64  # another order changes the sums of most


def loss_check(width: int) -> Check:
    name = f"cross-entropy at width {width}"
    return Check(name, name, partial(_try_loss, width))


def _try_loss(width: int, random: Random) -> bool:
    """In fp32. A few rows reach down into the subnormals."""
    x, target, gradient = random(_ROWS, width), random.integers(_ROWS, width), random(_ROWS, 1)
    x[::16] *= 30
    want = F.log_softmax(x, -1)
    given = torch.zeros_like(x).scatter_(1, target[:, None], gradient)
    forward = _run(LossOperands(x, target))
    backward = _run(LossBackwardOperands(x, target, gradient, forward.statistics))
    wanted = want.gather(1, target[:, None]), 0 - want.amax(1), log_softmax_backward(given, want)
    return same_bits((forward.picked, forward.statistics[:, 1], backward.out), wanted)


def _run(operands: Any) -> Any:
    launch, device = loss_launch(operands), operands.x.device
    run_once(launch, operands := operands._replace(**{f: allocate(m, device) for f, m in results_of(operands).items()}))
    return operands
