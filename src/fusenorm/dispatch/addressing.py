"""From shapes and strides to a kernel's arguments: which rows each program takes, and how it finds each operand.

A new batch size or length must not need a new compile. So every grid is padded to at least three coordinates, and the
compiler is told only that a stride has a divisor in common with the width, never its value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.spec import AnyTiling, Grid, Strides, View
from ..runtime.launch import Integer, Pointer
from ..runtime.layout import Memory, Shape

_MOST = 2**31 - 2**14  # row, column and program numbers are 32-bit, and a tile may reach past the last
_RANK = 3


class Dimension(NamedTuple):
    size: int
    strides: dict[str, int]  # by operand


def too_large(shape: Sequence[int]) -> str | None:
    """Why a result of this shape is beyond the kernels, if it is."""
    if max(math.prod(shape[:-1]), *shape[-1:], 0) > _MOST:
        return "the result has 2^31 rows or columns"
    return None


def merge(sizes: Shape, strides: dict[str, list[int]], leader: str) -> list[Dimension]:
    """The leading dimensions, from the leader's fastest on. Two are merged if every operand could view them as one."""
    merged: list[Dimension] = []
    for d in sorted((d for d, n in enumerate(sizes) if n > 1), key=lambda d: (strides[leader][d] or math.inf, -d)):
        steps = {field: s[d] for field, s in strides.items()}
        if merged and all(step == merged[-1].size * merged[-1].strides[field] for field, step in steps.items()):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * sizes[d])
        else:
            merged.append(Dimension(sizes[d], steps))
    return merged + [Dimension(1, dict.fromkeys(strides, 0))] * (_RANK - len(merged))


def grid_of(dimensions: Sequence[Dimension], tiling: AnyTiling, vectors: bool) -> tuple[Grid, int]:
    """The grid and its number of tiles. With `vectors`, loads run down the columns, and need an aligned row mask."""
    rows = dimensions[0].size
    extents = [-(-rows // tiling.rows), *(d.size for d in dimensions[1:])]
    grid = Grid(Integer(rows, 8 if vectors and rows % 8 == 0 else 1), tuple(map(divisor_of, extents[:-1])))
    return grid, math.prod(extents)


def divisor_of(extent: int) -> tuple[Integer, Integer, Integer]:
    """n // extent == (umulhi(n, multiplier) + n) >> shift for n < 2^31 (Granlund and Montgomery, 1994)."""
    shift = (extent - 1).bit_length()
    multiplier = (2**32 * (2**shift - extent)) // extent + 1
    return Integer(extent), Integer(multiplier - 2**32 * (multiplier >= 2**31)), Integer(shift)


def view_of(m: Memory, leading: list[int], column: int, run: int, entry: int | None = None) -> View:
    """An operand whose rows are `run` long, with these strides. `entry` is `Strides.entry`."""
    divisor = math.gcd(16 // m.dtype.itemsize, run, *leading, entry or 0)
    steps = tuple(Integer(stride, divisor) for stride in leading)
    step = column if column <= 2 else Integer(column)
    return View(_pointer(m), Strides(steps, step, 0 if entry is None else Integer(entry, divisor)))


def transposed_view(m: Memory, leading: list[int], column: int) -> View:
    """A column-major operand: its stride along the first coordinate is 1."""
    divisor = 8 if math.gcd(column, *leading[1:]) % 8 == 0 else 1
    steps = (1, *(Integer(stride, divisor) for stride in leading[1:]))
    return View(_pointer(m), Strides(steps, Integer(column, divisor)))


def _pointer(m: Memory) -> Pointer:
    return Pointer(m.dtype, math.gcd(m.address, 16))
