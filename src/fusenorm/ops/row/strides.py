"""The strides that eager PyTorch gives the results of a row operation."""

from __future__ import annotations

import torch
from torch import Tensor

from ...eager.strides import elementwise
from ...norm import Norm
from ...runtime.layout import Memory
from .operands import RowOperands, RowOptions, RowShapes, stream_of


def row_results(options: RowOptions, o: RowOperands, norm: Norm | None, shapes: RowShapes) -> tuple[Memory, Memory]:
    """The layouts of the result and of residual + gate * x. It follows the reference step by step."""
    dtype, fused = options.dtype or stream_of(o).dtype, norm is not None and norm.kind != "rms_unfused"
    if stream_of(o).shape == shapes.result and 0 not in stream_of(o).stride():  # it alone decides the layout
        h = Memory.dense(shapes.stream, dtype, stream_of(o))
        return Memory.dense(shapes.result, dtype) if fused else h, h

    def read(t: Tensor) -> Memory:
        m = Memory(tuple(t.shape), t.stride(), t.dtype)
        return elementwise(m) if options.rounding == "once" and t.dtype != torch.float32 else m

    def table(name: str) -> Memory:
        halves = [read(t) for t in (getattr(o, name), getattr(o, name + "_term")) if t is not None]
        m = halves[0] if len(halves) == 1 else elementwise(*halves)
        if o.indices is None or (name == "gate" and options.plain_gate):
            return m
        return Memory.dense((max(m.shape[0], len(o.indices)), o.indices.shape[1], m.shape[2]), dtype)

    h = read(o.x)
    if o.residual is not None:
        h = elementwise(read(o.residual), h if o.gate is None else elementwise(h, table("gate")))
    y = elementwise(h) if norm is not None and norm.upcast and h.dtype != torch.float32 else h
    if norm is not None:
        y = Memory.dense(y.shape, dtype) if fused else elementwise(y, Memory.dense((*y.shape[:-1], 1), dtype))
    if o.scale is not None:
        y = elementwise(y, elementwise(table("scale")))
    if o.shift is not None:
        y = elementwise(y, table("shift"))
    return elementwise(y)._replace(dtype=dtype), elementwise(h)._replace(dtype=dtype)
