"""PyTorch's summation orders, each written once. docs/numerics.md spells them out.

For a norm: `begin`, `absorb` for each piece of the row from left to right, then `conclude`. The state is (mean, total)
for each of PyTorch's per-thread accumulators, and only LayerNorm uses the mean. A lane is one of PyTorch's threads.
For weight norm: `absorb_products` for each piece, then `halve`.
"""

import triton
import triton.language as tl
from triton.language import tensor

from .spec import Order

State = tuple[tensor, tensor]


@triton.jit
def begin(rows: tl.constexpr, order: "Order") -> "State":
    chains: tl.constexpr = order.step if order.kind == "rms_unfused" else order.lanes
    return tl.zeros((rows, chains), tl.float32), tl.zeros((rows, chains), tl.float32)


@triton.jit
def absorb(state: "State", values: tensor, start: tensor, ragged: tl.constexpr, order: "Order") -> "State":
    """Accumulate the columns from `start` on. Their number is a multiple of `order.step`."""
    mean, total = state
    size: tl.constexpr = values.shape[1]
    step: tl.constexpr = order.step
    if ragged:
        values = tl.where(start + tl.arange(0, size)[None, :] < order.width, values, tl.zeros_like(values))
    steps = split_steps(values, step)
    for j in tl.static_range(size // step):
        x = steps[j].to(tl.float32)
        if order.kind == "rms_unfused":
            total += x * x
        else:
            quad = quads(x)
            if order.kind == "rms":
                for k in tl.static_range(4):
                    total = tl.fma(quad[k], quad[k], total)
            else:
                mean, total = _welford(mean, total, quad, start + j * step, ragged, order)
    return mean, total


@triton.jit
def conclude(state: "State", order: "Order") -> "State":
    """The row's mean, and its sum of squares (about the mean, for LayerNorm). Both are [rows]."""
    mean, total = state
    rows: tl.constexpr = total.shape[0]
    if order.kind == "layer":
        for level in tl.static_range(len(order.merges)):
            mean, total = _merge(mean, total, order, level)
    else:
        if order.kind == "rms_unfused":
            if order.strided:
                chains = tl.permute(tl.reshape(total, (rows, order.step // order.lanes, order.lanes)), (0, 2, 1))
            else:
                chains = tl.reshape(total, (rows, order.lanes, order.step // order.lanes))
            sums = _unstack(chains)
            total = sums[0]
            for k in tl.static_range(1, len(sums)):
                total += sums[k]
        total = halve(halve(total, order.lanes // order.group), 1)
        mean = tl.zeros_like(total)
    return tl.reshape(mean, (rows,)), tl.reshape(total, (rows,))


@triton.jit
def absorb_products(total: tensor, a: tensor, b: "tensor | None") -> tensor:
    """Each lane adds a * b, or a * a, for its columns in turn. Columns past the end must be zero."""
    left = split_steps(a, total.shape[1])
    right = left if b is None else split_steps(b, total.shape[1])
    for j in tl.static_range(len(left)):
        total = tl.fma(left[j].to(tl.float32), right[j].to(tl.float32), total)
    return total


@triton.jit
def split_steps(values: tensor, step: tl.constexpr) -> "tuple[tensor, ...]":
    """[rows, n * step] as n tensors of [rows, step]."""
    count: tl.constexpr = values.shape[1] // step
    if count == 1:
        steps = (values,)  # type: tuple[tensor, ...]
    else:
        steps = _unstack(tl.permute(tl.reshape(values, (values.shape[0], count, step)), (0, 2, 1)))
    return steps


@triton.jit
def _unstack(values: tensor) -> "tuple[tensor, ...]":
    """[rows, lanes, n] as n tensors of [rows, lanes]."""
    rows: tl.constexpr = values.shape[0]
    lanes: tl.constexpr = values.shape[1]
    n: tl.constexpr = values.shape[2]
    parts = ()  # type: tuple[tensor, ...]
    if n == 1:
        parts += (tl.reshape(values, (rows, lanes)),)
    elif n == 2:
        parts += tl.split(values)
    else:
        even, odd = tl.split(tl.reshape(values, (rows, lanes, n // 2, 2)))
        evens, odds = _unstack(even), _unstack(odd)
        for i in tl.static_range(n // 2):
            parts += (evens[i], odds[i])
    return parts


@triton.jit
def halve(values: tensor, groups: tl.constexpr) -> tensor:
    """Tree-reduce each of `groups` runs. `tl.sum` only ever sees two entries, so the layout cannot change the order."""
    rows: tl.constexpr = values.shape[0]
    half: tl.constexpr = values.shape[1] // groups // 2
    if half > 0:
        folded = tl.sum(tl.reshape(values, (rows, groups, 2, half)), 2)
        values = halve(tl.reshape(folded, (rows, groups * half)), groups)
    return values


@triton.jit
def _welford(
    mean: tensor, total: tensor, quad: "tuple[tensor, ...]", start: tensor, ragged: tl.constexpr, order: "Order"
) -> "State":
    """Welford's update, for each lane's next four values."""
    seen = start // order.lanes
    new_mean, new_total = mean, total
    for k in tl.static_range(4):
        share = tl.div_rn(1.0, tl.cast(seen + (k + 1), tl.float32))
        delta = quad[k] - new_mean
        new_mean = tl.fma(delta, tl.full(mean.shape, share, tl.float32), new_mean)
        new_total = tl.fma(delta, quad[k] - new_mean, new_total)
    if ragged:
        live = start + 4 * tl.arange(0, order.lanes)[None, :] < order.width
        new_mean, new_total = tl.where(live, new_mean, mean), tl.where(live, new_total, total)
    return new_mean, new_total


@triton.jit
def _merge(mean: tensor, total: tensor, order: "Order", level: tl.constexpr) -> "State":
    merge: tl.constexpr = order.merges[level]
    rows: tl.constexpr = mean.shape[0]
    results: tl.constexpr = merge.groups * merge.half
    if merge.alone:
        low, high = mean, tl.zeros_like(mean)
    else:
        # Integer sums pick one of two neighbours with a shuffle, which is faster than a permute and a split.
        bits = tl.reshape(mean.to(tl.int32, bitcast=True), (rows, merge.groups, 2, merge.half))
        upper = tl.arange(0, 2)[None, None, :, None] == 1
        low = tl.reshape(tl.sum(tl.where(upper, 0, bits), 2), (rows, results)).to(tl.float32, bitcast=True)
        high = tl.reshape(tl.sum(tl.where(upper, bits, 0), 2), (rows, results)).to(tl.float32, bitcast=True)
        total = tl.reshape(tl.sum(tl.reshape(total, (rows, merge.groups, 2, merge.half)), 2), (rows, results))
    low_share, high_share, high_count = merge.weights[0][1], merge.weights[0][2], merge.weights[0][3]
    for run in tl.static_range(1, len(merge.weights)):  # they differ only where the last step is ragged
        reached = tl.arange(0, results)[None, :] >= merge.weights[run][0]
        low_share = tl.where(reached, merge.weights[run][1], low_share)
        high_share = tl.where(reached, merge.weights[run][2], high_share)
        high_count = tl.where(reached, merge.weights[run][3], high_count)
    delta = low - high
    if order.merged_mean == "weighted":
        mean = tl.fma(high_share, high, low_share * low)
    else:
        mean = tl.where(high_count != 0, tl.fma(delta, low_share, high), low)
    return mean, tl.fma(low_share, high_count * (delta * delta), total)


@triton.jit
def quads(values: tensor) -> "tuple[tensor, ...]":
    """[rows, 4 * lanes] as each lane's four neighbours, in order."""
    return _unstack(tl.reshape(values, (values.shape[0], values.shape[1] // 4, 4)))
