"""What the kernels that `source` writes can call. Each is defined in a copy of this module's namespace."""

import linecache
from typing import Any

import triton
import triton.language as tl
from triton.language import tensor
from triton.language.extra import libdevice  # noqa: F401

from ...kernels import orders
from ...kernels.memory import Block, along_rows, block_at, load, locate, store  # noqa: F401
from ...kernels.rounding import rsqrt, widen  # noqa: F401
from ...kernels.spec import Order
from ...kernels.stream import as_column


def define(name: str, source: str) -> Any:
    """Triton reads a function's source through `linecache`."""
    file, namespace = f"<fusenorm {hash(source):x}>", dict(globals())
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


@triton.jit
def filled(values: tensor, block: "Block") -> tensor:
    """Broadcast to the block's shape."""
    return tl.broadcast_to(values, block[2].shape)


@triton.jit
def sides(values: tensor, run: tl.constexpr) -> "tuple[tensor, tensor]":
    """The columns of the even runs, and those of the odd ones."""
    rows: tl.constexpr = values.shape[0]
    half: tl.constexpr = values.shape[1] // 2
    if run == 1:
        first, second = tl.split(tl.reshape(values, (rows, half, 2)))
    else:
        first, second = tl.split(tl.permute(tl.reshape(values, (rows, half // run, 2, run)), (0, 1, 3, 2)))
        first, second = tl.reshape(first, (rows, half)), tl.reshape(second, (rows, half))
    return first, second


@triton.jit
def joined(first: tensor, second: tensor, run: tl.constexpr) -> tensor:
    """The inverse of `sides`."""
    rows: tl.constexpr = first.shape[0]
    half: tl.constexpr = first.shape[1]
    both = tl.join(first, second)
    if run > 1:
        both = tl.permute(tl.reshape(both, (rows, half // run, run, 2)), (0, 1, 3, 2))
    return tl.reshape(both, (rows, 2 * half))


@triton.jit
def side_by_side(left: tensor, right: tensor) -> tensor:
    """Two pieces as one of twice the size. No value leaves its thread."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def absorb_terms(state: "orders.State", terms: tensor, order: "Order") -> "orders.State":
    """`orders.absorb` for a plain sum in the order of `mean`. Columns past the end must be zero."""
    total, steps = state[1], orders.split_steps(terms, order.step)
    for j in tl.static_range(len(steps)):
        total += steps[j]
    return state[0], total


@triton.jit
def total_of(state: "orders.State", order: "Order") -> tensor:
    return as_column(orders.conclude(state, order)[1])


@triton.jit
def moments(state: "orders.State", eps: tl.constexpr, order: "Order") -> "tuple[tensor, tensor]":
    """The mean and the reciprocal standard deviation of one of PyTorch's fused norms."""
    mean, total = orders.conclude(state, order)
    variance = tl.div_rn(total, tl.full(total.shape, order.width, tl.float32))
    return as_column(mean), as_column(rsqrt(variance + eps))


@triton.jit
def greatest(values: tensor) -> tensor:
    """The maximum of each row. A NaN may be passed over."""
    return as_column(tl.max(values, 1))


@triton.jit
def order_key(part: tensor) -> tensor:
    """It orders values that are not negative as they are, but for zero, which comes last."""
    return part.to(tl.uint32, bitcast=True) - 1


@triton.jit
def is_tiny(key: tensor) -> tensor:
    """Whether the value with this `order_key` lies between 0 and 2^-80."""
    return key < (127 - 80) << 23


@triton.jit
def share(part: tensor, total: tensor, reciprocal: tensor, may_be_tiny: tensor) -> tensor:
    """part / total, correctly rounded, for 0 <= part <= 1 <= total < 2^20. It takes a third of `div.rn`'s instructions.

    A tiny part is divided 2^64 higher, where nothing underflows. Coming down rounds a subnormal again, which is wrong
    only at a tie that the first rounding made.
    """
    total, reciprocal = tl.broadcast_to(total * -1.0, part.shape), tl.broadcast_to(reciprocal, part.shape)
    if may_be_tiny:
        raised = part * 2.0**64
        high = _quotient(raised, total, reciprocal)
        result = high * 2.0**-64
        lost = tl.fma(result, tl.full(part.shape, -(2.0**64), tl.float32), high)
        is_false_tie = (tl.abs(lost) == 2.0**-86) & (tl.fma(high, total, raised) * (lost * 2.0**86) > 0)
        result = tl.where(is_false_tie, tl.fma(lost, tl.full(part.shape, 2.0**-63, tl.float32), result), result)
    else:
        result = _quotient(part, total, reciprocal)
    return result


@triton.jit
def _quotient(x: tensor, minus_divisor: tensor, reciprocal: tensor) -> tensor:
    """A product with the correctly rounded reciprocal, corrected once by its exact remainder."""
    rough = x * reciprocal
    return tl.fma(tl.fma(rough, minus_divisor, x), reciprocal, rough)


@triton.jit
def largest(magnitudes: tensor) -> tensor:
    """The maximum of each row, as bits. Those of fp32 magnitudes are in the same order, with NaN the greatest."""
    return as_column(tl.max(magnitudes.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))


@triton.jit
def absorb_scaled(state: "orders.State", terms: tensor, scale: tensor, order: "Order") -> "orders.State":
    """`orders.absorb` for a sum of scale * term in the order of the fused norms. Columns past the end must be zero."""
    total, steps = state[1], orders.split_steps(terms, order.step)
    for j in tl.static_range(len(steps)):
        quad = orders.quads(steps[j])
        for k in tl.static_range(4):
            total = tl.fma(tl.broadcast_to(scale, total.shape), quad[k], total)
    return state[0], total
