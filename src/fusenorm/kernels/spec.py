"""What a kernel is told: operand layouts at run time, and frozen descriptions at compile time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Strides(NamedTuple):
    """Where an operand's elements lie, in elements."""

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


@dataclass(frozen=True)
class Merge:
    """One level of LayerNorm's tree: in each of `groups` runs of lanes, lane i meets lane i + `half`."""

    groups: int
    half: int
    alone: bool  # the row is too short to reach the upper lanes, which hold zeros
    weights: tuple[tuple[int, float, float, float], ...]  # from this result on: (na/n, nb/n, nb)


@dataclass(frozen=True)
class Order:
    """The order in which one of PyTorch's CUDA kernels sums a row. See docs/numerics.md."""

    kind: str  # "layer", "rms" or "rms_unfused"
    width: int
    lanes: int  # PyTorch's threads per row
    step: int  # columns that they take together: four each, or fewer in a short row
    group: int  # lanes fold in runs of this length, and then the runs fold
    strided: bool = False  # a lane's columns lie `lanes` apart, not side by side
    merges: tuple[Merge, ...] = ()


@dataclass(frozen=True)
class Formula:
    """The options of the formula that its operands do not show."""

    order: Order | None = None  # None: no norm
    upcast: bool = False
    unit_offset: bool = False
    round_before_weight: bool = False
    round_after: bool = False  # to the input's dtype, whatever the norm was computed in
    once: bool = False
    plain_gate: bool = False  # the index does not apply to the gate
    narrowed: bool = False  # round to the weight's dtype before the weight, and not to the input's


@dataclass(frozen=True)
class Axes:
    """Compact RoPE tables, one per axis of a grid. A token's pairs, counted across its heads, take them in turn."""

    count: int
    pad: int  # this many pairs come first, and are not rotated
    pad_every: int = 0  # if set, nor are the first `pad` pairs of each head whose number is a multiple of this


@dataclass(frozen=True)
class Rotation:
    heads: int
    head_size: int
    pairs: int
    interleaved: bool
    arithmetic: str
    across_heads: bool
    shared_tables: bool  # all heads read the same cos and sin
    widened: bool = False  # compute in fp32, whatever the dtypes
    axes: Axes | None = None
    per_channel: bool = False  # the tables have an entry for each channel of a pair, and not one for both


@dataclass(frozen=True)
class Piece:
    """A run of columns whose length is a power of two."""

    start: int
    size: int
    ragged: bool  # it may reach past the end of the row


@dataclass(frozen=True)
class Tiling:
    """How programs share the work. It never changes a result."""

    width: int
    rows: int  # per program
    warps: int
    held: tuple[Piece, ...]  # read once and kept in registers
    streamed: int = 0  # blocks ahead of the held pieces, which are read twice
    block: int = 0  # the size of each
    splits: int = 1  # programs per row, when there is no norm
    wrap: int = 0  # if set, the row is made of heads of this size that do not lie end to end
    early_weight: bool = False  # load the norm's weight with the row, and not after the sum
    transposed: bool = False  # the stream's rows lie side by side in memory
    packed: bool = False  # hold 16-bit pieces as they are, at the cost of widening them twice


@dataclass(frozen=True)
class Sweep:
    """How programs share a weight norm. It never changes a result. A row is all that one norm is taken over.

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
    spares_cache: bool = False  # the cache should first drop results, and values that were read for the last time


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
class Run:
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
class Fold:
    """The tile in which partial sums are added up."""

    width: int
    rows: int
    columns: int
