"""Whether strided views share memory. Interleaved views, such as q and k in a packed QKV, do not."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor


class Footprint(NamedTuple):
    """The bytes that a view touches, counted from its first."""

    steps: tuple[tuple[int, int], ...]  # (stride in bytes, last index) of each dimension longer than one
    itemsize: int
    extent: int

    @staticmethod
    def of(t: Tensor) -> Footprint:
        steps = tuple((stride * t.itemsize, n - 1) for n, stride in zip(t.shape, t.stride(), strict=True) if n > 1)
        extent = sum(stride * last for stride, last in steps) + t.itemsize if t.numel() else 0
        return Footprint(steps, t.itemsize, extent)


def overlaps_itself(view: Footprint) -> bool:
    """Whether two indices name one element."""
    if not view.extent:
        return False
    steps = sorted(view.steps, reverse=True)
    for i, (stride, last) in enumerate(steps):
        # Dimension i is the first in which the two indices differ, by 1 to `last`; the others differ by -n to n.
        later = steps[i + 1 :]
        target = sum(s * n for s, n in later) - stride
        if _reachable([(stride, last - 1), *((s, 2 * n) for s, n in later)], target):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def overlap(a: Footprint, b: Footprint, distance: int) -> bool:
    """Whether a and b share a byte, when b starts `distance` bytes after a."""
    if not (a.extent and b.extent):
        return False
    # They do if offset(a) = distance + offset(b). Counting b's offsets back from its last byte makes that one sum.
    slacks = range(a.itemsize + b.itemsize - 1)  # which byte of each element
    return any(_reachable([*a.steps, *b.steps], distance + b.extent - 1 - slack) for slack in slacks)


def _reachable(steps: list[tuple[int, int]], target: int) -> bool:
    """Whether target is a sum of stride * i, with 0 <= i <= last for each (stride, last)."""
    merged: Counter[int] = Counter()
    for stride, last in steps:
        merged[stride] += last
    terms = sorted(((stride, last) for stride, last in merged.items() if stride and last), reverse=True)

    def search(i: int, left: int) -> bool:
        if i == len(terms):
            return left == 0
        if left % math.gcd(*(stride for stride, _ in terms[i:])):
            return False
        stride, last = terms[i]
        reach = sum(s * n for s, n in terms[i + 1 :])
        least, most = max(0, -((reach - left) // stride)), min(last, left // stride)
        return any(search(i + 1, left - stride * n) for n in range(least, most + 1))

    return search(0, target)
