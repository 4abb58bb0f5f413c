"""Operands for comparing a kernel with its twin: a call's layouts at a smaller size, and values that show a rounding.

Rounding to 16 bits hides all but about 20 in a million of the results that a lost fp32 rounding changes. So `normal`
values need millions of results, and the other draws are built to show one in far fewer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.layout import Memory, span
from .selfcheck import Random

Layouts = dict[str, Memory]  # by operand
Cut = Callable[[int], int]  # the smaller size for a dimension of this size
Shrink = Callable[[Any, Layouts, Cut], tuple[Any, Layouts]]  # see `Operation.shrunk`
Draw = Callable[[int, torch.dtype], Tensor]  # so many fp32 values, for an operand of this dtype

_PERIOD = 16  # a compiled kernel knows of an address or a stride at most its remainder by this


def cut_to(most: int) -> Cut:
    """A size keeps its remainder by 8, on which a kernel's vectors depend."""
    return lambda size: min(size, most + (size - most) % 8)


def keeping(*axes: int) -> Shrink:
    """Cut every dimension but these, which count from the end. An operand of integers has no such axes."""

    def shrunk(options: Any, layouts: Layouts, cut: Cut) -> tuple[Any, Layouts]:
        return options, {
            field: cut_except(m, cut, axes if m.dtype.is_floating_point else ()) for field, m in layouts.items()
        }

    return shrunk


def cut_except(m: Memory, cut: Cut, axes: Sequence[int]) -> Memory:
    return resized(m, [size if d in axes else cut(size) for d, size in enumerate(m.shape, -len(m.shape))])


def resized(m: Memory, shape: Sequence[int]) -> Memory:
    """The layout at another shape. The dimensions keep their order in memory, and gaps between them become small."""
    strides, old_end, end = list(m.strides), 1, 1
    for d in sorted((d for d, stride in enumerate(m.strides) if stride), key=lambda d: (m.strides[d], m.shape[d])):
        gap = 0 if m.strides[d] == old_end else (m.strides[d] - end - 1) % _PERIOD + 1
        strides[d] = end + gap
        if m.shape[d] > 1:
            old_end, end = m.strides[d] * m.shape[d], strides[d] * shape[d]
    return m._replace(shape=tuple(shape), strides=tuple(strides))


def span_of(m: Memory) -> int:
    """How many elements lie from the aligned address before it to its end."""
    return _offset(m) + span(m.shape, m.strides)


def drawn(m: Memory, draw: Draw) -> Tensor:
    values = draw(span_of(m), m.dtype)
    return (values > 0 if m.dtype == torch.bool else values.to(m.dtype)).as_strided(m.shape, m.strides, _offset(m))


def normal(random: Random) -> Draw:
    """About zero, where a mean is no larger than the errors of summing it."""
    return lambda count, dtype: random(count, mean=0.0)


def few_values(random: Random) -> Draw:
    """Two magnitudes for all operands. Equal products then meet in a sum, and cancel unless one was not rounded."""
    a, b = random(2, mean=1.0)
    values = torch.stack([a, -a, b, -b, a * 0])
    return lambda count, dtype: values[random.integers(count, len(values))]


def small_values(random: Random) -> Draw:
    """Half of them reach down into the subnormals."""
    return lambda count, dtype: random(count) * torch.finfo(dtype).tiny ** random(count, mean=0.0).clamp(0, 1.1)


def cancel(operand: Tensor, result: Tensor) -> None:
    """Subtract a result from an operand that broadcasts to it, taking the first row of those that share an element.

    If the operand is the last term of that result's sum, the result then holds only the low bits of the other terms.
    """
    own = operand[tuple(slice(None if stride else 1) for stride in operand.stride())]
    rows = result[(0,) * (result.ndim - own.ndim)][tuple(slice(size) for size in own.shape)]
    own.copy_(own.float() - rows.float())


def broadcasts_to(operand: Tensor, result: Tensor) -> bool:
    pairs = zip(operand.shape[::-1], result.shape[::-1], strict=False)
    return operand.ndim <= result.ndim and all(size in (1, whole) for size, whole in pairs)


def _offset(m: Memory) -> int:
    return m.address % _PERIOD // m.dtype.itemsize
