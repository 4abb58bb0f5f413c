"""A tensor's layout, apart from its data, and allocating a tensor in one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .cache import MOST_ENTRIES

Shape = tuple[int, ...]
ALIGNMENT = 64  # bytes. No kernel of PyTorch's or cuDNN's asks for more


class Memory(NamedTuple):
    """A tensor without its data, which may not be allocated yet."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    address: int = 0

    @staticmethod
    def of(t: Tensor) -> Memory:
        return Memory(tuple(t.shape), t.stride(), t.dtype, t.data_ptr())

    @staticmethod
    def dense(shape: Shape, dtype: torch.dtype, like: Tensor | None = None) -> Memory:
        """A new tensor whose dimensions lie in the order of `like`'s, as an elementwise result's do."""
        order = list(range(len(shape)))
        if like is not None:
            strides = Memory(tuple(like.shape), like.stride(), like.dtype).broadcast(len(shape))
            moving = [d for d in order if strides[d]]
            for slot, d in zip(moving, sorted(moving, key=lambda d: -strides[d]), strict=True):
                order[slot] = d
        steps = {d: math.prod(shape[e] for e in order[i + 1 :]) for i, d in enumerate(order)}
        return Memory(shape, tuple(steps[d] for d in range(len(shape))), dtype)

    def broadcast(self, rank: int) -> list[int]:
        """Its strides when broadcast to this rank: 0 for each dimension that is missing or has size 1."""
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own)) + own


def layout_of(t: Tensor) -> Memory:
    """Its address is only the offset from an aligned one."""
    return Memory(t.shape, t.stride(), t.dtype, t.data_ptr() % ALIGNMENT)


def allocate(m: Memory, device: torch.device) -> Tensor:
    if not m.address:
        return torch.empty_strided(m.shape, m.strides, dtype=m.dtype, device=device)
    offset = m.address // m.dtype.itemsize
    memory = torch.empty(offset + span(m.shape, m.strides), dtype=m.dtype, device=device)
    return memory.as_strided(m.shape, m.strides, offset)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=MOST_ENTRIES)
def channels_last(shape: Shape) -> Shape:
    """The strides of a dense tensor whose channels are neighbours."""
    strides, step = [1] * len(shape), shape[1]
    for d in (*range(len(shape) - 1, 1, -1), 0):
        strides[d], step = step, step * shape[d]
    return tuple(strides)


def copy_alike(into: Tensor, t: Tensor) -> Tensor:
    """Both have the same strides. `copy_` refuses to write to a tensor that is expanded."""
    if 0 not in (strides := t.stride()):
        return into.copy_(t)
    shape = [n if stride else min(n, 1) for n, stride in zip(t.shape, strides, strict=True)]
    into.as_strided(shape, strides).copy_(t.as_strided(shape, strides))
    return into
