"""The strides that eager PyTorch gives the results of a row operation.

Later operations, a matrix product for one, can round differently on another layout.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from ..norm import Norm
from ..operands import RowOperands, RowOptions, RowShapes, Shape, stream_of
from .layout import Memory


def row_results(options: RowOptions, o: RowOperands, norm: Norm | None, shapes: RowShapes) -> tuple[Memory, Memory]:
    """The result and the sum, following the reference step by step."""
    dtype, fused = options.dtype or stream_of(o).dtype, norm is not None and norm.kind != "rms_unfused"
    if stream_of(o).shape == shapes.result and 0 not in stream_of(o).stride():  # the other operands have no say
        h = Memory.dense(shapes.stream, dtype, stream_of(o))
        return Memory.dense(shapes.result, dtype) if fused else h, h

    def read(t: Tensor) -> Memory:
        m = Memory(tuple(t.shape), t.stride(), t.dtype)
        return _elementwise(m) if options.rounding == "once" and t.dtype != torch.float32 else m

    def table(name: str) -> Memory:
        halves = [read(t) for t in (getattr(o, name), getattr(o, name + "_term")) if t is not None]
        m = halves[0] if len(halves) == 1 else _elementwise(*halves)
        if o.indices is None or (name == "gate" and options.plain_gate):
            return m
        return Memory.dense((max(m.shape[0], len(o.indices)), o.indices.shape[1], m.shape[2]), dtype)

    h = read(o.x)
    if o.residual is not None:
        h = _elementwise(read(o.residual), h if o.gate is None else _elementwise(h, table("gate")))
    y = _elementwise(h) if norm is not None and norm.upcast and h.dtype != torch.float32 else h
    if norm is not None:
        y = Memory.dense(y.shape, dtype) if fused else _elementwise(y, Memory.dense((*y.shape[:-1], 1), dtype))
    if o.scale is not None:
        y = _elementwise(y, _elementwise(table("scale")))
    if o.shift is not None:
        y = _elementwise(y, table("shift"))
    return _elementwise(y)._replace(dtype=dtype), _elementwise(h)._replace(dtype=dtype)


def _elementwise(*operands: Memory) -> Memory:
    """Of two dimensions, the faster is the one that is faster in the first operand that steps along both."""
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
