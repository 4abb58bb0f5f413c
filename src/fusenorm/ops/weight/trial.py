"""The self-check of weight norm: whether PyTorch sums, and fuses products into fmas, as the kernel does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from ...dispatch.exactness import require
from ...dispatch.operands import present
from ...dispatch.selfcheck import Check, Random
from ...eager import aten
from ...eager.equality import same_bits
from ...runtime.launch import Launch
from .launch import weight_launches, weight_step
from .operands import WeightOperands

_SIZES = 128, 1000  # the norms of the fp32 trial, and the length of each
_MOST_ELEMENTS = 2**25  # a larger weight is tried with fewer norms


def require_weight_norm(o: WeightOperands, last: bool, launches: Sequence[Launch]) -> str:
    """`require` it in fp32, where a wrong order shows, and then with the call's own dtype and sizes.

    PyTorch's order does not depend on the number of norms, so a new number waits for no new trial.
    """
    backward, length = o.w_grad is not None, o.v.numel() // o.g.numel()
    name = f"weight norm{' backward' * backward} of the {'last' if last else 'first'} dimension"
    count = min(o.g.numel(), max(_MOST_ELEMENTS // length, 1))
    for sizes in ((*_SIZES, torch.float32), (count, length, o.v.dtype)):
        check = Check((name, *sizes[1:]), name, partial(_try_weight_norm, last, backward, *sizes))
        note = require(check, o.v.device, launches).note
    return note


def _try_weight_norm(last: bool, backward: bool, count: int, length: int, dtype: torch.dtype, random: Random) -> bool:
    shape = (length, count) if last else (count, length)
    v, g = random(*shape).to(dtype), random(count).to(dtype)
    operands, want = WeightOperands(v, g), aten.weight_norm_interface(v, g, int(last))
    if backward:
        operands = WeightOperands(v, g, w_grad := random(*shape).to(dtype), want[1])
        want = aten.weight_norm_backward(w_grad, v, g, want[1], int(last))
    launches = weight_launches(operands, last)
    assert launches is not None
    return same_bits(weight_step(launches, operands)(operands, [t.data_ptr() for _, t in present(operands)]), want)
