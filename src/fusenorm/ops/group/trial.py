"""The self-check of GroupNorm, which tells PyTorch's forms of it apart."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.exactness import Allowed, require
from ...dispatch.operands import present
from ...dispatch.selfcheck import Check, Random, verdict_of
from ...eager.equality import differing
from ...runtime.layout import Memory, channels_last
from .launch import group_launches, group_step
from .operands import GroupOperands, GroupOptions
from .order import has_strides, order_of, source_of
from .spec import FORMS, GroupForm, GroupOrder

ASSUMED = FORMS[0]  # on the interpreter
_GROUPS, _ALL_GROUPS = 32, 128  # of an item, and of the batch
_EPS = 1e-3


class Case(NamedTuple):
    """All that decides which code PyTorch runs, in any known form."""

    dtype: torch.dtype
    weight: bool
    bias: bool
    order: GroupOrder  # of a form that follows the layout. The others have its number of lanes, or 512 if it is serial


def require_form(options: GroupOptions, o: GroupOperands) -> Allowed:
    """`require` that PyTorch's GroupNorm has a form that the kernels know. The verdict is that `GroupForm`.

    Under `exact=False` it is the nearest one, since the forms differ by far more than an order does.
    """
    order = order_of(Memory.of(o.x), options.groups, FORMS[-1])
    case = Case(o.x.dtype, o.weight is not None, o.bias is not None, order)
    allowed = require(check := group_check(case), o.x.device)
    if allowed.note:
        nearest = Check(("nearest", case), check.name, partial(_nearest_form, case), ASSUMED)
        return allowed._replace(verdict=verdict_of(nearest, o.x.device))
    return allowed


def group_check(case: Case) -> Check:
    name = f"GroupNorm of {'channels-last ' * bool(case.order.channels)}{case.dtype}"
    return Check(case, name, partial(_equal_form, case), ASSUMED)


def revealing_operands(case: Case, random: Random) -> GroupOperands:
    """Rounding to 16 bits would hide most differences between the forms. So every three groups are of three kinds.

    The first holds values, their negatives and zeros. Its mean is nothing but the rounding errors of the order, and
    its zeros' results are multiples of that. The second is constant and large, so its results are the bias plus the
    rounding errors of the coefficients. The third is plain.
    """
    order = case.order
    channels = order.channels or 3
    groups = 3 if order.channels in (1, 2) and order.lanes == 512 else _GROUPS  # more would take the serial order
    pairs = max((10_000 if order.lanes > 32 else 252) // channels, 1)  # of pixels
    pairs -= pairs % 4 * (pairs > 4)  # whole vectors
    x = random(_ALL_GROUPS // groups, groups, 2, channels * pairs)
    x[:, ::3] *= 4096  # so that fp16 can hold that mean
    x[:, ::3, 0, ::8] = 0
    x[:, ::3, 1] = -x[:, ::3, 0].roll(3, -1)
    x[:, 1::3] = 4096 * x[:, 1::3, :1, :1]
    weight, bias = random(2, groups, channels)
    weight[::3], bias[::3] = 4096, 0  # so that fp16 can hold those results
    x = x.view(len(x), groups * channels, 2, -1).to(case.dtype)
    if order.channels:
        x = x.new_empty_strided(x.shape, channels_last(x.shape)).copy_(x)
    elif order.vector == 1:
        x = x.new_empty(1 + x.numel())[1:].view_as(x).copy_(x)
    parameters = (weight, case.weight), (bias, case.bias)
    return GroupOperands(x, *(t.flatten().to(case.dtype) if given else None for t, given in parameters))


def _equal_form(case: Case, random: Random) -> GroupForm | None:
    return next((form for form, count in _differences(case, random) if not count), None)


def _nearest_form(case: Case, random: Random) -> GroupForm:
    return min(_differences(case, random), key=lambda pair: pair[1], default=(ASSUMED, 0))[0]


def _differences(case: Case, random: Random) -> Iterator[tuple[GroupForm, int]]:
    """For each form whose result has PyTorch's layout, how many of its values differ."""
    o = revealing_operands(case, random)
    options = GroupOptions("group_norm", o.x.shape[1] // (case.order.channels or 3), _EPS)
    want = F.group_norm(o.x, options.groups, o.weight, o.bias, _EPS)
    for form in FORMS:
        source = source_of(Memory.of(o.x), form)
        if has_strides(source, Memory.of(want)):
            dense = o._replace(x=_laid_out(o.x, source))
            step = group_step(group_launches(options, dense, form, "silu"), dense)
            yield form, differing(step(dense, [t.data_ptr() for _, t in present(dense)]), want)


def _laid_out(x: Tensor, m: Memory) -> Tensor:
    return x if has_strides(Memory.of(x), m) else x.new_empty_strided(m.shape, m.strides).copy_(x)
