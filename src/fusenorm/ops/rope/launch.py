"""From the shapes and strides of a rotation to its launch."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor

from ...dispatch.addressing import Dimension, grid_of, view_of
from ...dispatch.operands import memory_by_field
from ...dispatch.tiling import MOST_HELD, TILE, WARP_LOAD, cut_row, row_picker, row_tiling
from ...eager.orders import mean_factor
from ...kernels.powers import ceil_power
from ...kernels.spec import Formula, Order, Piece, RowTiling, View
from ...runtime.launch import Integer, Kernel, Launch
from ...runtime.layout import Memory
from ...runtime.tuning import Pick
from .operands import RopeOperands
from .spec import Rotation

_KERNEL = Kernel.beside(__name__, "rope_kernel")


def rotation_of(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, across: bool, per_channel: bool) -> Rotation:
    """The `Rotation` for x of [B, L, H, Dh], with "separate" arithmetic."""
    shared = all(Memory.of(table).broadcast(4)[2] == 0 for table in (cos, sin))
    pairs = cos.shape[-1] // (1 + per_channel)
    return Rotation(x.shape[2], x.shape[3], pairs, interleaved, "separate", across, shared, per_channel=per_channel)


def rope_launch(
    operands: RopeOperands, result: Memory, formula: Formula, rotation: Rotation, eps: float, first_head: int = 0
) -> Launch:
    """x is [B, L, H, Dh]. With compact tables, the three axes of the token grid stand in place of L."""
    memory = memory_by_field(operands) | {"out": result}
    *tokens, heads, size = result.shape
    strides = {field: m.broadcast(len(result.shape)) for field, m in memory.items()}
    family = "rope " + ("by axes" if rotation.axes else "interleaved" if rotation.interleaved else "halves")
    if rotation.across_heads:
        flat = heads == 1 or strides["x"][2] == size * strides["x"][3]
        pick = row_picker(family + " across heads", operands.x, heads * size, formula)
        tiling = _token_tiling(heads, size, formula.order, flat, pick)
    else:
        pick = row_picker(family, operands.x, size, formula)
        tiling = _head_tiling(heads, size, formula.order, rotation.interleaved, pick)
    tiled = 1 if rotation.across_heads else heads
    grid, programs = grid_of([Dimension(n, {}) for n in (tiled, *tokens[::-1])], tiling, vectors=False)

    views: dict[str, View] = {}
    for field, m in memory.items():
        *leading, column = strides[field]
        if field in ("weight", "bias"):
            leading = [size * column] if rotation.across_heads else []
        run = size if not field.startswith(("cos", "sin")) else 1 if rotation.axes else rotation.pairs
        views[field] = view_of(m, leading[::-1], column, run)
    factor = mean_factor(math.prod(tokens) * tiled, tiling.width)
    arguments = (grid, float(eps), factor, Integer(first_head) if rotation.axes else None, formula, rotation, tiling)
    return Launch(_KERNEL, tuple(map(views.get, operands._fields)), arguments, programs, tiling.warps, formula.order)


def _token_tiling(heads: int, size: int, order: Order | None, flat: bool, pick: Pick) -> RowTiling:
    """For a norm across heads. `flat` says that they are adjacent in memory."""
    width = heads * size
    if order is not None and width < 1024:
        tiling = cut_row(width, order, rows=1, warps=pick(1, 1)[1], block=TILE, most_held=MOST_HELD)
    else:
        tiling = row_tiling(width, order, lambda rows, warps: (1, pick(1, warps)[1]))  # one token per program
    return replace(tiling, wrap=0 if flat else size)


def _head_tiling(heads: int, size: int, order: Order | None, interleaved: bool, pick: Pick) -> RowTiling:
    """For a tile of one token's heads."""
    padded = ceil_power(size)
    rows = min(max(TILE // 2 // padded, 1), ceil_power(heads))
    loaded = rows * padded if interleaved else rows * padded // 2  # split halves are loaded one at a time
    rows, warps = pick(rows, min(max(loaded // WARP_LOAD, 1), 8))
    if order is None:
        return RowTiling(size, rows, warps, (Piece(0, padded, padded != size),))
    return cut_row(size, order, rows, warps, block=2048, most_held=MOST_HELD)
