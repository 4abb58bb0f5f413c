"""The self-check of weight norm: whether PyTorch sums, and fuses products into fmas, as the kernel does."""

from __future__ import annotations

from functools import partial

import torch

from ...dispatch.selfcheck import Check, Random
from ...eager import aten
from ...eager.equality import same_bits
from ...runtime.launch import launcher_of
from .launch import weight_launches
from .operands import WeightOperands

_ROWS = 128


def weight_norm_check(last: bool, backward: bool) -> Check:
    name = f"weight norm{' backward' * backward} of the {'last' if last else 'first'} dimension"
    return Check(name, name, partial(_try_weight_norm, last, backward))


def _try_weight_norm(last: bool, backward: bool, random: Random) -> bool:
    v, g = random(1000, _ROWS) if last else random(_ROWS, 1000), random(_ROWS)
    operands, want = WeightOperands(v, g), aten.weight_norm_interface(v, g, int(last))
    if backward:
        operands = WeightOperands(v, g, w_grad := random(*v.shape), want[1])
        want = aten.weight_norm_backward(w_grad, v, g, want[1], int(last))
    plan, got = weight_launches(operands, last), (torch.empty_like(v), torch.empty_like(g))
    assert plan is not None and not plan.scratch
    addresses = [t.data_ptr() for t in (*operands, *got) if t is not None]
    launcher_of(plan.launches[0], v.device, plan.slots)(addresses)
    return same_bits(got, want)
