"""Giving a checkpoint's recomputation the way that its forward took, since both must save the same tensors.

Dynamo would choose anew. It may by then have a newer graph that fits too, or a setting may have changed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ...runtime.layout import Memory
from ...runtime.private import checkpoint_pass

STOCK_FORWARD = "its checkpoint's forward ran the stock code"


@dataclass
class Visit:
    """One call of a block or a frame by a checkpoint's forward. It holds no tensor and no module."""

    key: Any
    gate: Any = None  # a frame's
    is_translated: bool = False  # the gate ran its translation, and the call was not handed back
    layouts: Any = None  # of the variant that ran, if that was compiled code with a backward
    inputs: dict[int, Memory] = field(default_factory=dict)  # how that variant's activations lay, by position
    has_changed: bool = False  # the gate's guards fail in the recomputation
    inner: list[Visit] = field(default_factory=list)
    repeated: int = 0  # of those, by the running recomputation

    def saved_compiled(self) -> bool:
        """Whether the checkpoint expects some tensors that only compiled code saves."""
        return self.layouts is not None or any(visit.saved_compiled() for visit in self.inner)


class Region:
    """Of one checkpoint."""

    def __init__(self) -> None:
        self.recomputation: Any = None  # a key for the running one. None in the forward
        self.path = [Visit(None)]  # the visits that are under way. Whoever enters one pops it

    def enter(self, key: Any) -> Visit:
        """In a recomputation it is the forward's. If the forward made no such call, it is an empty one."""
        outer, visit = self.path[-1], Visit(key)
        if self.recomputation is None:
            outer.inner.append(visit)
        elif outer.repeated < len(outer.inner) and outer.inner[outer.repeated].key == key:
            visit = outer.inner[outer.repeated]
            outer.repeated, visit.repeated = outer.repeated + 1, 0
        self.path.append(visit)
        return visit


_regions = WeakKeyDictionary[Any, Region]()


def running_region() -> Region | None:
    """That of the innermost non-reentrant checkpoint."""
    checkpoint, recomputation = checkpoint_pass()
    if checkpoint is None:
        return None
    region = _regions.get(checkpoint) or _regions.setdefault(checkpoint, Region())
    if region.recomputation != recomputation:
        region.recomputation, region.path[0].repeated = recomputation, 0
        del region.path[1:]  # an error may have ended the last one
    return region


def is_recomputing() -> bool:
    return checkpoint_pass()[1] is not None
