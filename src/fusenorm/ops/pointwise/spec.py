"""The compile-time options of the pointwise kernel and of the epilogue."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One step of an epilogue. Its result is rounded to the feature map's dtype."""

    kind: str  # "add", "mul", "div", "silu" or "quick silu"; or, with two terms a and b, "fma" or "standardise"
    term: int = -1  # the position of its first tensor among the terms, if it has one
    number: int = -1  # or the position of its number


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class PixelTiling:
    """A program takes `rows` pixels by `columns` channels."""

    channels: int
    rows: int
    columns: int
    warps: int
