"""The kernel of a column sum. docs/numerics.md spells out PyTorch's order."""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import zeros
from ...kernels.rounding import widen
from ...kernels.spec import View
from .spec import ColumnTiling


@triton.jit
def column_sum_kernel(
    x: "View", y: "View | None", scale: "View | None", mean: "View | None", out: "View",
    rows: tensor, blocks: tensor, width: tl.constexpr, tiling: "ColumnTiling",
) -> None:  # fmt: skip
    """A program takes some columns of one of PyTorch's blocks. `out` is [groups, blocks, width]."""
    across: tl.constexpr = (width + tiling.columns - 1) // tiling.columns
    block, first = tl.program_id(0) // across, tl.program_id(0) % across * tiling.columns
    columns, lanes = first + tl.arange(0, tiling.columns)[None, :], tl.arange(0, tiling.lanes)[:, None]
    count: tl.constexpr = tiling.totals
    loads: tl.constexpr = tiling.loads
    totals = ()  # type: tuple[tensor, ...]
    for _ in tl.static_range(count):
        totals += (zeros(tiling.lanes, tiling.columns),)
    stride = blocks * tiling.lanes
    for start in range(block % blocks * tiling.lanes, rows, loads * stride):
        for i in tl.static_range(loads):
            row = start + i * stride + lanes
            term = _terms(x, y, scale, mean, block // blocks * rows + row, row < rows, columns, width, tiling)
            totals = totals[1:] + (totals[0] + term,)
    total = totals[0]
    for i in tl.static_range(1, len(totals)):
        total += totals[i]
    tl.store(out.pointer + block * width + columns, _halved(total).to(out.pointer.dtype.element_ty), columns < width)


@triton.jit
def _terms(
    x: "View", y: "View | None", scale: "View | None", mean: "View | None",
    row: tensor, live: tensor, columns: tensor, width: tl.constexpr, tiling: "ColumnTiling",
) -> tensor:  # fmt: skip
    """In fp32, with zeros past the end."""
    scaled: tl.constexpr = tiling.scaled
    dtype: tl.constexpr = tiling.term
    offsets, inside = row * width + columns, live & (columns < width)
    term = widen(tl.load(x.pointer + offsets, inside, 0.0))
    if y is not None:
        factor = widen(tl.load(y.pointer + offsets, inside, 0.0))
        if mean is not None:
            factor -= widen(tl.load(mean.pointer + row, live, 0.0))
        if scale is not None:
            factor = _rounded(factor * widen(tl.load(scale.pointer + row, live, 0.0)), scaled)
        term = _rounded(term * factor, dtype)
    return term


@triton.jit
def _rounded(values: tensor, name: tl.constexpr) -> tensor:
    if name == "bfloat16":
        values = values.to(tl.bfloat16)
    elif name == "float16":
        values = values.to(tl.float16)
    return widen(values)


@triton.jit
def _halved(values: tensor) -> tensor:
    """The rows' sum as a tree. `tl.sum` only ever sees two entries, so the layout cannot change the order."""
    if values.shape[0] > 1:
        values = _halved(tl.sum(tl.reshape(values, (2, values.shape[0] // 2, values.shape[1])), 0))
    return values
