"""The compile-time options of GroupNorm's kernels, and the forms in which PyTorch has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class GroupForm(NamedTuple):
    """Where releases and builds of PyTorch differ."""

    rounded: bool  # the mean and the reciprocal deviation are rounded to x's dtype before they are used
    fused: bool  # bias - a * mean is one fma
    follows_layout: bool  # it reads contiguous input in vectors, and channels-last input as it is, into that layout


FORMS = [
    GroupForm(rounded, fused, follows_layout)
    for rounded, follows_layout in ((True, False), (False, False), (False, True))
    for fused in (False, True)
]


@dataclass(frozen=True)
class GroupOrder:
    """Lane t visits the elements vector * (t + j * lanes) + k of its group, with k innermost."""

    lanes: int  # PyTorch's threads per group
    vector: int = 1
    channels: int = 0  # a group's, if its elements are counted pixel by pixel. 0 if they are counted as if contiguous
    serial: bool = False  # the lanes are merged one after another, and not in a tree


@dataclass(frozen=True)
class LaneTiling:
    """How programs share a group's lanes. It never changes a result."""

    taken: int  # lanes per program, one to a thread
    depth: int  # steps per load
    prefetch: int  # loads in flight
