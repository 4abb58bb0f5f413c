"""The compile-time options of the backward and fold kernels."""

from __future__ import annotations

from dataclasses import dataclass

from ..rope.spec import Rotation


@dataclass(frozen=True)
class Derivative:
    """The arithmetic of a backward, beyond what the operands' presence and dtypes imply."""

    kind: str | None  # of the norm. Only "layer" differs from the others here
    unit_offset: bool
    adds: bool  # the stream does not include the branch yet
    summed: tuple[str, ...]  # the gradients that programs sum over their rows, in the order that they are stored
    steady: tuple[str, ...]  # the halves of gate and scale that are loop-invariant, and so are loaded once
    rotation: Rotation | None = None


@dataclass(frozen=True)
class BackwardTiling:
    """How programs divide a backward. Each takes every n-th tile, so this fixes the order of the sums over rows."""

    width: int
    rows: int  # per tile
    warps: int
    size: int  # columns per piece
    pieces: int  # per program
    splits: int  # programs per row, when there is no norm
    prefetch: int  # tiles in flight
    inner: int = 1  # heads per token, where each head is a row


@dataclass(frozen=True)
class FoldTiling:
    """The tile in which partial sums are added up."""

    width: int
    rows: int
    columns: int
