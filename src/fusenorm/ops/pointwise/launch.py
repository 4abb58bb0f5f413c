"""From the shapes and strides of feature maps to a launch. Rows are pixels, and columns are channels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ...dispatch.addressing import Dimension, grid_of, merge, transposed_view, view_of
from ...kernels.powers import ceil_power
from ...kernels.spec import AnyTiling, Grid, View
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory, Shape
from .operands import PointwiseOperands, Steps
from .spec import Epilogue, PixelTiling, Step

_KERNEL = Kernel.beside(__name__, "pointwise_kernel")
_FULL_SIZE = ("x", "residual", "out", "sum_out")
_TERMS = {"add": 1, "mul": 1, "div": 1, "fma": 2, "standardise": 2}  # how many each kind of step takes
_TILE_BYTES = 8192


class Pixels(NamedTuple):
    """How the operands step through the pixels and the channels."""

    memory: Mapping[str, Memory]
    dimensions: list[Dimension]  # of the pixels. Tiles run along the first
    channel_strides: dict[str, int]
    planar: list[str]  # the full-size operands in which a tile's pixels are neighbours, as in a contiguous tensor

    @staticmethod
    def of(memory: Mapping[str, Memory], shape: Shape) -> Pixels:
        strides = {field: m.broadcast(len(shape)) for field, m in memory.items()}
        channel_strides = {field: own.pop(1) for field, own in strides.items()}
        full = [field for field in _FULL_SIZE if field in memory]
        planar = [field for field in full if channel_strides[field] != 1 and 1 in strides[field]]
        first, *others = merge((shape[0], *shape[2:]), strides, planar[0] if planar else "out")
        if first.size < 16:  # a tile would be wasted on it
            first, *others = sorted([first, *others], key=lambda d: -min(d.size, 64))
        others.sort(key=lambda d: d.size == 1 or d.strides["x"] != 0)  # upsampling reads x again while it is in L2
        return Pixels(memory, [first, *others], channel_strides, [f for f in planar if first.strides[f] == 1])

    def grid(self, tiling: AnyTiling) -> tuple[Grid, int]:
        return grid_of(self.dimensions, tiling, vectors=bool(self.planar))

    def view(self, field: str, channels: int) -> View | None:
        if field not in self.memory:
            return None
        m, leading, column = (
            self.memory[field],
            [d.strides[field] for d in self.dimensions],
            self.channel_strides[field],
        )
        if field in self.planar:
            return transposed_view(m, leading, column)
        view = view_of(m, leading, column, channels)
        if leading[0] or field in ("out", "sum_out"):
            return view
        # A constant 0 tells the kernel that one row serves the whole tile.
        return view._replace(strides=view.strides._replace(leading=(0, *view.strides.leading[1:])))


def epilogue_of(steps: Steps, silu: str) -> tuple[Epilogue, tuple[float, ...]]:
    """The steps for a kernel, and their numbers. `silu` is the form that the self-check chose."""
    described, numbers, terms = [], [0.0], 0  # Triton takes no empty tuple
    for step in steps:
        kind, _, number = step.partition(" ")
        if number:
            described.append(Step(kind, number=len(numbers)))
            numbers.append(float(number))
        else:
            described.append(Step(silu) if kind == "silu" else Step(kind, term=terms))
            terms += _TERMS.get(kind, 0)
    return Epilogue(tuple(described)), tuple(numbers)


def pointwise_launch(memory: Mapping[str, Memory], steps: Steps, silu: str) -> Launch:
    """`memory` describes each of `PointwiseOperands` that is present."""
    shape = memory["out"].shape
    pixels = Pixels.of(memory, shape)
    tiling = _tiling(pixels, shape[1], memory["out"].dtype.itemsize)
    (grid, tiles), (epilogue, numbers) = pixels.grid(tiling), epilogue_of(steps, silu)
    views = tuple(pixels.view(field, shape[1]) for field in PointwiseOperands._fields)
    programs = tiles * -(-shape[1] // tiling.columns)
    return Launch(_KERNEL, views, (grid, numbers, epilogue, tiling), programs, tiling.warps)


def _tiling(pixels: Pixels, channels: int, itemsize: int) -> PixelTiling:
    """A tile that changes the layout is about square, so that its loads and its stores are both coalesced."""
    if "x" in pixels.planar and "out" in pixels.planar and pixels.channel_strides.get("residual") != 1:
        columns = 8 if pixels.dimensions[0].size >= 512 else 64
    else:
        columns = max(math.gcd(channels, 64), 32)
    columns = min(columns, ceil_power(channels))
    return PixelTiling(channels, min(_TILE_BYTES // itemsize // columns, 512), columns, 4)
