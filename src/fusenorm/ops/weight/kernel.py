"""The weight-norm kernel: w = g * v / |v|, or its backward if there is a `w_grad`.

Operands are matrices with one row per norm. PyTorch gives each row a fixed number of lanes, and each lane sums its
columns serially. Where one program per row would leave the GPU idle, there are two launches: "sum" divides the
lanes among programs, and "scale" divides the columns.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import Block, Place, addresses, block_at, load, locate, store
from ...kernels.orders import absorb_products, halve
from ...kernels.rounding import negate
from ...kernels.spec import Grid, View
from ...kernels.stream import Pieces, as_column
from .spec import WeightTiling

Factors = tuple[tensor, tensor, tensor]  # for each row: g, the reciprocal of the norm, and the sum


@triton.jit
def weight_norm_kernel(
    v: "View", g: "View | None", w_grad: "View | None", norms: "View | None",
    out: "View | None", row_out: "View | None", sums: "View | None",
    grid: "Grid", length: tensor, tiling: "WeightTiling",
) -> None:  # fmt: skip
    """`out` and `row_out` receive w and the norms, or the gradients of v and g."""
    rows: tl.constexpr = tiling.rows
    span: tl.constexpr = tiling.loads * tiling.depth * tiling.lanes
    program = tl.program_id(0)
    if tiling.stage == "scale":
        program = tl.num_programs(0) - 1 - program  # backwards: what "sum" read last is likeliest in L2
    place = locate(program, grid, tiling)
    part = place[0][1]
    first = part * span if tiling.stage == "scale" else part * tiling.taken if tiling.stage == "sum" else 0
    total = tl.full((rows, tiling.taken), 0.0, tl.float32)

    if tiling.looped:
        ahead = tl.cdiv(length, span) - (0 if tiling.stage == "sum" else 1)
        for n in tl.range(ahead, num_stages=tiling.prefetch):
            total = _absorb(total, _load(v, w_grad, place, first + n * span, length, tiling, False), w_grad)
    if tiling.stage == "sum":
        store(sums, block_at(place, first, tiling.taken, tiling.lanes, False), total)
    else:
        start = ahead * span if tiling.looped else first
        held = _load(v, w_grad, place, start, length, tiling, True)
        one = block_at(place, 0, 1, 1, False)
        gain = load(g, one).to(tl.float32)
        saved = None if norms is None else load(norms, one)
        if tiling.stage == "scale":
            total = load(sums, block_at(place, 0, tiling.lanes, tiling.lanes, False))
        else:
            total = _absorb(total, held, w_grad)
        folded = as_column(tl.reshape(halve(total, 1), (rows,)))
        norm = tl.sqrt_rn(folded) if saved is None else saved
        factors = (gain, tl.div_rn(tl.full(norm.shape, 1.0, tl.float32), norm), folded)
        _scale(out, held, factors, w_grad, place, start, length, tiling)
        store(row_out, (one[0], one[1], one[2] & (part == 0)), norm if saved is None else folded * factors[1])
        if tiling.looped:
            for n in range(ahead):
                again = (ahead - 1 - n) * span
                block = _load(v, w_grad, place, again, length, tiling, True)
                _scale(out, block, factors, w_grad, place, again, length, tiling)


@triton.jit
def _piece(place: "Place", start: tensor, i: tl.constexpr, length: tensor, tiling: "WeightTiling") -> "Block":
    at = tl.arange(0, tiling.depth * tiling.taken)[None, :]
    if tiling.taken != tiling.lanes:
        at = at // tiling.taken * tiling.lanes + at % tiling.taken
    columns = start + i * tiling.depth * tiling.lanes + at
    return place[0], columns, place[1] & (columns < length)


@triton.jit
def _load(
    v: "View",
    w_grad: "View | None",
    place: "Place",
    start: tensor,
    length: tensor,
    tiling: "WeightTiling",
    final: tl.constexpr,
) -> "tuple[Pieces, Pieces]":
    """One block of v and of the gradient, with zeros past the end. If `final`, it is not read again."""
    policy: tl.constexpr = "evict_first" if final and tiling.spares_cache else ""
    values, grads = (), ()  # type: Pieces, Pieces
    loads: tl.constexpr = tiling.loads
    for i in tl.static_range(loads):
        piece = _piece(place, start, i, length, tiling)
        values += (tl.load(addresses(v, piece), piece[2], 0.0, eviction_policy=policy),)
        if w_grad is not None:
            grads += (tl.load(addresses(w_grad, piece), piece[2], 0.0, eviction_policy=policy),)
    return values, values if w_grad is None else grads


@triton.jit
def _absorb(total: tensor, block: "tuple[Pieces, Pieces]", w_grad: "View | None") -> tensor:
    for i in tl.static_range(len(block[0])):
        total = absorb_products(total, block[0][i], None if w_grad is None else block[1][i])
    return total


@triton.jit
def _scale(
    out: "View", block: "tuple[Pieces, Pieces]", factors: "Factors", w_grad: "View | None",
    place: "Place", start: tensor, length: tensor, tiling: "WeightTiling",
) -> None:  # fmt: skip
    g, r, total = factors
    policy: tl.constexpr = "evict_first" if tiling.spares_cache else ""
    for i in tl.static_range(len(block[0])):
        v = block[0][i].to(tl.float32)
        if w_grad is None:
            y = g * v * r
        else:
            y = g * tl.fma(block[1][i].to(tl.float32), tl.broadcast_to(r, v.shape), negate(r * r * r * v * total))
        piece = _piece(place, start, i, length, tiling)
        tl.store(addresses(out, piece), y.to(out.pointer.dtype.element_ty), piece[2], eviction_policy=policy)
