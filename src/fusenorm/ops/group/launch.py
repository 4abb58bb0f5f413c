"""GroupNorm's three launches. They read x if it is contiguous, and otherwise a new, contiguous copy."""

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
from .spec import Generation, LaneTiling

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


def lanes_of(count: int) -> int:
    """PyTorch's threads for a group of this many elements."""
    return 512 if count >= 512 else 32


def group_launches(options: GroupOptions, o: GroupOperands, generation: Generation, silu: str) -> GroupLaunches:
    shape, dtype = tuple(o.x.shape), o.x.dtype
    (batch, channels), groups = shape[:2], shape[0] * options.groups
    count = math.prod(shape) // groups
    tiling, elements = _tiling(lanes_of(count)), Integer(count, math.gcd(count, 8))
    source = Memory.of(o.x) if o.x.is_contiguous() else Memory.dense(shape, dtype)
    x, floats = view_of(source, [], 1, 1), view_of(_FLOATS, [], 1, 1)
    programs = groups * tiling.lanes // tiling.taken
    moments = Launch(_MOMENTS, (x, floats), (elements, tiling), programs, tiling.taken // 32)

    weight, bias = (t if t is None else view_of(Memory.of(t), [], t.stride(0), 1) for t in (o.weight, o.bias))
    sizes = (Integer(count), Integer(options.groups), Integer(channels // options.groups))
    eps = float(torch.tensor(options.eps, dtype=dtype, device="cpu"))  # PyTorch passes it in x's dtype
    arguments = (*sizes, eps, *map(Integer, map(int, generation)), tiling.lanes)
    coefficients = Launch(
        _COEFFICIENTS, (x, floats, weight, bias, floats, floats), arguments, groups, tiling.lanes // 32
    )

    table = Memory.dense((batch, channels, *(1,) * (len(shape) - 2)), torch.float32)
    terms = [table, table, *map(Memory.of, terms_of(o))]
    memory = {"x": source, "out": Memory.dense(shape, dtype) if o.out is None else Memory.of(o.out)}
    memory |= {f"term{i}": m for i, m in enumerate(terms)}
    first = "standardise" if o.weight is None and o.bias is None else "fma"
    pointwise = pointwise_launch(memory, (first, *options.steps), silu)
    a, aligned = 2 * groups * tiling.lanes, -(-batch * channels // 4) * 4
    return GroupLaunches(moments, coefficients, pointwise, (a, a + aligned), a + 2 * aligned)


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

    def step(tensors: Sequence[Any], addresses: list[int]) -> Tensor:
        x, out = tensors[0], tensors[3]
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        else:
            increment_version(out)
        at = (_scratch := x.new_empty(size, dtype=torch.float32)).data_ptr()  # kept to the end
        moments([addresses[0], at])
        coefficients([*addresses[:inputs], at, at + a, at + b])
        pointwise([addresses[0], out.data_ptr(), at + a, at + b, *addresses[first_term:]])
        return out  # type: ignore[no-any-return]

    return step


def _tiling(lanes: int) -> LaneTiling:
    """A chain is serial, so the lanes are spread over the whole GPU, and each loads far ahead."""
    return LaneTiling(lanes, 32, 32 if lanes > 32 else 4, 8)
