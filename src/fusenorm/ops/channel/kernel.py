"""The channel norm's kernel: a sum, its norm over the channels, and an epilogue. Rows are pixels."""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels import orders
from ...kernels.memory import Block, Place, block_at, fence, load, locate, store
from ...kernels.rounding import negate, rsqrt
from ...kernels.spec import Grid, View
from ...kernels.stream import Pieces, as_column
from ..pointwise.kernel import finish, load_sum
from ..pointwise.spec import Epilogue
from .spec import ChannelTiling

Divisor = tuple[tensor, tensor, tensor, tensor]


@triton.jit
def channel_norm_kernel(
    x: "View", x_bias: "View | None", residual: "View | None", residual_bias: "View | None",
    out: "View", sum_out: "View | None", term0: "View | None", term1: "View | None",
    grid: "Grid", eps: tensor, factor: tensor, numbers: "tuple[tensor, ...]",
    kind: tl.constexpr, quick: tl.constexpr, epilogue: "Epilogue", tiling: "ChannelTiling",
) -> None:  # fmt: skip
    """`factor` is what PyTorch's `mean` multiplies by in place of dividing. `quick` allows `_divide`."""
    channels: tl.constexpr = tiling.runs * tiling.order.width
    blocks = _blocks(locate(tl.program_id(0), grid, tiling), tiling)
    held = ()  # type: Pieces
    for i in tl.static_range(len(blocks)):
        held += (load_sum(x, x_bias, residual, residual_bias, blocks[i], channels),)
    fence()
    if sum_out is not None:
        for i in tl.static_range(len(blocks)):
            store(sum_out, blocks[i], held[i])

    dtype: tl.constexpr = held[0].dtype
    l2: tl.constexpr = kind == "l2" or kind == "l2_rounded"
    total = _total(held, "fused square" if l2 else "square" if kind == "rms" else "rounded square", tiling)
    if l2:
        root = tl.sqrt_rn(total)
        statistic = tl.where(root < eps, eps, root)
        if kind == "l2_rounded":  # rounding keeps the order of two values, so it may follow the clamp
            statistic = statistic.to(dtype).to(tl.float32)
    elif kind == "rms":
        statistic = rsqrt(total * factor + eps)
    else:
        variance = ((total * factor).to(dtype).to(tl.float32) + eps).to(dtype)
        statistic = tl.sqrt_rn(variance.to(tl.float32)).to(dtype).to(tl.float32)

    divisor = _divisor(statistic) if quick else None
    for i in tl.static_range(len(blocks)):
        y = held[i].to(tl.float32)
        if kind == "rms":
            y *= statistic
        else:
            y = _divide(y, divisor) if quick else tl.div_rn(y, tl.broadcast_to(statistic, y.shape))
        store(out, blocks[i], finish(y.to(dtype), (term0, term1), numbers, blocks[i], channels, epilogue))


@triton.jit
def channel_sum_kernel(x: "View", out: "View", grid: "Grid", term: tl.constexpr, tiling: "ChannelTiling") -> None:
    """The sum alone, for the self-check."""
    place = locate(tl.program_id(0), grid, tiling)
    blocks, held = _blocks(place, tiling), ()  # type: tuple[Block, ...], Pieces
    for i in tl.static_range(len(blocks)):
        held += (load(x, blocks[i]),)
    store(out, block_at(place, 0, 1, 1, False), _total(held, term, tiling))


@triton.jit
def _divisor(n: tensor) -> "Divisor":
    """What `_divide` needs of n. The scale keeps the remainder of the smallest bf16 values from underflowing."""
    finite, reciprocal = n < 2.0**80, tl.div_rn(tl.full(n.shape, 1.0, tl.float32), n)
    scale = tl.where(finite, 2.0**40, 1.0)
    return reciprocal, tl.where(finite, n * scale, 1.0), negate(scale), reciprocal * -(2.0**-40)


@triton.jit
def _divide(x: tensor, divisor: "Divisor") -> tensor:
    """x / n in four instructions, for 16-bit x and n >= 2^-40.

    A product with the correctly rounded reciprocal, corrected once by its exact remainder, is the correctly rounded
    quotient. The signs are arranged to keep that of a zero.
    """
    reciprocal, scaled, negative_scale, correction = [tl.broadcast_to(t, x.shape) for t in divisor]
    quotient = x * reciprocal
    return tl.fma(tl.fma(quotient, scaled, x * negative_scale), correction, quotient)


@triton.jit
def _blocks(place: "Place", tiling: "ChannelTiling") -> "tuple[Block, ...]":
    blocks = ()  # type: tuple[Block, ...]
    runs: tl.constexpr = tiling.runs
    for run in tl.static_range(runs):
        for i in tl.static_range(len(tiling.pieces)):
            blocks += (_block(place, run * tiling.order.width, i, tiling),)
    return blocks


@triton.jit
def _block(place: "Place", first: tl.constexpr, i: tl.constexpr, tiling: "ChannelTiling") -> "Block":
    piece: tl.constexpr = tiling.pieces[i]
    return block_at(place, first + piece.start, piece.size, first + tiling.order.width, piece.ragged)


@triton.jit
def _total(held: "Pieces", term: tl.constexpr, tiling: "ChannelTiling") -> tensor:
    """Each row's sum in PyTorch's order, as [rows, 1]."""
    total = _total_of_run(held, 0, term, tiling)
    runs: tl.constexpr = tiling.runs
    for run in tl.static_range(1, runs):
        total += _total_of_run(held, run, term, tiling)
    return as_column(total)


@triton.jit
def _total_of_run(held: "Pieces", run: tl.constexpr, term: tl.constexpr, tiling: "ChannelTiling") -> tensor:
    order: tl.constexpr = tiling.order
    chains = orders.begin(tiling.rows, order)[1]
    for i in tl.static_range(len(tiling.pieces)):
        values = held[run * len(tiling.pieces) + i]
        if tiling.pieces[i].ragged:
            live = tiling.pieces[i].start + tl.arange(0, values.shape[1])[None, :] < order.width
            values = tl.where(live, values, tl.zeros_like(values))
        steps = orders.split_steps(values, order.step)
        for j in tl.static_range(len(steps)):
            value = steps[j].to(tl.float32)
            if term == "fused square":
                chains = tl.fma(value, value, chains)
            elif term == "rounded square":
                chains += (value * value).to(values.dtype).to(tl.float32)
            else:
                chains += value * value if term == "square" else value
    return orders.conclude((chains, chains), order)[1]
