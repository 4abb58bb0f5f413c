"""Giving a checkpoint's recomputation the way that its forward took, since both must save the same tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ...runtime.private import checkpoint_pass


@dataclass
class _Region:
    compiled: list[bool] = field(default_factory=list)  # for each call of a graph in its forward
    recomputation: Any = None
    done: int = 0  # of those calls, by that recomputation


_regions = WeakKeyDictionary[Any, _Region]()


def forwards_way() -> bool | None:
    """In a recomputation, whether this call ran compiled in the forward. Elsewhere None."""
    checkpoint, recomputation = checkpoint_pass()
    if recomputation is None or (region := _regions.get(checkpoint)) is None:
        return None
    if region.recomputation != recomputation:
        region.recomputation, region.done = recomputation, 0
    region.done += 1
    return region.compiled[region.done - 1] if region.done <= len(region.compiled) else None


def is_open() -> bool:
    return checkpoint_pass()[0] is not None


def is_recomputing() -> bool:
    return checkpoint_pass()[1] is not None


def note_way(compiled: bool) -> None:
    checkpoint, recomputation = checkpoint_pass()
    if checkpoint is not None and recomputation is None:
        _regions.setdefault(checkpoint, _Region()).compiled.append(compiled)
