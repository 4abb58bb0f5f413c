"""Timing a stage of the demo, and printing what the patch gained."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..runtime.trace import Call
from ..verification import measuring
from ..verification.result import outcome_lines

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds until the GPU has finished it."""
    gc.collect()  # or a full collection, which takes tenths of a second, may fall into either side of a comparison
    return measuring.timed(work)


def show_outcome(calls: Sequence[Call], stock_s: float, patched_s: float) -> None:
    print(*outcome_lines(calls, stock_s, patched_s), sep="\n")
