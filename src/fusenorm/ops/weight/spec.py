"""The weight-norm kernel's compile-time options."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightTiling:
    """How programs divide a weight norm. It never changes a result. A row is the elements of one norm.

    A block is `loads` loads, each of `depth` steps of `taken` lanes.
    """

    stage: str  # "whole"; or "sum", which writes each lane's sum, and then "scale"
    lanes: int  # PyTorch's threads per row, or fewer where the row does not reach them
    taken: int  # lanes per program
    rows: int  # per program
    warps: int
    depth: int
    loads: int
    looped: bool = False  # a program takes more than one block
    prefetch: int = 1  # blocks in flight in that loop
    spares_cache: bool = False  # use evict_first for stores and last reads, so that the rest stays in L2
