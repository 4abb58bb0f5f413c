"""Timing a patched run and printing what it gained, for the demo and `fusenorm verify`."""

from __future__ import annotations

import gc
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..runtime.trace import Call

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds until the GPU has finished it."""
    gc.collect()  # or a full collection, which takes tenths of a second, may fall into either side of a comparison
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def show_outcome(calls: Sequence[Call], stock_s: float, patched_s: float) -> None:
    paths = Counter(call.path for call in calls)
    print("paths:", ", ".join(f"{count} {path}" for path, count in paths.items()) or "none")
    for (op, reason), count in Counter((call.op, call.reason) for call in calls if call.reason).most_common(8):
        print(f"  {count} {op}: {reason}")
    if paths["kernel"] or paths["split"]:
        print(f"speed-up: {stock_s / patched_s:.2f}x ({stock_s:.3g} s stock, {patched_s:.3g} s patched)")
    else:
        print("No kernel ran, so there is no speed-up.")
