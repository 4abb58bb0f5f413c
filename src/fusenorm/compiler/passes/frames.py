"""Following the axes of a norm's input through views.

A `Frame` says which axes each dimension of a tensor is the product of. A view that cuts through an axis splits it in
two, and every frame that holds it sees that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .nodes import quotient


@dataclass(eq=False)
class Axis:
    size: Any  # an int or a SymPy expression
    parts: tuple[Axis, ...] = ()

    def split(self, outer: Any) -> tuple[Axis, ...]:
        self.parts = Axis(outer), Axis(quotient(self.size, outer))
        return self.parts


Frame = tuple[tuple[Axis, ...], ...]


def frame_for(shape: Sequence[Any]) -> Frame:
    """A new axis for each dimension that is not of size 1."""
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def leaves(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else (axis,)))


def flat(frame: Frame) -> tuple[Axis, ...]:
    return leaves(axis for axes in frame for axis in axes)


def refined(frame: Frame) -> Frame:
    """With the splits that were made since."""
    return tuple(map(leaves, frame))


def size_of(axes: Iterable[Axis]) -> Any:
    return math.prod(axis.size for axis in axes)


def reshaped(frame: Frame, shape: Sequence[Any]) -> Frame | None:
    """None if a dimension would end inside an axis that it does not divide."""
    waiting, result = list(flat(frame)), []
    for size in shape:
        axes, left = [], size
        while left != 1:
            if not waiting:
                return None
            if quotient(left, waiting[0].size) is None:
                if quotient(waiting[0].size, left) is None:
                    return None
                waiting[:1] = waiting[0].split(left)
            axes.append(waiting.pop(0))
            left = quotient(left, axes[-1].size)
        result.append(tuple(axes))
    return None if waiting else tuple(result)


def of_operand(frame: Frame, shape: Sequence[Any]) -> Frame:
    """The frame of an operand of this shape, which is broadcast to a result with that frame."""
    return tuple(() if size == 1 else axes for size, axes in zip(shape, frame[len(frame) - len(shape) :], strict=True))
