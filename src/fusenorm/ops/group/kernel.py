"""GroupNorm's statistics, in PyTorch's order. docs/numerics.md spells it out.

Each lane runs Welford's recurrence over its elements of a group. A step cannot start before the last has ended, so its
latency sets the speed, and `moments_kernel` gives each lane a thread of its own.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import zeros
from ...kernels.orders import split_steps
from ...kernels.rounding import negate, rsqrt
from ...kernels.spec import View
from .spec import GroupOrder, LaneTiling

Moments = tuple[tensor, tensor, tensor]  # for each lane: the mean, the sum of squares about it, and the count
Source = tuple[tensor, tensor, tensor]  # for `_addresses`: a pointer, the program's first element, and the groups
_LONGEST_QUICK: tl.constexpr = tl.constexpr(2**18)  # steps
_LEAST_QUICK: tl.constexpr = tl.constexpr(27 << 24)  # twice the bits of 2^-100


@triton.jit
def moments_kernel(
    x: "View", moments: "View", count: tensor, groups: tensor, order: "GroupOrder", tiling: "LaneTiling"
) -> None:
    """x is dense, with `groups` to an item and `count` elements in each. `moments` is [all groups, 2, lanes]."""
    parts: tl.constexpr = order.lanes // tiling.taken
    group, lane = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * tiling.taken
    first = lane * order.vector
    if order.channels:
        source = (x.pointer + group // groups * groups * count + group % groups * order.channels, first, groups)
    else:
        source = (x.pointer + group * count + first, first, groups)
    loads = tl.minimum(count // order.lanes, _LONGEST_QUICK).to(tl.int32) // tiling.depth
    mean, squares, sound = _quick_steps(source, loads, order, tiling)
    mean, squares, done = tl.where(sound, mean, 0.0), tl.where(sound, squares, 0.0), tl.where(sound, loads, 0)
    mean, squares = _last_steps(mean, squares, source, done * tiling.depth, count - first, order, tiling)
    at = moments.pointer + group * (2 * order.lanes) + lane + tl.arange(0, tiling.taken)[None, :]
    tl.store(at, mean)
    tl.store(at + order.lanes, squares)


@triton.jit
def _quick_steps(
    source: "Source", loads: tensor, order: "GroupOrder", tiling: "LaneTiling"
) -> "tuple[tensor, tensor, tensor]":
    """The first steps, with delta / n as an approximate product and one correction.

    That is the correctly rounded quotient up to `_LONGEST_QUICK`, unless it is subnormal. The third result is false if
    a delta was small enough for that, and the steps must then be made again.
    """
    mean, squares = zeros(1, tiling.taken), zeros(1, tiling.taken)
    least = tl.full(mean.shape, 2**32 - 1, tl.uint32)  # of twice the bits of a delta less one, which leaves out zeros
    for i in tl.range(loads, num_stages=tiling.prefetch):
        seen = i * tiling.depth
        at = _addresses(source, seen * order.lanes, _offsets(tiling.depth, order, tiling), order)
        steps = _steps_of(tl.load(at), order, tiling)
        before = tl.full(mean.shape, seen, tl.int32).to(tl.float32)
        for j in tl.static_range(len(steps)):
            value, n = steps[j].to(tl.float32), before + (j + 1)
            delta, reciprocal = value - mean, tl.rsqrt(n * n)  # one instruction, where a division checks its range
            quotient = delta * reciprocal
            mean += tl.fma(tl.fma(quotient, negate(n), delta), reciprocal, quotient)
            squares = tl.fma(delta, value - mean, squares)
            least = tl.minimum(least, delta.to(tl.uint32, bitcast=True) * 2 - 1)
    return mean, squares, tl.min(least) >= _LEAST_QUICK


@triton.jit
def _last_steps(
    mean: tensor, squares: tensor, source: "Source", done: tensor, end: tensor,
    order: "GroupOrder", tiling: "LaneTiling",
) -> "tuple[tensor, tensor]":  # fmt: skip
    """The steps after the first `done`, with a true division. `end` counts from the program's first element."""
    depth: tl.constexpr = max(4, order.vector)
    span: tl.constexpr = depth * order.lanes
    lane = tl.arange(0, tiling.taken)[None, :]
    for i in tl.range(done // depth, tl.cdiv(end.to(tl.int64), span).to(tl.int32), num_stages=tiling.prefetch):
        passed = tl.cast(i, tl.int64) * span
        left, at = tl.minimum(end - passed, span).to(tl.int32), _offsets(depth, order, tiling)
        steps = _steps_of(tl.load(_addresses(source, passed, at, order), at < left, 0.0), order, tiling)
        for j in tl.static_range(depth):
            value, live = steps[j].to(tl.float32), (lane + j // order.vector * order.lanes) * order.vector < left
            delta = tl.where(live, value - mean, 1.0)
            new = mean + tl.div_rn(delta, tl.full(mean.shape, depth * i + j + 1, tl.int32).to(tl.float32))
            mean, squares = tl.where(live, new, mean), tl.where(live, tl.fma(delta, value - new, squares), squares)
    return mean, squares


@triton.jit
def _offsets(depth: tl.constexpr, order: "GroupOrder", tiling: "LaneTiling") -> tensor:
    """The elements of a program's lanes in `depth` steps, in rising order and counted from the first."""
    run: tl.constexpr = tiling.taken * order.vector
    at = tl.arange(0, depth * tiling.taken)[None, :]
    return at // run * (order.lanes * order.vector) + at % run


@triton.jit
def _addresses(source: "Source", passed: tensor, offsets: tensor, order: "GroupOrder") -> tensor:
    """Of the elements `passed + offsets` after the program's first. The pointer is to that one, or to the group."""
    pointer, first, groups = source
    if order.channels:
        element = first + passed + offsets
        pixel = (element // order.channels).to(tl.int64)
        addresses = pointer + pixel * groups * order.channels + element % order.channels
    else:
        addresses = pointer + passed + offsets
    return addresses


@triton.jit
def _steps_of(values: tensor, order: "GroupOrder", tiling: "LaneTiling") -> "tuple[tensor, ...]":
    """What was loaded at `_offsets`, as one value of each lane for each step."""
    if order.vector > 1:
        vectors = tl.reshape(values, (values.shape[1] // tiling.taken // order.vector, tiling.taken, order.vector))
        values = tl.reshape(tl.permute(vectors, (0, 2, 1)), values.shape)
    return split_steps(values, tiling.taken)


@triton.jit
def coefficients_kernel(
    x: "View", moments: "View", weight: "View | None", bias: "View | None", a: "View", b: "View",
    count: tensor, groups: tensor, channels: tensor, eps: tensor, rounded: tensor, fused: tensor,
    standardises: tl.constexpr, order: "GroupOrder",
) -> None:  # fmt: skip
    """Merge a group's lanes, and give each of its `channels` the a and b of y = fma(a, x, b).

    If it `standardises`, they are those of y = (x - a) * b. Only x's dtype is read.
    """
    lanes: tl.constexpr = order.lanes
    group, lane = tl.program_id(0).to(tl.int64), tl.arange(0, lanes)
    at = moments.pointer + group * (2 * lanes)
    if order.serial:
        state = _moments_of(at, lane * 0, count, order)
        for other in range(1, lanes):
            state = _merge(state, _moments_of(at, lane * 0 + other, count, order))
    else:
        state = _moments_of(at, lane, count, order)
        for level in tl.static_range(5):
            state = _merge_pairs(state, 16 >> level)
        for level in tl.static_range(4 if lanes > 32 else 0):
            state = _merge_pairs(state, 256 >> level)
    mean, rstd = state[0], rsqrt(tl.div_rn(state[1], state[2]) + eps)
    dtype: tl.constexpr = x.pointer.dtype.element_ty
    mean = tl.where(rounded != 0, mean.to(dtype).to(tl.float32), mean)
    rstd = tl.where(rounded != 0, rstd.to(dtype).to(tl.float32), rstd)

    for start in range(0, channels, lanes):
        own = start + lane
        live, channel = own < channels, group % groups * channels + own
        if standardises:
            first, second = mean, rstd
        else:
            first, beta = rstd, tl.zeros_like(rstd)
            if weight is not None:
                first = rstd * tl.load(weight.pointer + channel * weight.strides.column, live).to(tl.float32)
            if bias is not None:
                beta = tl.load(bias.pointer + channel * bias.strides.column, live).to(tl.float32)
            second = tl.where(fused != 0, tl.fma(negate(first), mean, beta), beta - first * mean)
        tl.store(a.pointer + group * channels + own, first, live)
        tl.store(b.pointer + group * channels + own, second, live)


@triton.jit
def _moments_of(at: tensor, lane: tensor, count: tensor, order: "GroupOrder") -> "Moments":
    vectors = count // order.vector
    seen = (vectors // order.lanes + (lane < vectors % order.lanes)) * order.vector
    return tl.load(at + lane), tl.load(at + lane + order.lanes), seen.to(tl.float32)


@triton.jit
def _merge_pairs(state: "Moments", distance: tl.constexpr) -> "Moments":
    """Merge each two lanes that lie this far apart. Both get the result, so in the end every lane has the group's."""
    means, squares, counts = _pairs(state[0], distance), _pairs(state[1], distance), _pairs(state[2], distance)
    return _merge((means[0], squares[0], counts[0]), (means[1], squares[1], counts[1]))


@triton.jit
def _merge(lower: "Moments", upper: "Moments") -> "Moments":
    mean_a, squares_a, count_a = lower
    mean_b, squares_b, count_b = upper
    delta, count = mean_b - mean_a, count_a + count_b
    share = tl.div_rn(count_b, count)
    mean, squares = tl.fma(delta, share, mean_a), tl.fma(delta * delta * count_a, share, squares_a + squares_b)
    return tl.where(count_b == 0, mean_a, mean), tl.where(count_b == 0, squares_a, squares), count


@triton.jit
def _pairs(values: tensor, distance: tl.constexpr) -> "tuple[tensor, tensor]":
    """For each lane, the lower and the upper value of its pair. An integer sum fetches the other with one shuffle."""
    bits = tl.reshape(values.to(tl.int32, bitcast=True), (values.shape[0] // distance // 2, 2, distance))
    other = tl.reshape(tl.sum(bits, 1, keep_dims=True) - bits, values.shape).to(tl.float32, bitcast=True)
    upper = tl.arange(0, values.shape[0]) & distance != 0
    return tl.where(upper, other, values), tl.where(upper, values, other)
