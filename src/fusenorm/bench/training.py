"""`fusenorm bench training`: the backward of single operations, and a LoRA step of real models."""

from __future__ import annotations

from typing import Any

from . import backward, lora
from .example import Example

CASES: list[backward.Differentiated | Example] = [*backward.CASES, *lora.CASES]


def warm_ups(case: backward.Differentiated | Example) -> dict[str, float]:
    return lora.warm_ups(case) if isinstance(case, Example) else backward.warm_ups(case)


def warm(case: backward.Differentiated | Example, name: str, device: str) -> None:
    lora.warm(case, name, device) if isinstance(case, Example) else backward.warm(case, name, device)


def measure(case: backward.Differentiated | Example, device: str) -> dict[str, Any]:
    return lora.measure(case, device) if isinstance(case, Example) else backward.measure(case, device)
