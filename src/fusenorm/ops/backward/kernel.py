"""The backward kernel of the row and rope operations. All of it is in fp32, and it recomputes the norm's statistics.

A program takes every n-th tile of rows. It stores the gradients that differ by row, and accumulates the others.
Each accumulator ends as one row of `sums`, and the fold kernel adds those up. With an index, the second coordinate is
a row of the tables, and a program takes only the tokens whose index picks it.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import Block, Place, addresses, block_at, choose, load_wide, locate, store, zeros
from ...kernels.rounding import rsqrt
from ...kernels.spec import Grid, View
from ...kernels.stream import Pieces
from .kernel_rotation import counter_rotate
from .spec import BackwardTiling, Derivative


@triton.constexpr_function
def _position(derivative: Derivative, name: str) -> int:
    return derivative.summed.index(name) if name in derivative.summed else -1


@triton.constexpr_function
def _is_steady(derivative: Derivative, name: str) -> bool:
    return name in derivative.steady


@triton.jit
def backward_kernel(
    out_grad: "View | None", sum_grad: "View | None", stream: "View | None", branch: "View | None",
    gate: "View | None", gate_term: "View | None", weight: "View | None", bias: "View | None",
    scale: "View | None", scale_term: "View | None", index: "View | None", cos: "View | None", sin: "View | None",
    stream_grad: "View | None", branch_grad: "View | None",
    gate_grad: "View | None", scale_grad: "View | None", shift_grad: "View | None", sums: "View | None",
    grid: "Grid", eps: tensor, scale_offset: tensor, d: "Derivative", tiling: "BackwardTiling",
) -> None:  # fmt: skip
    program = tl.program_id(0) // tiling.splits
    first = tl.program_id(0) % tiling.splits * tiling.size if tiling.splits > 1 else 0
    origin = locate(program, grid, tiling)[0]
    pieces: tl.constexpr = tiling.pieces
    rows: tl.constexpr = tiling.rows
    rotation: tl.constexpr = d.rotation
    zero = zeros(rows, tiling.size)

    gates, scales, weights, biases, totals = (), (), (), (), ()  # type: Pieces, Pieces, Pieces, Pieces, Pieces
    for i in tl.static_range(pieces):
        shared = _piece(_place(origin, 0, tl.full((rows, 1), 1, tl.int1), tiling), first, i, tiling)
        gates += (_plus(zero, gate, gate_term, shared, d, "gate", True),)
        scales += (_plus(zero + scale_offset, scale, scale_term, shared, d, "scale", True),)
        weights += (zero if weight is None else load_wide(weight, shared) + (1.0 if d.unit_offset else 0.0),)
        biases += (zero if bias is None else load_wide(bias, shared),)
        totals += (zero,)
    gate_sums, weight_sums, bias_sums, scale_sums, shift_sums = totals, totals, totals, totals, totals

    programs = grid.divisors[0][0]
    tiles = tl.cdiv(tl.cdiv(grid.rows, tiling.rows) - program % programs, programs)
    for n in tl.range(tiles, num_stages=tiling.prefetch):
        passed = n * programs * tiling.rows
        place, busy = _place(origin, passed, origin[0] + passed < grid.rows, tiling), True
        if index is not None:
            choice = choose(index, place)
            place = (place[0], place[1] & (choice[0] == origin[1]))
            busy = tl.max(place[1].to(tl.int32)) > 0
        if busy:
            blocks, g, x, h, dh = (), (), (), (), ()  # type: Pieces, Pieces, Pieces, Pieces, Pieces
            m, dy, dz = (), (), ()  # type: Pieces, Pieces, Pieces
            for i in tl.static_range(pieces):
                block = _piece(place, first, i, tiling)
                blocks += (block,)
                g += (_plus(gates[i], gate, gate_term, block, d, "gate", False),)
                m += (_plus(scales[i], scale, scale_term, block, d, "scale", False),)
                x += (zero if branch is None else load_wide(branch, block),)
                dh += (zero if sum_grad is None else load_wide(sum_grad, block),)
                value = zero if stream is None else load_wide(stream, block)
                if d.adds:
                    value = value + x[i] if gate is None else tl.fma(g[i], x[i], value)
                h += (value,)
                value = zero if out_grad is None else load_wide(out_grad, block)
                if cos is not None:
                    value = counter_rotate(value, out_grad, cos, sin, place, first + i * tiling.size, rotation, tiling)
                dy += (value,)
                value = value if scale is None else value * m[i]
                dz += (value if weight is None else value * weights[i],)
            z, dz = _through_norm(h, dz, blocks, place[1], eps, d, tiling)

            of_gate, of_weight, of_bias, of_scale = (), (), (), ()  # type: Pieces, Pieces, Pieces, Pieces
            for i in tl.static_range(pieces):
                total = dh[i] if out_grad is None else dz[i] if sum_grad is None else dz[i] + dh[i]
                total = total if index is None else total * tl.where(place[1], choice[1], 0.0)
                _store(stream_grad, blocks[i], total)
                _store(branch_grad, blocks[i], total if gate is None else total * g[i])
                normed = z[i] if weight is None else z[i] * weights[i]
                of_gate += (total * x[i],)
                of_bias += (dy[i] if scale is None else dy[i] * m[i],)
                of_weight += (of_bias[i] * z[i],)
                of_scale += (dy[i] * (normed if bias is None else normed + biases[i]),)
                _store(gate_grad, blocks[i], of_gate[i])
                _store(scale_grad, blocks[i], of_scale[i])
                _store(shift_grad, blocks[i], dy[i])
            gate_sums = _add(gate_sums, of_gate, _position(d, "gate"))
            weight_sums = _add(weight_sums, of_weight, _position(d, "weight"))
            bias_sums = _add(bias_sums, of_bias, _position(d, "bias"))
            scale_sums = _add(scale_sums, of_scale, _position(d, "scale"))
            shift_sums = _add(shift_sums, dy, _position(d, "shift"))

    _store_sums(sums, gate_sums, program, first, _position(d, "gate"), tiling)
    _store_sums(sums, weight_sums, program, first, _position(d, "weight"), tiling)
    _store_sums(sums, bias_sums, program, first, _position(d, "bias"), tiling)
    _store_sums(sums, scale_sums, program, first, _position(d, "scale"), tiling)
    _store_sums(sums, shift_sums, program, first, _position(d, "shift"), tiling)


@triton.jit
def _place(origin: "tuple[tensor, ...]", passed: tensor, live: tensor, tiling: "BackwardTiling") -> "Place":
    rows = origin[0] + passed
    return ((rows % tiling.inner, rows // tiling.inner) if tiling.inner > 1 else (rows,)) + origin[1:], live


@triton.jit
def _piece(place: "Place", first: tensor, i: tl.constexpr, tiling: "BackwardTiling") -> "Block":
    ragged: tl.constexpr = i == tiling.pieces - 1 and tiling.width % tiling.size != 0
    return block_at(place, first + i * tiling.size, tiling.size, tiling.width, ragged)


@triton.jit
def _plus(
    values: tensor, table: "View | None", term: "View | None", block: "Block",
    d: "Derivative", name: tl.constexpr, steady: tl.constexpr,
) -> tensor:  # fmt: skip
    """Add the halves of a (table, temb) pair: the loop-invariant ones if `steady`, and otherwise the rest."""
    if table is not None and _is_steady(d, name) == steady:
        values += load_wide(table, block)
    if term is not None and _is_steady(d, name + "_term") == steady:
        values += load_wide(term, block)
    return values


@triton.jit
def _through_norm(
    h: "Pieces", dz: "Pieces", blocks: "Pieces", live: tensor, eps: tensor, d: "Derivative", tiling: "BackwardTiling"
) -> "tuple[Pieces, Pieces]":
    """The normalised rows z, and the gradient of h from that of z. Both are zero outside the mask."""
    z, dh = h, dz
    if d.kind is not None:
        if d.kind == "layer":
            mean, drift = _means(h, dz, tiling)
            centred = ()  # type: Pieces
            for i in tl.static_range(len(h)):
                if i == len(h) - 1 and tiling.width % tiling.size != 0:
                    centred += (tl.where(blocks[i][2], h[i] - mean, 0.0),)
                else:
                    centred += (h[i] - mean,)
            h, dz = centred, [piece - drift for piece in dz]
        squares, products = h[0] * h[0], h[0] * dz[0]
        for i in tl.static_range(1, len(h)):
            squares, products = tl.fma(h[i], h[i], squares), tl.fma(h[i], dz[i], products)
        variance, covariance = _means((squares,), (products,), tiling)
        rstd = tl.where(live, rsqrt(variance + eps), 0.0)
        slope = tl.broadcast_to(covariance * rstd * -1.0, squares.shape)
        z, dh = [piece * rstd for piece in h], ()
        for i in tl.static_range(len(h)):
            dh += (tl.fma(z[i], slope, dz[i]) * rstd,)
    return z, dh


@triton.jit
def _means(a: "Pieces", b: "Pieces", tiling: "BackwardTiling") -> "tuple[tensor, tensor]":
    """The row means of a and of b, in one reduction, so that the warps synchronise only once."""
    first, second = a[0], b[0]
    for i in tl.static_range(1, len(a)):
        first, second = first + a[i], second + b[i]
    return tl.split(tl.sum(tl.join(first, second), 1, keep_dims=True) * (1.0 / tiling.width))


@triton.jit
def _store(view: "View | None", block: "Block", values: tensor) -> None:
    if view is not None:
        store(view, block, values)


@triton.jit
def _add(totals: "Pieces", terms: "Pieces", position: tl.constexpr) -> "Pieces":
    added = ()  # type: Pieces
    for i in tl.static_range(len(totals)):
        added += (totals[i] + terms[i] if position >= 0 else totals[i],)
    return added


@triton.jit
def _store_sums(
    sums: "View | None",
    totals: "Pieces",
    program: tensor,
    first: tensor,
    position: tl.constexpr,
    tiling: "BackwardTiling",
) -> None:
    if position >= 0:
        place = ((program, tl.full((), position, tl.int32)), tl.full((1, 1), 1, tl.int1))
        for i in tl.static_range(len(totals)):
            block = _piece(place, first, i, tiling)
            total = totals[i] if tiling.rows == 1 else tl.sum(totals[i], 0, keep_dims=True)
            tl.store(addresses(sums, block), total, block[2])
