"""The self-check of GroupNorm, which tells PyTorch's generations of it apart."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...dispatch.exactness import Allowed, require
from ...dispatch.operands import present
from ...dispatch.selfcheck import Check, Random
from ...eager.equality import same_bits
from .launch import group_launches, group_step, lanes_of
from .operands import GroupOperands, GroupOptions
from .spec import Generation

GENERATIONS = [Generation(rounded, fused) for rounded in (True, False) for fused in (False, True)]
ASSUMED = Generation(rounded=torch.__version__ < "2.14", fused=False)  # where no trial runs
_GROUPS, _CHANNELS = 32, 4  # the second is per group


class _Case(NamedTuple):
    """All that decides which code PyTorch runs, in any known release."""

    dtype: torch.dtype
    weight: bool
    bias: bool
    lanes: int
    contiguous: bool


def require_generation(options: GroupOptions, o: GroupOperands) -> Allowed:
    """`require` that PyTorch's GroupNorm is one that the kernels know. The verdict is its `Generation`."""
    lanes = lanes_of(o.x.numel() // len(o.x) // options.groups)
    contiguous = o.x.is_contiguous()
    case = _Case(o.x.dtype, o.weight is not None, o.bias is not None, lanes, contiguous)
    name = f"GroupNorm of {'' if contiguous else 'channels-last '}{case.dtype}"
    return require(Check(("GroupNorm", *case), name, partial(_try_generations, case), ASSUMED), o.x.device)


def _try_generations(case: _Case, random: Random) -> Generation | None:
    """Rounding to 16 bits would hide the order of the sums. So every other group holds values, their negatives and
    zeros. Its mean is then nothing but the rounding errors of that order, and its zeros' results are multiples of it.
    """
    x = random(4, _GROUPS, 2, _CHANNELS * (5000 if case.lanes > 32 else 40))
    x[:, ::2] *= 4096  # so that fp16 can hold that mean
    x[:, ::2, 0, ::8] = 0
    x[:, ::2, 1] = -x[:, ::2, 0].roll(3, -1)
    x = x.view(4, _GROUPS * _CHANNELS, 8, -1).to(case.dtype)
    weight, bias = random(2, _GROUPS, _CHANNELS)
    weight[::2], bias[::2] = 4096, 0  # so that fp16 can hold those results
    weight, bias = (
        t.flatten().to(case.dtype) if given else None for t, given in ((weight, case.weight), (bias, case.bias))
    )
    options, operands = GroupOptions("group_norm", _GROUPS, 1e-3), GroupOperands(x, weight, bias)
    seen = x if case.contiguous else x.contiguous(memory_format=torch.channels_last)
    if not (want := F.group_norm(seen, _GROUPS, weight, bias, options.eps)).is_contiguous():
        return None
    for generation in GENERATIONS:
        step = group_step(group_launches(options, operands, generation, "silu"), operands)
        if same_bits(step(operands, [t.data_ptr() for _, t in present(operands)]), want):
            return generation
    return None
