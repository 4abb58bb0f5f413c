"""From shapes and strides to a `Launch`: which rows each program takes, and how it finds each operand.

Nothing that the compiled kernel depends on may follow the batch size or the length. So every grid has at least three
coordinates, and strides are described by a divisor that they share with the width.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import table_shape
from ..kernels.spec import Formula, Grid, Rotation, Strides, Sweep, Tiling, View
from ..operands import MODULATIONS, ActivationOperands, RopeOperands, RowOperands, Shape, present, stream_of
from .device import facts
from .launch import Integer, Launch, Pointer
from .orders import mean_factor
from .tiling import head_tiling, row_tiling, token_tiling, transposed_tiling
from .tuning import Pick, picker

_MOST = 2**31 - 2**14  # row, column and program numbers are 32-bit, and a tile may reach past the last
_RANK = 3
_STREAMS = ("residual", "x", "out", "residual_out", "passed_out")


class Memory(NamedTuple):
    """A tensor without its data, which may not be allocated yet."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    address: int = 0

    @staticmethod
    def of(t: Tensor) -> Memory:
        return Memory(tuple(t.shape), t.stride(), t.dtype, t.data_ptr())

    @staticmethod
    def dense(shape: Shape, dtype: torch.dtype, like: Tensor | None = None) -> Memory:
        """A new tensor whose dimensions lie in the order of `like`'s, as an elementwise result's do."""
        order = list(range(len(shape)))
        if like is not None:
            strides = Memory(tuple(like.shape), like.stride(), like.dtype).broadcast(len(shape))
            moving = [d for d in order if strides[d]]
            for slot, d in zip(moving, sorted(moving, key=lambda d: -strides[d]), strict=True):
                order[slot] = d
        steps = {d: math.prod(shape[e] for e in order[i + 1 :]) for i, d in enumerate(order)}
        return Memory(shape, tuple(steps[d] for d in range(len(shape))), dtype)

    def broadcast(self, rank: int) -> list[int]:
        """Strides against a shape of this rank: 0 wherever there is only one entry."""
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own)) + own


class Dimension(NamedTuple):
    size: int
    strides: dict[str, int]  # by operand


def too_large(shape: Sequence[int]) -> str | None:
    """Why a result of this shape is beyond the kernels, if it is."""
    if max(math.prod(shape[:-1]), *shape[-1:], 0) > _MOST:
        return "the result has 2^31 rows or columns"
    return None


def row_launch(
    operands: RowOperands, results: dict[str, Memory], shape: Shape, formula: Formula, eps: float, scale_offset: float
) -> Launch:
    """`results` describes `out`, and `residual_out` if the kernel is to write it."""
    memory = {field: Memory.of(t) for field, t in present(operands)} | results
    shape = shape or (1,)
    rank, width = len(shape), shape[-1]
    strides = {field: m.broadcast(rank) for field, m in memory.items() if field != "indices"}
    entry: dict[str, int] = {}
    indexed = [name for name in (*MODULATIONS, "passed") if name != "gate" or not formula.plain_gate]
    tables = [field for field in strides if field.removesuffix("_term") in indexed]
    if operands.indices is not None and tables:
        strides["indices"] = [*memory["indices"].broadcast(rank - 1), 0]
        entry["indices"] = min(table_shape("", operands, name)[1] for name in MODULATIONS if name in tables)
        for field in tables:  # [B, K, D]: the index, and not the token, steps along K
            entry[field], strides[field][-2] = strides[field][-2], 0

    streams = [field for field in _STREAMS if field in memory]
    across = [f for f in streams if strides[f][-1] > 1 and 1 in strides[f][:-1]]
    dimensions = merge(shape[:-1], strides, (across or streams)[0])
    family = "transposed " * bool(across) + "row" + " with add" * (operands.residual is not None)
    pick = _picker(family, stream_of(operands), width, formula)
    if across:
        widened = formula.once or not facts(operands.x.device).packed_bf16
        itemsize = 4 if widened else stream_of(operands).itemsize
        tiling = transposed_tiling(width, formula.order, itemsize, operands.residual is not None, pick)
    else:
        tiling = row_tiling(width, formula.order, pick)
    if not across and dimensions[0].size < tiling.rows:
        dimensions.sort(key=lambda d: -min(d.size, tiling.rows))  # a tile is wasted on a short dimension
    grid, programs = grid_of(dimensions, tiling, vectors=bool(across))

    views: dict[str, View] = {}
    for field, (*_, column) in strides.items():
        m = memory[field]
        leading = [d.strides[field] for d in dimensions] if len(m.shape) > 1 or field in streams else []
        if field in across and leading[0] == 1:
            views[field] = transposed_view(m, leading, column)
        else:
            views[field] = view_of(m, leading, column, 1 if field == "indices" else width, entry.get(field))
    offset = None if scale_offset == 1 else float(scale_offset)
    arguments = (grid, float(eps), mean_factor(math.prod(shape[:-1]), width), offset, formula, tiling)
    programs *= tiling.splits
    return Launch("row", tuple(map(views.get, operands._fields)), arguments, programs, tiling.warps, formula.order)


