"""The constants of a launch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnTiling:
    lanes: int  # PyTorch's threads of one block that share a column
    totals: int  # that each of them keeps, and adds to in turn
    columns: int  # of one program
    loads: int  # rows that each lane has in flight. A multiple of `totals`
    scaled: str = "float32"  # what the second factor is rounded to
    term: str = "float32"
