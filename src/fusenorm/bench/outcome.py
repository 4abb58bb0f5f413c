"""Printing what a patched run gained, for the demo and `fusenorm verify`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..runtime.trace import Call


def show_outcome(calls: Sequence[Call], stock_s: float, patched_s: float) -> None:
    paths = Counter(call.path for call in calls)
    print("paths:", ", ".join(f"{count} {path}" for path, count in paths.items()) or "none")
    for (op, reason), count in Counter((call.op, call.reason) for call in calls if call.reason).most_common(8):
        print(f"  {count} {op}: {reason}")
    if paths["kernel"] or paths["split"]:
        print(f"speed-up: {stock_s / patched_s:.2f}x ({stock_s:.3g} s stock, {patched_s:.3g} s patched)")
    else:
        print("No kernel ran, so there is no speed-up.")
