"""Giving a checkpoint's recomputation the way that its forward took, since both must save the same tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ...runtime.private import checkpoint_pass


@dataclass
class _Region:
    choices: list[Any] = field(default_factory=list)  # those that its forward made, in order
    recomputation: Any = None
    done: int = 0  # of those choices, by that recomputation


STOCK_FORWARD = "its checkpoint's forward ran the stock code"
_regions = WeakKeyDictionary[Any, _Region]()


def forwards_choice() -> Any:
    """In a recomputation, the next that the forward noted. Elsewhere None."""
    checkpoint, recomputation = checkpoint_pass()
    if recomputation is None or (region := _regions.get(checkpoint)) is None:
        return None
    if region.recomputation != recomputation:
        region.recomputation, region.done = recomputation, 0
    region.done += 1
    return region.choices[region.done - 1] if region.done <= len(region.choices) else None


def forward_reached_no_graph() -> bool:
    """Whether this is the recomputation of such a forward."""
    checkpoint, recomputation = checkpoint_pass()
    return recomputation is not None and checkpoint not in _regions


def is_open() -> bool:
    return checkpoint_pass()[0] is not None


def is_recomputing() -> bool:
    return checkpoint_pass()[1] is not None


def note_choice(choice: Any) -> None:
    checkpoint, recomputation = checkpoint_pass()
    if checkpoint is not None and recomputation is None:
        _regions.setdefault(checkpoint, _Region()).choices.append(choice)
