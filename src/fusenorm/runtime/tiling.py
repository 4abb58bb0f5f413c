"""Launch shapes of the row and rope kernels, by rule from the width and the formula. The row count plays no part.

The rules come from sweeps on an H100. A thread loads 8 elements at a time, and is fastest holding 8 to 64 in all.
Each rule's rows and warps pass through `pick`, which may have better ones from the tuning file.
"""

from __future__ import annotations

from dataclasses import replace

from ..kernels.spec import Order, Piece, Tiling
from .orders import ceil_power, floor_power
from .tuning import Pick

_WARP_LOAD = 256  # elements
_TILE = 1024  # elements per program, where rows are short or need no sum
_MOST_HELD = 16384  # elements of a row; any more are read twice


def row_tiling(width: int, order: Order | None, pick: Pick) -> Tiling:
    """For rows that are contiguous, or whose strides no tile would suit."""
    if order is None:
        size = min(ceil_power(width), _TILE)
        return _elementwise(width, size, *pick(_TILE // size, 4))
    if width <= 256:
        rows, warps = max(_TILE // ceil_power(width), 8), 2
    elif width < 1024:
        rows, warps = 2, 1  # few threads share the fixed cost of folding their sums
    else:
        rows, warps = 1, 2 if width <= 3072 else 4 if width <= 8192 else 8
    rows, warps = pick(rows, warps)
    tiling = _cut(width, order, rows, warps, block=max(2048, 2 * warps * _WARP_LOAD), most_held=_MOST_HELD)
    # LLMs decode a few rows at a time, so the weight's latency counts. LayerNorm's tables would take the registers.
    return replace(tiling, early_weight=order.kind != "layer" and width <= 8192)


def token_tiling(heads: int, size: int, order: Order | None, flat: bool, pick: Pick) -> Tiling:
    """For a norm across heads. `flat` says that they lie end to end."""
    width = heads * size
    if order is not None and width < 1024:
        tiling = _cut(width, order, rows=1, warps=pick(1, 1)[1], block=_TILE, most_held=_MOST_HELD)
    else:
        tiling = row_tiling(width, order, lambda rows, warps: (1, pick(1, warps)[1]))  # one token per program
    return replace(tiling, wrap=0 if flat else size)


def head_tiling(heads: int, size: int, order: Order | None, interleaved: bool, pick: Pick) -> Tiling:
    """For a tile of one token's heads."""
    padded = ceil_power(size)
    rows = min(max(_TILE // 2 // padded, 1), ceil_power(heads))
    loaded = rows * padded if interleaved else rows * padded // 2  # split halves are loaded one at a time
    rows, warps = pick(rows, min(max(loaded // _WARP_LOAD, 1), 8))
    if order is None:
        return Tiling(size, rows, warps, (Piece(0, padded, padded != size),))
    return _cut(size, order, rows, warps, block=2048, most_held=_MOST_HELD)


def transposed_tiling(width: int, order: Order | None, itemsize: int, adds: bool, pick: Pick) -> Tiling:
    """For a stream whose rows lie side by side in memory. `itemsize` is that of an element in a register."""
    if order is None:
        return _elementwise(width, min(ceil_power(width), 64), *pick(128, 8))
    rows, warps = pick(32 // itemsize, 8 if width <= 1536 else 16)  # a column of the tile fills a memory sector
    crowded = adds or width > 3072  # the tile would not fit in registers as fp32
    tiling = _cut(width, order, rows, warps, block=1024 if crowded and warps == 16 else 512, most_held=5120)
    return replace(tiling, transposed=True, packed=crowded)


def _elementwise(width: int, size: int, rows: int, warps: int) -> Tiling:
    return Tiling(width, rows, warps, (Piece(0, size, width % size != 0),), splits=-(-width // size))


def _cut(width: int, order: Order, rows: int, warps: int, block: int, most_held: int) -> Tiling:
    """Cut a row into blocks, and its end into smaller powers of two that still give every thread a load."""
    block = max(block, order.step)
    least = min(max(order.step, warps * _WARP_LOAD // rows), ceil_power(width))
    streamed = max(0, -(-(width - most_held) // block))
    start, held = streamed * block, []
    while start < width:
        size = min(block, max(least, floor_power(width - start)))
        held.append(Piece(start, size, start + size > width))
        start += size
    return Tiling(width, rows, warps, tuple(held), streamed, block)
