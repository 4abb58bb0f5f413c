"""The rope kernel: an optional norm, then a rotation of the first 2P channels of each head.

The first coordinate is the head. A program takes a tile of one token's heads, or all of them if the norm
runs across heads.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import Block, Place, block_at, fence, load, locate, store, unzip
from ...kernels.powers import ceil_power
from ...kernels.rounding import add, fma, mul, negate, sub
from ...kernels.spec import Formula, Grid, RowTiling, View
from ...kernels.stream import Statistics, normalise, scan, statistics
from .kernel_axes import gather
from .spec import Rotation

Angles = tuple[tensor, tensor, tensor, tensor]  # cos and sin for the first channel of each pair, then for the second


_padded = triton.constexpr_function(ceil_power)


@triton.constexpr_function
def _rotates_held(rotation: Rotation, tiling: RowTiling) -> bool:
    """Whether the pieces in registers can be rotated as they are: whole, interleaved heads. If not, x is reloaded."""
    if not rotation.interleaved or tiling.streamed:
        return False
    if rotation.across_heads:
        return all(piece.size % rotation.head_size == 0 for piece in tiling.held)
    return len(tiling.held) == 1 and tiling.held[0].size == _padded(rotation.head_size)


@triton.jit
def rope_kernel(
    x: "View", cos: "View", sin: "View", weight: "View | None", bias: "View | None", out: "View",
    cos1: "View | None", sin1: "View | None", cos2: "View | None", sin2: "View | None",
    grid: "Grid", eps: tensor, factor: tensor, first_head: "tensor | None",
    formula: "Formula", rotation: "Rotation", tiling: "RowTiling",
) -> None:  # fmt: skip
    place = locate(tl.program_id(0), grid, tiling)
    size: tl.constexpr = _padded(rotation.head_size)
    held, state = scan(None, x, None, None, place, tl.full((), 0, tl.int32), None, formula, tiling)
    shared = _angles(cos, sin, _heads(place, 0, 1, rotation), rotation) if rotation.shared_tables else None
    fence()
    stats = None if formula.order is None else statistics(held, state, eps, factor, formula, tiling)

    if rotation.axes is not None:
        _rotate_by_axes(x, cos, sin, cos1, sin1, cos2, sin2, out, place, first_head, rotation)
    elif not rotation.across_heads:
        loaded = held[0] if _rotates_held(rotation, tiling) else None
        _rotate_heads(x, cos, sin, weight, bias, out, place, loaded, stats, shared, formula, rotation)
    elif _rotates_held(rotation, tiling):
        for i in tl.static_range(len(held)):
            heads = _heads(
                place, tl.full((), tiling.held[i].start // size, tl.int32), tiling.held[i].size // size, rotation
            )
            loaded = tl.reshape(held[i], (tiling.held[i].size // size, size))
            _rotate_heads(x, cos, sin, weight, bias, out, heads, loaded, stats, shared, formula, rotation)
    else:
        count: tl.constexpr = min(max(tiling.warps * 512 // size, 1), _padded(rotation.heads))
        for head in range(0, rotation.heads, count):
            heads = _heads(place, head, count, rotation)
            _rotate_heads(x, cos, sin, weight, bias, out, heads, None, stats, shared, formula, rotation)


@triton.jit
def _heads(place: "Place", first: tensor, count: tl.constexpr, rotation: "Rotation") -> "Place":
    """`count` heads of the same token."""
    heads = first + tl.arange(0, count)[:, None]
    return (heads,) + place[0][1:], heads < rotation.heads


@triton.jit
def _channels(place: "Place", start: tl.constexpr, count: tl.constexpr) -> "Block":
    return block_at(place, start, _padded(count), start + count, _padded(count) != count)


@triton.jit
def _angles(cos: "View", sin: "View", place: "Place", rotation: "Rotation") -> "Angles":
    """Load one entry per pair. With interleaved pairs the block covers the whole head, and masks the unrotated end."""
    size: tl.constexpr = _padded(rotation.head_size) // 2 if rotation.interleaved else _padded(rotation.pairs)
    pairs: tl.constexpr = rotation.pairs
    if rotation.per_channel and rotation.interleaved:
        block = block_at(place, 0, 2 * size, 2 * pairs, size != pairs)
        cos_a, cos_b = unzip(load(cos, block))
        sin_a, sin_b = unzip(load(sin, block))
    else:
        block = block_at(place, 0, size, pairs, size != pairs)
        cos_a, sin_a = load(cos, block), load(sin, block)
        cos_b, sin_b = cos_a, sin_a
        if rotation.per_channel:
            cos_b, sin_b = load(cos, _channels(place, pairs, pairs)), load(sin, _channels(place, pairs, pairs))
    return cos_a, sin_a, cos_b, sin_b


@triton.jit
def _rotate_heads(
    x: "View", cos: "View", sin: "View", weight: "View | None", bias: "View | None", out: "View",
    place: "Place", loaded: "tensor | None", stats: "Statistics | None", shared: "Angles | None",
    formula: "Formula", rotation: "Rotation",
) -> None:  # fmt: skip
    """Normalise, rotate and store a tile of heads. Each element is stored once, after every load of it."""
    pairs: tl.constexpr = rotation.pairs
    rest: tl.constexpr = rotation.head_size - 2 * pairs
    angles = _angles(cos, sin, place, rotation) if shared is None else shared
    if rotation.interleaved:
        block = _channels(place, 0, rotation.head_size)
        y = _normalised(load(x, block) if loaded is None else loaded, weight, bias, block, stats, formula)
        a, b = unzip(y)
        u, v = _rotate(a, b, angles, rotation)
        if rest:
            turned = tl.arange(0, a.shape[1])[None, :] < pairs
            u, v = tl.where(turned, u, a), tl.where(turned, v, b)
        if loaded is None:
            fence()
        store(out, block, tl.reshape(tl.join(u, v), y.shape))
    else:
        low, high = _channels(place, 0, pairs), _channels(place, pairs, pairs)
        a = _normalised(load(x, low), weight, bias, low, stats, formula)
        b = _normalised(load(x, high), weight, bias, high, stats, formula)
        if rest:
            tail = _channels(place, 2 * pairs, rest)
            kept = _normalised(load(x, tail), weight, bias, tail, stats, formula)
        u, v = _rotate(a, b, angles, rotation)
        fence()
        store(out, low, u)
        store(out, high, v)
        if rest:
            store(out, tail, kept)


@triton.jit
def _rotate_by_axes(
    x: "View", cos0: "View", sin0: "View", cos1: "View | None", sin1: "View | None",
    cos2: "View | None", sin2: "View | None", out: "View", place: "Place", first_head: tensor, rotation: "Rotation",
) -> None:  # fmt: skip
    """Rotate split halves from compact tables."""
    axes: tl.constexpr = rotation.axes
    low, high = _channels(place, 0, rotation.pairs), _channels(place, rotation.pairs, rotation.pairs)
    a, b = load(x, low), load(x, high)
    heads, slots = place[0][0] + first_head, low[1]
    first = heads * rotation.pairs - axes.pad
    cos = gather(cos0, cos1, cos2, place, first, a.shape[1], rotation)
    sin = gather(sin0, sin1, sin2, place, first, a.shape[1], rotation)
    u, v = _rotate(a, b, (cos, sin, cos, sin), rotation)
    if axes.pad:
        kept = tl.where(heads % axes.pad_every == 0, axes.pad, -first) if axes.pad_every else -first
        u, v = tl.where(slots < kept, a, u), tl.where(slots < kept, b, v)
    fence()
    store(out, low, u)
    store(out, high, v)


@triton.jit
def _normalised(
    x: tensor,
    weight: "View | None",
    bias: "View | None",
    block: "Block",
    stats: "Statistics | None",
    formula: "Formula",
) -> tensor:
    if stats is not None:
        w = None if weight is None else load(weight, block)
        x = normalise(x, stats, w, None if bias is None else load(bias, block), formula).to(x.dtype)
    return x


@triton.jit
def _rotate(a: tensor, b: tensor, angles: "Angles", rotation: "Rotation") -> "tuple[tensor, tensor]":
    cos_a, sin_a, cos_b, sin_b = [
        tl.broadcast_to(t, a.shape).to(tl.float32 if rotation.widened else a.dtype if rotation.narrowed else t.dtype)
        for t in angles
    ]
    if rotation.arithmetic == "complex, a*sin fused":
        wide = b.to(tl.float32)
        u, v = fma(a, cos_a, negate(mul(wide, sin_a))), fma(a, sin_b, mul(wide, cos_b))
    elif rotation.arithmetic == "complex, b*cos fused":
        u, v = fma(a, cos_a, negate(mul(b.to(tl.float32), sin_a))), fma(b, cos_b, mul(a.to(tl.float32), sin_b))
    elif rotation.arithmetic == "addcmul":
        u, v = fma(negate(sin_a.to(tl.float32)), b, mul(a, cos_a)), fma(sin_b, a, mul(b, cos_b))
    else:
        u, v = sub(mul(a, cos_a), mul(b, sin_a)), add(mul(b, cos_b), mul(a, sin_b))
    return u.to(a.dtype), v.to(a.dtype)
