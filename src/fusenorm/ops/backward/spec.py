"""The compile-time options of the backward and fold kernels."""

from __future__ import annotations

from dataclasses import dataclass

from ..rope.spec import Rotation


@dataclass(frozen=True)
class Derivative:
    """The options of the backward that its operands do not show."""

    kind: str | None  # of the norm. Only "layer" differs from the others here
    unit_offset: bool
    adds: bool  # the stream does not include the branch yet
    summed: tuple[str, ...]  # the gradients that programs sum over their rows, in the order that they are stored
    steady: tuple[str, ...]  # the halves of gate and scale that are the same for all of a program's rows
    rotation: Rotation | None = None


@dataclass(frozen=True)
class BackwardTiling:
    """How programs share a backward. Each takes every n-th tile, so this fixes the order of the tables' sums."""

    width: int
    rows: int  # per tile
    warps: int
    size: int  # columns per piece
    pieces: int  # per program
    splits: int  # programs per row, when there is no norm
    prefetch: int  # tiles in flight
    inner: int = 1  # if more, the rows count this many heads for each token


@dataclass(frozen=True)
class FoldTiling:
    """The tile in which partial sums are added up."""

    width: int
    rows: int
    columns: int
