"""The strides that eager PyTorch gives a result.

They matter because a later operation, such as a matrix product, can round differently on another layout.
"""

from __future__ import annotations

import itertools
import math

from ..runtime.layout import Memory, Shape


def elementwise(*operands: Memory) -> Memory:
    """The layout of an elementwise result, as TensorIterator chooses it.

    Two dimensions are ordered as in the first operand that is broadcast along neither.
    """
    sizes = itertools.zip_longest(*(m.shape[::-1] for m in operands), fillvalue=1)
    shape: Shape = tuple(map(max, sizes))  # here, dimensions count from the last
    steps = [
        [s * (n == full) for n, s, full in zip(m.shape[::-1], m.strides[::-1], shape, strict=False)] for m in operands
    ]

    def slower(a: int, b: int) -> bool | None:
        for own in (own for own in steps if max(a, b) < len(own) and own[a] and own[b]):
            if own[a] != own[b] or shape[a] > shape[b]:
                return own[a] >= own[b]
        return None

    order = list(range(len(shape)))  # from the fastest on
    for moving in range(1, len(order)):
        for ahead in reversed(range(moving)):
            if (swap := slower(order[ahead], order[moving])) is False:
                break
            if swap:
                order[ahead], order[moving], moving = order[moving], order[ahead], ahead
    strides = {d: math.prod(shape[e] for e in order[:i]) for i, d in enumerate(order)}
    return Memory(shape[::-1], tuple(strides[d] for d in reversed(range(len(shape)))), operands[0].dtype)


def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether PyTorch takes these strides for channels-last, dense or not. Its ties go to the contiguous format."""
    if len(shape) not in (4, 5) or 0 in shape or not (least := strides[1]):
        return False
    for d in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[d] < least or (d == 0 and least == strides[1]):
            return False
        least = strides[d] * shape[d]
    return True
