"""`fusenorm bench training`: the backward of single operations, and training runs of real models."""

from __future__ import annotations

from typing import Any

from . import backward, runs

CASES: list[backward.Differentiated | runs.Run] = [*backward.CASES, *runs.CASES]


def warm_ups(case: backward.Differentiated | runs.Run) -> dict[str, float]:
    return runs.warm_ups(case) if isinstance(case, runs.Run) else backward.warm_ups(case)


def warm(case: backward.Differentiated | runs.Run, name: str, device: str) -> None:
    runs.warm(case, name, device) if isinstance(case, runs.Run) else backward.warm(case, name, device)


def measure(case: backward.Differentiated | runs.Run, device: str) -> dict[str, Any]:
    return runs.measure(case, device) if isinstance(case, runs.Run) else backward.measure(case, device)
