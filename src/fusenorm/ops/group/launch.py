"""GroupNorm's three launches. They read the dense tensor that PyTorch would: x, or a copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...dispatch.addressing import view_of
from ...dispatch.operands import present
from ...runtime.launch import Integer, Kernel, Launch, launcher_of
from ...runtime.layout import Memory
from ..pointwise.launch import pointwise_launch
from ..pointwise.operands import PointwiseOperands, terms_of
from .operands import GroupOperands, GroupOptions
from .order import order_of, source_of
from .spec import GroupForm, GroupOrder, LaneTiling

_MOMENTS = Kernel.beside(__name__, "moments_kernel")
_COEFFICIENTS = Kernel.beside(__name__, "coefficients_kernel")
_FLOATS = Memory((1,), (1,), torch.float32)


class GroupLaunches(NamedTuple):
    """They share a scratch buffer of fp32: the moments, then every channel's a, then every channel's b."""

    moments: Launch
    coefficients: Launch
    pointwise: Launch
    offsets: tuple[int, int]  # of a and b, in elements
    scratch: int
    source: Memory  # the layout that they read, and that of a new result


def group_launches(options: GroupOptions, o: GroupOperands, form: GroupForm, silu: str) -> GroupLaunches:
    source, order = source_of(Memory.of(o.x), form), order_of(Memory.of(o.x), options.groups, form)
    shape, dtype = source.shape, source.dtype
    (batch, channels), groups = shape[:2], shape[0] * options.groups
    count, tiling = math.prod(shape) // groups, _tiling(order)
    x, floats = view_of(source, [], 1, 1), view_of(_FLOATS, [], 1, 1)
    arguments: tuple[Any, ...] = Integer(count, math.gcd(count, 8)), Integer(options.groups), order, tiling
    moments = Launch(_MOMENTS, (x, floats), arguments, groups * order.lanes // tiling.taken, tiling.taken // 32)

    weight, bias = (t if t is None else view_of(Memory.of(t), [], t.stride(0), 1) for t in (o.weight, o.bias))
    sizes = (Integer(count), Integer(options.groups), Integer(channels // options.groups))
    eps = float(torch.tensor(options.eps, dtype=dtype, device="cpu"))  # PyTorch passes it in x's dtype
    standardises = o.weight is None and o.bias is None and not order.channels
    arguments = (*sizes, eps, Integer(int(form.rounded)), Integer(int(form.fused)), standardises, order)
    coefficients = Launch(
        _COEFFICIENTS, (x, floats, weight, bias, floats, floats), arguments, groups, order.lanes // 32
    )

    table = Memory.dense((batch, channels, *(1,) * (len(shape) - 2)), torch.float32)
    terms = [table, table, *map(Memory.of, terms_of(o))]
    memory = {"x": source, "out": source._replace(address=0) if o.out is None else Memory.of(o.out)}
    memory |= {f"term{i}": m for i, m in enumerate(terms)}
    pointwise = pointwise_launch(memory, ("standardise" if standardises else "fma", *options.steps), silu)
    a, aligned = 2 * groups * order.lanes, -(-batch * channels // 4) * 4
    return GroupLaunches(moments, coefficients, pointwise, (a, a + aligned), a + 2 * aligned, source)


def group_step(launches: GroupLaunches, o: GroupOperands) -> Callable[[Sequence[Any], list[int]], Tensor]:
    """The step of a plan that makes these launches."""
    device, given = o.x.device, [field for field, _ in present(o)]
    parameters = [slot for slot, t in enumerate((o.weight, o.bias), 2) if t is not None]
    terms, first_term = len(terms_of(o)), len(given) - len(terms_of(o))
    out_slot = PointwiseOperands._fields.index("out")
    moments = launcher_of(launches.moments, device, [0, 1])
    coefficients = launcher_of(launches.coefficients, device, [0, *parameters, 1, 4, 5])
    pointwise = launcher_of(launches.pointwise, device, [0, *range(out_slot, out_slot + 3 + terms)])
    (a, b), size, inputs = (4 * offset for offset in launches.offsets), launches.scratch, 1 + len(parameters)
    shape, strides = launches.source[:2]

    def step(tensors: Sequence[Any], addresses: list[int]) -> Tensor:
        x, out = tensors[0], tensors[3]
        if out is None:
            out = x.new_empty_strided(shape, strides)
        else:
            increment_version(out)
        at = (_scratch := x.new_empty(size, dtype=torch.float32)).data_ptr()  # kept to the end
        moments([addresses[0], at])
        coefficients([*addresses[:inputs], at, at + a, at + b])
        pointwise([addresses[0], out.data_ptr(), at + a, at + b, *addresses[first_term:]])
        return out  # type: ignore[no-any-return]

    return step


def _tiling(order: GroupOrder) -> LaneTiling:
    """A chain is serial, so the lanes are spread over the whole GPU, and each loads far ahead."""
    return LaneTiling(32, 32 if order.lanes > 32 else max(4, order.vector), 8)
