"""Addressing, loading and storing a block of an operand, whatever its strides.

A `Place` is the rows of a tile: (coordinates, live). The first coordinate is a [rows, 1] tensor of row numbers, and
`live` masks those past the end. A `Block` is some columns of those rows: (coordinates, columns, mask).
Offsets are 64-bit throughout.
"""

import triton
import triton.language as tl
from triton.language import tensor

from .rounding import widen
from .spec import AnyTiling, Grid, View

Place = tuple[tuple[tensor, ...], tensor]
Block = tuple[tuple[tensor, ...], tensor, tensor]
Choice = tuple[tensor, tensor]  # for each row: the table row that its index picks, and 1, or NaN for a bad index


@triton.jit
def locate(program: tensor, grid: "Grid", tiling: "AnyTiling") -> "Place":
    """The rows of one program. It divides by multiply and shift, since every load waits for this."""
    coordinates = ()  # type: tuple[tensor, ...]
    rest = program.to(tl.uint32)
    for i in tl.static_range(len(grid.divisors)):
        extent, multiplier, shift = grid.divisors[i]
        quotient = (tl.umulhi(rest, multiplier.to(tl.uint32)) + rest) >> shift.to(tl.uint32)
        coordinates += (rest.to(tl.int32) - quotient.to(tl.int32) * extent,)
        rest = quotient
    coordinates += (rest.to(tl.int32),)
    rows = coordinates[0] * tiling.rows + tl.arange(0, tiling.rows)[:, None]
    live = rows < grid.rows if tiling.rows > 1 else tl.full((1, 1), 1, tl.int1)
    return (rows,) + coordinates[1:], live


@triton.jit
def block_at(place: "Place", start: tensor, size: tl.constexpr, end: tl.constexpr, ragged: tl.constexpr) -> "Block":
    """`size` columns from `start` on. If `ragged`, those from `end` on are masked."""
    coordinates, live = place
    columns = start + tl.arange(0, size)[None, :]
    mask = live & (columns < end) if ragged else tl.broadcast_to(live, (live.shape[0], size))
    return coordinates, columns, mask


@triton.jit
def addresses(view: "View", block: "Block") -> tensor:
    """Pointers broadcast to the block's shape. Broadcasting the loaded values would go through shared memory."""
    coordinates, columns, mask = block
    pointer = view.pointer
    for i in tl.static_range(len(view.strides.leading) - 1, -1, -1):
        pointer += coordinates[i].to(tl.int64) * view.strides.leading[i]
    return tl.broadcast_to(pointer + columns.to(tl.int64) * view.strides.column, mask.shape)


@triton.jit
def load(view: "View", block: "Block") -> tensor:
    return tl.load(addresses(view, block), block[2])


@triton.jit
def load_wide(view: "View", block: "Block") -> tensor:
    """In fp32, with zeros outside the mask."""
    return widen(tl.load(addresses(view, block), block[2], 0.0))


@triton.jit
def choose(index: "View", place: "Place") -> "Choice":
    """Load each row's index. One that is out of range picks table row 0, and makes its own row of the result NaN."""
    entry = load(index, block_at(place, 0, 1, 1, False)).to(tl.int64)
    valid = (entry >= 0) & (entry < index.strides.entry)
    return tl.where(valid, entry, 0), tl.where(valid, 1.0, float("nan"))


@triton.jit
def load_chosen(view: "View", block: "Block", choice: "Choice | None") -> tensor:
    """Gather the table row that each row's index picks. With no index, it is a plain load."""
    pointers = addresses(view, block)
    return tl.load(pointers if choice is None else pointers + choice[0] * view.strides.entry, block[2])


@triton.jit
def store(view: "View", block: "Block", values: tensor) -> None:
    tl.store(addresses(view, block), values.to(view.pointer.dtype.element_ty), block[2])


@triton.jit
def zeros(rows: tl.constexpr, columns: tl.constexpr) -> tensor:
    return tl.full((rows, columns), 0.0, tl.float32)


@triton.jit
def unzip(values: tensor) -> "tuple[tensor, tensor]":
    """The even columns and the odd ones."""
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@triton.jit
def along_rows(values: tensor) -> tensor:
    """Convert a transposed tile to the register layout of a coalesced, row-major load.

    Triton has no way to ask for a layout, and would otherwise convert the tile again at each use. So the values are
    passed as `other` to a load whose mask is always false. Its addresses must all differ: if they repeat, Triton
    assumes that the values repeat too, and reuses one row's for another.
    """
    nowhere = tl.multiple_of(tl.full((), 0, tl.int64).to(tl.pointer_type(values.dtype)), 16)
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    pointers = nowhere + rows * values.shape[1] + columns
    return tl.load(pointers, tl.full(values.shape, tl.program_id(0), tl.int32) < 0, values)


@triton.jit
def fence() -> None:
    """Put this between loads and any stores that may overwrite them, since several warps can load one element."""
    tl.debug_barrier()
