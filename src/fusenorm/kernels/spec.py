"""A kernel's arguments. The named tuples carry run-time values, and the frozen dataclasses are `constexpr`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Strides(NamedTuple):
    """An operand's strides, in elements."""

    leading: tuple[Any, ...]  # one per coordinate of the grid; empty for a vector that all rows share
    column: Any
    entry: Any = 0  # between the rows of an indexed table. For the index itself: how many rows the tables have


class View(NamedTuple):
    """One operand of a kernel. An absent operand is None."""

    pointer: Any
    strides: Strides


class Grid(NamedTuple):
    """How a program number splits into coordinates. Tiles run along the first coordinate."""

    rows: Any  # the extent of the first coordinate
    divisors: tuple[Any, ...]  # (extent, multiplier, shift) for every coordinate but the last


class AnyTiling(Protocol):
    """What the tilings of all kernels have in common."""

    @property
    def rows(self) -> int:
        """Per tile."""


@dataclass(frozen=True)
class Merge:
    """One level of LayerNorm's tree: in each of `groups` runs of lanes, lane i meets lane i + `half`."""

    groups: int
    half: int
    alone: bool  # the row is too short to reach the upper lanes, which hold zeros
    weights: tuple[tuple[int, float, float, float], ...]  # (first result it applies to, na/n, nb/n, nb), for Welford


@dataclass(frozen=True)
class Order:
    """The order in which one of PyTorch's CUDA kernels sums a row. See docs/numerics.md."""

    kind: str  # "layer", "rms", "rms_unfused" or "softmax"
    width: int
    lanes: int  # PyTorch's threads per row
    step: int  # columns that all lanes load in one iteration: four each, or fewer in a short row
    group: int  # lanes are reduced in groups of this size, and then the groups are reduced
    strided: bool = False  # a lane's columns lie `lanes` apart, not side by side
    merges: tuple[Merge, ...] = ()
    merged_mean: str = "weighted"  # LayerNorm's form: one of `eager.orders.MERGED_MEANS`


@dataclass(frozen=True)
class Formula:
    """The arithmetic of a norm and what surrounds it, beyond what the operands' presence and dtypes imply."""

    order: Order | None = None  # None: no norm
    upcast: bool = False
    unit_offset: bool = False
    round_before_weight: bool = False
    round_after: bool = False  # to the input's dtype, whatever the norm was computed in
    once: bool = False  # compute in fp32, and round only the results
    plain_gate: bool = False  # the index does not apply to the gate
    narrowed: bool = False  # round to the weight's dtype before the weight, and not to the input's


@dataclass(frozen=True)
class Piece:
    """A run of columns whose length is a power of two."""

    start: int
    size: int
    ragged: bool  # it may reach past the end of the row


@dataclass(frozen=True)
class RowTiling:
    """How the programs of a row-wise kernel divide the work. It never changes a result."""

    width: int
    rows: int  # per program
    warps: int
    held: tuple[Piece, ...]  # read once and kept in registers
    streamed: int = 0  # how many blocks come before the held pieces. They are read twice, for the sum and the result
    block: int = 0  # the columns in each of those
    splits: int = 1  # programs per row, when there is no norm
    wrap: int = 0  # if set, a row consists of heads of this size that are not adjacent in memory
    early_weight: bool = False  # load the norm's weight with the row, and not after the sum
    transposed: bool = False  # the stream is column-major: neighbours in memory are in neighbouring rows
    packed: bool = False  # keep held pieces in 16 bits to save registers, at the cost of converting them twice
