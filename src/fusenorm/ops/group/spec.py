"""The compile-time options of GroupNorm's kernels, and the forms in which PyTorch has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LaneTiling:
    """How programs share a group's lanes. It never changes a result."""

    lanes: int  # PyTorch's threads per group
    taken: int  # lanes per program, one to a thread
    depth: int  # steps per load
    prefetch: int  # loads in flight


class Generation(NamedTuple):
    """Where releases and builds of PyTorch differ, once they have the moments."""

    rounded: bool  # the mean and the reciprocal deviation are rounded to x's dtype before they are used
    fused: bool  # bias - a * mean is one fma
