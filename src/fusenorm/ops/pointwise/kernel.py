"""The pointwise kernel, and the sum and the epilogue that it shares with the channel norm's kernel.

A block's rows are pixels and its columns are channels. Triton coalesces each load and store by the operand's own
strides, and moves the tile through shared memory where two layouts meet.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import tensor
from triton.language.extra import libdevice

from ...kernels.memory import Block, block_at, fence, load, locate, store
from ...kernels.rounding import add, fma, mul, negate, widen
from ...kernels.spec import Grid, View
from .spec import Epilogue, PixelTiling

Terms = tuple[View | None, ...]


@triton.jit
def pointwise_kernel(
    x: "View", x_bias: "View | None", residual: "View | None", residual_bias: "View | None", out: "View",
    term0: "View | None", term1: "View | None", term2: "View | None", term3: "View | None",
    grid: "Grid", numbers: "tuple[tensor, ...]", epilogue: "Epilogue", tiling: "PixelTiling",
) -> None:  # fmt: skip
    splits: tl.constexpr = (tiling.channels + tiling.columns - 1) // tiling.columns
    place = locate(tl.program_id(0) // splits, grid, tiling)
    ragged: tl.constexpr = tiling.channels % tiling.columns != 0
    block = block_at(place, tl.program_id(0) % splits * tiling.columns, tiling.columns, tiling.channels, ragged)
    h = load_sum(x, x_bias, residual, residual_bias, block, tiling.channels)
    y = finish(h, (term0, term1, term2, term3), numbers, block, tiling.channels, epilogue)
    fence()
    store(out, block, y)


@triton.jit
def load_sum(
    x: "View", x_bias: "View | None", residual: "View | None", residual_bias: "View | None",
    block: "Block", channels: tl.constexpr,
) -> tensor:  # fmt: skip
    """(x + x_bias) + (residual + residual_bias)"""
    h = load(x, block)
    other = None if residual is None else _load_broadcast(residual, block, channels)
    if x_bias is not None:
        h = add(h, _load_broadcast(x_bias, block, channels))
    if residual_bias is not None:
        other = add(other, _load_broadcast(residual_bias, block, channels))
    return h if other is None else add(h, other)


@triton.jit
def finish(
    y: tensor,
    terms: "Terms",
    numbers: "tuple[tensor, ...]",
    block: "Block",
    channels: tl.constexpr,
    epilogue: "Epilogue",
) -> tensor:
    for i in tl.static_range(len(epilogue.steps)):
        y = _step(y, terms, numbers, block, channels, epilogue, i).to(y.dtype)
    return y


@triton.jit
def _step(
    y: tensor, terms: "Terms", numbers: "tuple[tensor, ...]", block: "Block", channels: tl.constexpr,
    epilogue: "Epilogue", i: tl.constexpr,
) -> tensor:  # fmt: skip
    step: tl.constexpr = epilogue.steps[i]
    wide = widen(y)  # after a plain cast, the compiler rounds values one at a time, and not in pairs
    if step.kind == "silu":
        result = tl.div_rn(wide, 1.0 + libdevice.exp(negate(wide)))
    elif step.kind == "quick silu":
        result = _quick_silu(wide)
    elif step.number >= 0:  # PyTorch keeps a Python number in fp32
        result = wide * numbers[step.number] if step.kind == "mul" else wide + numbers[step.number]
    else:
        a = tl.broadcast_to(_load_broadcast(terms[step.term], block, channels), y.shape)
        if step.kind == "add":
            result = add(y, a)
        elif step.kind == "mul":
            result = mul(y, a)
        elif step.kind == "div":
            result = tl.div_rn(wide, a.to(tl.float32))
        else:
            b = tl.broadcast_to(_load_broadcast(terms[step.term + 1], block, channels), y.shape)
            result = fma(a, wide, b) if step.kind == "fma" else (wide - a) * b
    return result


@triton.jit
def _quick_silu(x: tensor) -> tensor:
    """SiLU by the GPU's approximate instructions, in a third of the time.

    It is used only where the self-check finds that it rounds to PyTorch's result for every 16-bit input. Both sides of
    the division are quartered, or the reciprocal of the largest denominators would be flushed to zero.
    """
    quarter = tl.full(x.shape, 0.25, tl.float32)
    denominator = tl.fma(tl.exp2(x * -1.4426950408889634), quarter, quarter)
    return x * 0.25 * libdevice.fast_dividef(tl.full(x.shape, 1.0, tl.float32), denominator)


@triton.constexpr_function
def _is_zero(stride: Any) -> bool:
    return isinstance(stride, int) and stride == 0


@triton.jit
def _load_broadcast(view: "View", block: "Block", channels: tl.constexpr) -> tensor:
    """An operand that is the same for all of a block's pixels is loaded as one row, which each thread reads from L1.

    Triton would spread a row of more than 64 through shared memory, so that is loaded at the block's shape.
    """
    coordinates, columns, _ = block
    if _is_zero(view.strides.leading[0]) and columns.shape[1] <= 64:
        values = load(view, ((tl.zeros((1, 1), tl.int32),) + coordinates[1:], columns, columns < channels))
    else:
        values = load(view, block)
    return values
