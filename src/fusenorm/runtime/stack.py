"""Room on Python's stack of frames, for a call that goes deep many times.

From 3.11 on, CPython keeps frames in chunks of 16 KB. It maps one for a call that does not fit, and unmaps it on the
return (its issue 142183). Where a chunk happens to end just above a model's layers, each of their calls pays for that,
which can double the host's time. A compiled block needs up to 8 KB more than a stock one, and so gets there sooner.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

LEAST_S = 5e-3  # of a call that is worth a chunk. In a virtual machine, mapping one and its pages takes 0.1 ms


def in_one_chunk(call: Callable[[], T]) -> T:
    return call()


# A chunk's size is a power of two. A frame of just over 64 KB so leaves as much to its callees, and touches one page.
# Unmapping twice that took over twice as long.
in_one_chunk.__code__ = in_one_chunk.__code__.replace(co_stacksize=2**13)
