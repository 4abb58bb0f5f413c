"""The kernels of the loss. docs/numerics.md spells out PyTorch's order."""

import triton
import triton.language as tl
from triton.language import tensor
from triton.language.extra import libdevice

from ...kernels import orders
from ...kernels.spec import View
from . import spec

LANES = tl.constexpr(1024)  # PyTorch's threads for one row
STEP = tl.constexpr(spec.STEP)


@triton.jit
def loss_kernel(
    x: "View", target: "View", picked: "View", statistics: "View", out: "View", width: tl.constexpr
) -> None:
    """A program takes a row. It reads that twice, the second time mostly from the cache."""
    row = tl.program_id(0).to(tl.int64)
    logits, columns = x.pointer + row * width, tl.arange(0, STEP)[None, :]
    tops = tl.full((1, STEP), -3.4028234663852886e38, tl.float32)
    for start in range(0, width, STEP):
        live = start + columns < width
        values = tl.load(logits + start + columns, live, float("-inf"), eviction_policy="evict_last")
        tl.store(out.pointer + row * width + start + columns, values, live, eviction_policy="evict_first")
        tops = tl.maximum(tops, values.to(tl.float32))
    top = tl.max(tops)

    # PyTorch's row is in fp32. If that does not begin on a multiple of four, its first step has one column to a lane.
    lanes, totals, begin = tl.arange(0, LANES)[None, :], tl.zeros((1, LANES), tl.float32), 0
    if width % 4 != 0:
        shift = (row * width % 4).to(tl.int32)
        totals += _part(logits + lanes - shift, (shift > 0) & (lanes >= shift), top)
        begin = tl.where(shift > 0, LANES - shift, 0)
    steps = (width - begin) // STEP
    for step in range(steps):
        values = tl.load(logits + begin + step * STEP + columns, eviction_policy="evict_first")
        quad = orders.quads(libdevice.exp(values.to(tl.float32) - top))
        for k in tl.static_range(4):
            totals += quad[k]
    for k in tl.static_range(STEP // LANES):
        rest = begin + steps * STEP + k * LANES + lanes
        totals += _part(logits + rest, rest < width, top)
    log_total = libdevice.log(tl.reshape(orders.halve(orders.halve(totals, LANES // 32), 1), (1,)))

    wanted, first = tl.load(target.pointer + row), tl.arange(0, 1)
    is_class = (wanted >= 0) & (wanted < width)
    own = tl.load(logits + wanted, is_class, 0.0).to(tl.float32)
    tl.store(picked.pointer + row + first, tl.where(is_class, (own - top) - log_total, 0.0))
    tl.store(statistics.pointer + 2 * row, top)
    tl.store(statistics.pointer + 2 * row + 1 + first, log_total)


@triton.jit
def _part(addresses: tensor, live: tensor, top: tensor) -> tensor:
    return libdevice.exp(tl.load(addresses, live, float("-inf")).to(tl.float32) - top)


@triton.jit
def loss_backward_kernel(
    x: "View", target: "View", gradient: "View", statistics: "View", out: "View", width: tl.constexpr
) -> None:
    """A row of `nll_loss`'s gradient is zero but at the target. So its sum is that one value, in any order."""
    pieces: tl.constexpr = (width + STEP - 1) // STEP
    row = (tl.program_id(0) // pieces).to(tl.int64)
    columns = tl.program_id(0) % pieces * STEP + tl.arange(0, STEP)
    top, log_total = tl.load(statistics.pointer + 2 * row), tl.load(statistics.pointer + 2 * row + 1)
    own = tl.load(gradient.pointer + row)
    values = tl.load(x.pointer + row * width + columns, columns < width)
    share = libdevice.exp((values.to(tl.float32) - top) - log_total)
    given = tl.where(columns == tl.load(target.pointer + row), own, 0.0)
    result = tl.fma(share, tl.broadcast_to((own + 0.0) * -1.0, share.shape), given)
    tl.store(out.pointer + row * width + columns, result.to(values.dtype), columns < width)
