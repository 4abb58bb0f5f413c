"""The activation kernel: out = table[x] * factor. The table and the factor are optional."""

import triton
import triton.language as tl

from ...kernels.memory import addresses, locate, store
from ...kernels.rounding import mul
from ...kernels.spec import Grid, RowTiling, View
from ...kernels.stream import held_block


@triton.jit
def activation_kernel(
    x: "View", factor: "View | None", out: "View", table: "View | None", grid: "Grid", tiling: "RowTiling"
) -> None:
    """The table has an entry for each of x's bit patterns. The inputs use evict_first, so that it stays in cache."""
    place = locate(tl.program_id(0) // tiling.splits, grid, tiling)
    block = held_block(place, tl.program_id(0) % tiling.splits * tiling.held[0].size, 0, tiling)
    y = tl.load(addresses(x, block), block[2], eviction_policy="evict_first")
    other = None if factor is None else tl.load(addresses(factor, block), block[2], eviction_policy="evict_first")
    if table is not None:
        y = tl.load(table.pointer + y.to(tl.uint16, bitcast=True).to(tl.int32), eviction_policy="evict_last")
    store(out, block, y if other is None else mul(y, other))
