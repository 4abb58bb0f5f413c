"""Which layout PyTorch's GroupNorm reads, and in which order, for each of its forms. See docs/numerics.md."""

from __future__ import annotations

import math

from ...eager.strides import suggests_channels_last
from ...runtime.layout import Memory, channels_last
from .spec import GroupForm, GroupOrder


def source_of(x: Memory, form: GroupForm) -> Memory:
    """x itself if PyTorch reads it in place, and otherwise its dense copy. The result is laid out alike."""
    dense = Memory.dense(x.shape, x.dtype)
    if form.follows_layout and suggests_channels_last(x.shape, x.strides):
        dense = dense._replace(strides=channels_last(x.shape))
    return dense._replace(address=x.address) if has_strides(x, dense) else dense


def order_of(x: Memory, groups: int, form: GroupForm) -> GroupOrder:
    source, count, channels = source_of(x, form), math.prod(x.shape[1:]) // groups, x.shape[1] // groups
    lanes, vector = 512 if count >= 512 else 32, 16 // x.dtype.itemsize
    if not form.follows_layout:
        return GroupOrder(lanes)
    if len(x.shape) in (4, 5) and has_strides(source, source._replace(strides=channels_last(x.shape))):
        narrow = channels <= 2 and groups >= 4 and count >= 512
        return GroupOrder(64, channels=channels, serial=True) if narrow else GroupOrder(lanes, channels=channels)
    return GroupOrder(lanes, 1 if count % vector or source.address % 16 else vector)


def has_strides(m: Memory, other: Memory) -> bool:
    return m.broadcast(len(m.shape)) == other.broadcast(len(m.shape))
