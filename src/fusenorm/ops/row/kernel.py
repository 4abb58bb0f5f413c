"""The row kernel: h = residual + gate * x; out = norm(h) * (offset + scale) + shift. Every part is optional.

`passed` is one more indexed table. Its rows are only gathered, and written to `passed_out`.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import Block, Choice, choose, fence, load, load_chosen, locate, store
from ...kernels.rounding import add, mul, offset
from ...kernels.spec import Formula, Grid, RowTiling, View
from ...kernels.stream import (
    Statistics,
    add_branch,
    held_block,
    keep_packed,
    load_stream,
    modulation,
    normalise,
    scan,
    statistics,
    streamed_block,
)


@triton.jit
def row_kernel(
    residual: "View | None", x: "View", gate: "View | None", gate_term: "View | None",
    weight: "View | None", bias: "View | None",
    scale: "View | None", scale_term: "View | None", shift: "View | None", shift_term: "View | None",
    index: "View | None", out: "View", residual_out: "View | None",
    passed: "View | None", passed_out: "View | None",
    grid: "Grid", eps: tensor, factor: tensor, scale_offset: "tensor | None", formula: "Formula", tiling: "RowTiling",
) -> None:  # fmt: skip
    place = locate(tl.program_id(0) // tiling.splits, grid, tiling)
    first = tl.program_id(0) % tiling.splits * tiling.held[0].size
    choice = None if index is None else choose(index, place)

    held, state = scan(residual, x, gate, gate_term, place, first, choice, formula, tiling)
    early = ()  # type: tuple[tensor, ...]
    if weight is not None and tiling.early_weight:
        for i in tl.static_range(len(held)):
            early += (load(weight, held_block(place, first, i, tiling)),)
    fence()
    if residual_out is not None:
        for i in tl.static_range(len(held)):
            store(residual_out, held_block(place, first, i, tiling), held[i])
    stats = None if formula.order is None else statistics(held, state, eps, factor, formula, tiling)
    if tiling.packed:
        held = keep_packed(held, stats)

    for i in tl.static_range(len(held)):
        block = held_block(place, first, i, tiling)
        w = None if weight is None else early[i] if tiling.early_weight else load(weight, block)
        y = _finish(held[i], stats, w, bias, scale, scale_term, shift, shift_term, scale_offset, block, choice, formula)
        store(out, block, y)
        if passed is not None:
            store(passed_out, block, load_chosen(passed, block, choice))
    if tiling.streamed:
        for n in range(tiling.streamed):
            again = streamed_block(place, tiling.streamed - 1 - n, tiling)  # backwards, since the end is still in L2
            h = add_branch(
                load_stream(residual, x, again, tiling), residual, x, gate, gate_term, again, choice, formula
            )
            fence()
            if residual_out is not None:
                store(residual_out, again, h)
            v = None if weight is None else load(weight, again)
            z = _finish(h, stats, v, bias, scale, scale_term, shift, shift_term, scale_offset, again, choice, formula)
            store(out, again, z)
            if passed is not None:
                store(passed_out, again, load_chosen(passed, again, choice))


@triton.jit
def _finish(
    h: tensor, stats: "Statistics | None", weight: "tensor | None", bias: "View | None",
    scale: "View | None", scale_term: "View | None", shift: "View | None", shift_term: "View | None",
    scale_offset: "tensor | None", block: "Block", choice: "Choice | None", formula: "Formula",
) -> tensor:  # fmt: skip
    """norm(h) * (scale_offset + scale) + shift"""
    y = h
    if stats is not None:
        y = normalise(h, stats, weight, None if bias is None else load(bias, block), formula)
    if scale is not None:
        y = mul(y, offset(modulation(scale, scale_term, block, choice, formula), scale_offset))
    if shift is not None:
        y = add(y, modulation(shift, shift_term, block, choice, formula))
    return y
