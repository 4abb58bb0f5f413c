"""Room on Python's stack of frames, for a call that goes deep many times.

From 3.11 on, CPython keeps frames in chunks of 16 KB. It maps one for a call that does not fit, and unmaps it on the
return (its issue 142183). Where a chunk happens to end just above a model's layers, each of their calls pays for that,
which can double the host's time. A compiled block needs up to 8 KB more than a stock one, and so gets there sooner.
"""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_LEAST_RATIO = 100  # of a call's time to that of mapping a chunk for it


def in_one_chunk(call: Callable[[], T]) -> T:
    """It maps one chunk itself."""
    return call()


# A chunk's size is a power of two. A frame of just over 128 KB so leaves as much to its callees, and touches one page.
in_one_chunk.__code__ = in_one_chunk.__code__.replace(co_stacksize=2**14)


@functools.cache
def least_seconds() -> float:
    """Of a call that is worth a chunk of its own. Mapping one takes a few microseconds, or far more in a sandbox."""
    return _LEAST_RATIO * min(timeit.repeat(functools.partial(in_one_chunk, int), number=1, repeat=8))
