"""The gradient of RoPE's input, from that of its result. A row is one head, or all of a token's heads."""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import Place, addresses, load_wide, unzip
from ...kernels.spec import View
from ..rope.spec import Rotation
from .spec import BackwardTiling


@triton.jit
def counter_rotate(
    grad: tensor, out_grad: "View", cos: "View", sin: "View",
    place: "Place", start: tensor, rotation: "Rotation", tiling: "BackwardTiling",
) -> tensor:  # fmt: skip
    """`grad` is the piece of `out_grad` from column `start` on."""
    pairs: tl.constexpr = rotation.pairs
    size: tl.constexpr = rotation.head_size
    head, channel, turned = _entries(place, start, tiling.size, size, 2 * pairs, tiling.width)
    if rotation.interleaved:
        pair_head, pair, pair_turned = _entries(
            place, start // 2, tiling.size // 2, size // 2, pairs, tiling.width // 2
        )
        if rotation.per_channel:
            cos_a, cos_b = unzip(_angle(cos, place, head, channel, turned, rotation))
            sin_a, sin_b = unzip(_angle(sin, place, head, channel, turned, rotation))
        else:
            cos_a = _angle(cos, place, pair_head, pair, pair_turned, rotation)
            sin_a = _angle(sin, place, pair_head, pair, pair_turned, rotation)
            cos_b, sin_b = cos_a, sin_a
        u, v = unzip(grad)
        result = tl.reshape(tl.join(tl.fma(u, cos_a, v * sin_b), v * cos_b - u * sin_a), grad.shape)
    else:
        low = channel < pairs
        partner = tl.where(low, channel + pairs, channel - pairs)
        pair = tl.where(low, channel, channel - pairs)
        other = load_wide(out_grad, (place[0], head * size + partner, turned))
        c = _angle(cos, place, head, channel if rotation.per_channel else pair, turned, rotation)
        s = _angle(sin, place, head, partner if rotation.per_channel else pair, turned, rotation)
        result = tl.fma(grad, c, other * tl.where(low, s, s * -1.0))
    return result if 2 * pairs == size else tl.where(turned, result, grad)


@triton.jit
def _entries(
    place: "Place", start: tensor, count: tl.constexpr, per_head: tl.constexpr, used: tl.constexpr, end: tl.constexpr
) -> "tuple[tensor, tensor, tensor]":
    """For `count` channels or pairs: the head of each, its number within that, and whether it is rotated."""
    own = tl.arange(0, count)[None, :]
    if per_head == end:
        head, number = tl.zeros_like(own), start + own
    elif count % per_head == 0:  # the same for every piece, so that pieces share their loads
        head, number = (start + own) // per_head, own % per_head
    else:
        head, number = (start + own) // per_head, (start + own) % per_head
    turned = tl.broadcast_to(place[1], (place[1].shape[0], count))
    if end % count != 0:
        turned &= start + own < end
    if used != per_head:
        turned &= number < used
    return head, number, turned


@triton.jit
def _angle(table: "View", place: "Place", head: tensor, entry: tensor, turned: tensor, rotation: "Rotation") -> tensor:
    pointers = addresses(table, (place[0], entry, turned))
    if rotation.across_heads and not rotation.shared_tables:
        pointers += head.to(tl.int64) * table.strides.entry
    return tl.load(pointers, turned, 0.0).to(tl.float32)
