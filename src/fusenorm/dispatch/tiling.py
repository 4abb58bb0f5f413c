"""Tilings for kernels that work row by row, chosen from the width and the formula, never from the row count.

The rules come from sweeps on an H100. A thread loads 8 elements at a time, and is fastest holding 8 to 64 in all.
Each rule passes its rows and warps through `pick`, which returns better ones if the tuning file has any.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ..kernels.powers import ceil_power, floor_power
from ..kernels.spec import Formula, Order, Piece, RowTiling
from ..runtime.tuning import Pick, picker

WARP_LOAD = 256  # elements in one 16-byte load of a warp
TILE = 1024  # elements per program, where rows are short or need no sum
MOST_HELD = 16384  # elements of a row that stay in registers. Any more are read twice


def row_tiling(width: int, order: Order | None, pick: Pick) -> RowTiling:
    """For rows that are contiguous, or whose strides no tile would suit."""
    if order is None:
        size = min(ceil_power(width), TILE)
        return _elementwise(width, size, *pick(TILE // size, 4))
    if width <= 256:
        rows, warps = max(TILE // ceil_power(width), 8), 2
    elif width < 1024:
        rows, warps = 2, 1  # the reduction across threads has a fixed cost, so use few of them
    else:
        rows, warps = 1, 2 if width <= 3072 else 4 if width <= 8192 else 8
    rows, warps = pick(rows, warps)
    tiling = cut_row(width, order, rows, warps, block=max(2048, 2 * warps * WARP_LOAD), most_held=MOST_HELD)
    # LLMs decode a few rows at a time, so the weight's load latency counts. LayerNorm has no registers to spare.
    return replace(tiling, early_weight=order.kind != "layer" and width <= 8192)


def transposed_tiling(width: int, order: Order | None, itemsize: int, adds: bool, pick: Pick) -> RowTiling:
    """For a column-major stream. `itemsize` is that of an element in a register."""
    if order is None:
        return _elementwise(width, min(ceil_power(width), 64), *pick(128, 8))
    rows, warps = pick(32 // itemsize, 8 if width <= 1536 else 16)  # a column of the tile fills a 32-byte sector
    crowded = adds or width > 3072  # the tile would not fit in registers as fp32
    tiling = cut_row(width, order, rows, warps, block=1024 if crowded and warps == 16 else 512, most_held=5120)
    return replace(tiling, transposed=True, packed=crowded)


def _elementwise(width: int, size: int, rows: int, warps: int) -> RowTiling:
    return RowTiling(width, rows, warps, (Piece(0, size, width % size != 0),), splits=-(-width // size))


def cut_row(width: int, order: Order, rows: int, warps: int, block: int, most_held: int) -> RowTiling:
    """Cut a row into blocks, and its end into smaller powers of two that still give every thread a load."""
    block = max(block, order.step)
    least = min(max(order.step, warps * WARP_LOAD // rows), ceil_power(width))
    streamed = max(0, -(-(width - most_held) // block))
    start, held = streamed * block, []
    while start < width:
        size = min(block, max(least, floor_power(width - start)))
        held.append(Piece(start, size, start + size > width))
        start += size
    return RowTiling(width, rows, warps, tuple(held), streamed, block)


def row_picker(family: str, x: Tensor, width: int, formula: Formula) -> Pick:
    """The `Pick` for one row-wise kernel. Its name is a key of the tuning file, so it must not change."""
    norm = "no norm" if formula.order is None else f"{formula.order.kind} in {formula.order.lanes} lanes"
    return picker(x.device, f"{family}, width {width}, {8 * x.itemsize} bits, {norm}")