def rotation_of(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, across: bool, per_channel: bool) -> Rotation:
    """With separate products, for x of [B, L, H, Dh]."""
    shared = all(Memory.of(table).broadcast(4)[2] == 0 for table in (cos, sin))
    pairs = cos.shape[-1] // (1 + per_channel)
    return Rotation(x.shape[2], x.shape[3], pairs, interleaved, "separate", across, shared, per_channel=per_channel)


def rope_launch(
    operands: RopeOperands, result: Memory, formula: Formula, rotation: Rotation, eps: float, first_head: int = 0
) -> Launch:
    """x is [B, L, H, Dh]. With compact tables, the three axes of the token grid stand in place of L."""
    memory = {field: Memory.of(t) for field, t in present(operands)} | {"out": result}
    *tokens, heads, size = result.shape
    strides = {field: m.broadcast(len(result.shape)) for field, m in memory.items()}
    family = "rope " + ("by axes" if rotation.axes else "interleaved" if rotation.interleaved else "halves")
    if rotation.across_heads:
        flat = heads == 1 or strides["x"][2] == size * strides["x"][3]
        pick = _picker(family + " across heads", operands.x, heads * size, formula)
        tiling = token_tiling(heads, size, formula.order, flat, pick)
    else:
        pick = _picker(family, operands.x, size, formula)
        tiling = head_tiling(heads, size, formula.order, rotation.interleaved, pick)
    tiled = 1 if rotation.across_heads else heads
    grid, programs = grid_of([Dimension(n, {}) for n in (tiled, *tokens[::-1])], tiling, vectors=False)

    views: dict[str, View] = {}
    for field, m in memory.items():
        *leading, column = strides[field]
        if field in ("weight", "bias"):
            leading = [size * column] if rotation.across_heads else []
        run = size if not field.startswith(("cos", "sin")) else 1 if rotation.axes else rotation.pairs
        views[field] = view_of(m, leading[::-1], column, run)
    factor = mean_factor(math.prod(tokens) * tiled, tiling.width)
    arguments = (grid, float(eps), factor, Integer(first_head) if rotation.axes else None, formula, rotation, tiling)
    return Launch("rope", tuple(map(views.get, operands._fields)), arguments, programs, tiling.warps, formula.order)


def activation_launch(operands: ActivationOperands, result: Memory) -> Launch:
    memory = {field: Memory.of(t) for field, t in present(operands)} | {"out": result}
    *leading, width = shape = result.shape or (1,)
    strides = {field: m.broadcast(len(shape)) for field, m in memory.items() if field != "table"}
    dimensions = merge(tuple(leading), strides, "x")
    tiling = row_tiling(width, None, _picker("activation", operands.x, width, Formula()))
    grid, programs = grid_of(dimensions, tiling, vectors=False)
    views = {f: view_of(memory[f], [d.strides[f] for d in dimensions], s[-1], width) for f, s in strides.items()}
    views |= {"table": view_of(memory["table"], [], 1, 1)} if "table" in memory else {}
    arguments = (grid, tiling)
    return Launch(
        "activation", tuple(map(views.get, operands._fields)), arguments, programs * tiling.splits, tiling.warps
    )


def _picker(family: str, x: Tensor, width: int, formula: Formula) -> Pick:
    """The tuning file holds these names, so they must stay as they are."""
    norm = "no norm" if formula.order is None else f"{formula.order.kind} in {formula.order.lanes} lanes"
    return picker(x.device, f"{family}, width {width}, {8 * x.itemsize} bits, {norm}")


def merge(sizes: Shape, strides: dict[str, list[int]], leader: str) -> list[Dimension]:
    """The leading dimensions, the leader's fastest first, joined wherever every operand steps evenly across two."""
    merged: list[Dimension] = []
    for d in sorted((d for d, n in enumerate(sizes) if n > 1), key=lambda d: (strides[leader][d] or math.inf, -d)):
        steps = {field: s[d] for field, s in strides.items()}
        if merged and all(step == merged[-1].size * merged[-1].strides[field] for field, step in steps.items()):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * sizes[d])
        else:
            merged.append(Dimension(sizes[d], steps))
    return merged + [Dimension(1, dict.fromkeys(strides, 0))] * (_RANK - len(merged))


def grid_of(dimensions: Sequence[Dimension], tiling: Tiling | Sweep, vectors: bool) -> tuple[Grid, int]:
    """The grid and its number of tiles. With `vectors`, loads run along the rows, so their mask must be even too."""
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
    """An operand whose rows are `run` long."""
    divisor = math.gcd(16 // m.dtype.itemsize, run, *leading, entry or 0)
    steps = tuple(Integer(stride, divisor) for stride in leading)
    step = column if column <= 2 else Integer(column)
    return View(_pointer(m), Strides(steps, step, 0 if entry is None else Integer(entry, divisor)))


def transposed_view(m: Memory, leading: list[int], column: int) -> View:
    """An operand whose neighbours in memory are neighbouring rows."""
    divisor = 8 if math.gcd(column, *leading[1:]) % 8 == 0 else 1
    steps = (1, *(Integer(stride, divisor) for stride in leading[1:]))
    return View(_pointer(m), Strides(steps, Integer(column, divisor)))


def _pointer(m: Memory) -> Pointer:
    return Pointer(m.dtype, math.gcd(m.address, 16))
