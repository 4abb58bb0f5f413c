"""The shared steps of a kernel that normalises rows: load `residual + gate * x`, reduce it, and normalise its pieces.

The stream is the residual, or x if there is none. The branch is what is added to it.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import tensor

from . import orders
from .memory import Block, Choice, Place, along_rows, block_at, load, load_chosen
from .rounding import add, fma, mul, offset, rsqrt, widen
from .spec import Formula, RowTiling, View

Pieces = Any  # a Triton tuple with a tensor for each held piece. In a kernel, a list comprehension makes one too
Statistics = tuple[tensor, tensor]  # mean and rstd


@triton.jit
def held_block(place: "Place", first: tensor, i: tl.constexpr, tiling: "RowTiling") -> "Block":
    return block_at(place, first + tiling.held[i].start, tiling.held[i].size, tiling.width, tiling.held[i].ragged)


@triton.jit
def streamed_block(place: "Place", i: tensor, tiling: "RowTiling") -> "Block":
    return block_at(place, i * tiling.block, tiling.block, tiling.width, False)


@triton.jit
def modulation(
    table: "View", term: "View | None", block: "Block", choice: "Choice | None", formula: "Formula"
) -> tensor:
    """A gate, scale or shift: one tensor or the sum of two."""
    values = load_chosen(table, block, choice)
    if formula.once:
        values = widen(values)
    if term is not None:
        values = add(values, load_chosen(term, block, choice))
    return values


@triton.jit
def load_stream(residual: "View | None", x: "View", block: "Block", tiling: "RowTiling") -> tensor:
    """A block of the residual, or of x if there is none."""
    if tiling.wrap:
        block = ((block[1] // tiling.wrap,) + block[0][1:], block[1] % tiling.wrap, block[2])
    return load(x if residual is None else residual, block)


@triton.jit
def add_branch(
    h: tensor, residual: "View | None", x: "View", gate: "View | None", gate_term: "View | None",
    block: "Block", choice: "Choice | None", formula: "Formula",
) -> tensor:  # fmt: skip
    """residual + gate * x, from what `load_stream` gave."""
    if formula.once:
        h = widen(h)
    if residual is not None:
        branch = widen(load(x, block)) if formula.once else load(x, block)
        if gate is not None:
            branch = mul(branch, modulation(gate, gate_term, block, None if formula.plain_gate else choice, formula))
        h = add(h, branch).to(h.dtype)
    if choice is not None and (residual is not None or formula.order is None):
        h *= choice[1].to(h.dtype)
    return h


@triton.jit
def scan(
    residual: "View | None", x: "View", gate: "View | None", gate_term: "View | None",
    place: "Place", first: tensor, choice: "Choice | None", formula: "Formula", tiling: "RowTiling",
) -> "tuple[Pieces, orders.State]":  # fmt: skip
    """Load the whole row. Returns its held pieces, and the state of the sum over the streamed blocks."""
    order: tl.constexpr = formula.order
    state = (first, first) if formula.order is None else orders.begin(tiling.rows, order)
    if choice is not None and formula.order is not None:
        state = (state[0], state[1] + (choice[1] - 1.0))  # a bad index adds NaN, which reaches the whole row
    if tiling.streamed:
        for n in range(tiling.streamed):
            block = streamed_block(place, n, tiling)
            h = load_stream(residual, x, block, tiling)
            h = add_branch(h, residual, x, gate, gate_term, block, choice, formula)
            state = orders.absorb(state, h, n * tiling.block, False, order)
    # Issue all loads before the first layout conversion, whose barriers would delay the later ones.
    blocks, loaded, held = (), (), ()  # type: tuple[Block, ...], Pieces, Pieces
    for i in tl.static_range(len(tiling.held)):
        blocks += (held_block(place, first, i, tiling),)
        loaded += (load_stream(residual, x, blocks[i], tiling),)
    if tiling.transposed:
        loaded = [along_rows(piece) for piece in loaded]
    for i in tl.static_range(len(tiling.held)):
        held += (add_branch(loaded[i], residual, x, gate, gate_term, blocks[i], choice, formula),)
    return held, state


@triton.jit
def statistics(
    held: "Pieces", state: "orders.State", eps: tensor, factor: tensor, formula: "Formula", tiling: "RowTiling"
) -> "Statistics":
    """Finish the sum that `scan` began. `factor` is what PyTorch's `mean` multiplies by in place of dividing."""
    order: tl.constexpr = formula.order
    for i in tl.static_range(len(held)):
        state = orders.absorb(state, held[i], tl.full((), tiling.held[i].start, tl.int32), tiling.held[i].ragged, order)
    if tiling.transposed and tiling.block > order.step:
        state = (along_rows(state[0]), along_rows(state[1]))
    mean, total = orders.conclude(state, order)
    if order.kind == "rms_unfused":
        variance = total * factor
    elif order.width & (order.width - 1) == 0:
        variance = total * (1.0 / order.width)  # exact, and quicker than dividing
    else:
        variance = tl.div_rn(total, tl.full(total.shape, order.width, tl.float32))
    return as_column(mean), as_column(rsqrt(variance + eps))


@triton.jit
def as_column(values: tensor) -> tensor:
    """[rows] as [rows, 1]. The transpose stops the reduction's layout, one row per thread, from spreading."""
    return tl.trans(values[None, :]) if values.shape[0] > 1 else values[:, None]


@triton.jit
def keep_packed(held: "Pieces", stats: "Statistics") -> "Pieces":
    """The same pieces, multiplied by a 1 that is only known after the reduction.

    Otherwise the compiler keeps the fp32 copies that it made for the sum, which take twice the registers.
    """
    one = tl.where(stats[1] == -1.0, 0.0, 1.0).to(held[0].dtype)  # a reciprocal root is never -1
    return [piece * one for piece in held] if held[0].dtype != tl.float32 else held


@triton.jit
def normalise(
    h: tensor, stats: "Statistics", weight: "tensor | None", bias: "tensor | None", formula: "Formula"
) -> tensor:
    """`Norm.__call__` on one block, given the statistics of its rows."""
    mean, rstd = stats
    dtype: tl.constexpr = tl.float32 if formula.upcast else h.dtype
    order: tl.constexpr = formula.order
    y = h.to(tl.float32)
    y = rstd * (y - mean if order.kind == "layer" else y)
    if weight is not None:
        weight = weight.to(tl.float32) if formula.upcast else weight
        weight = offset(weight, None) if formula.unit_offset else weight
    if formula.round_before_weight:
        y = y.to(weight.dtype if formula.narrowed and weight is not None else dtype)
        y = y if weight is None else mul(y, weight)
        y = y if bias is None else add(y, bias)
    else:
        if bias is not None:
            y = fma(weight, y, bias)
        elif weight is not None:
            y = mul(weight, y)
        y = y.to(dtype)
    return y.to(h.dtype) if formula.round_after else y
