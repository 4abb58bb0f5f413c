"""Reading compact RoPE tables. With A tables, pair n takes column n // A of table n % A.

Each table's strides select the token's row along that table's axis. A thread holds a run of adjacent pairs, which need
a few adjacent columns of each table. It loads those and selects among the values: a select of pointers breaks AMD.
"""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import Place, addresses
from ...kernels.spec import View
from ...kernels.stream import Pieces
from .spec import Rotation


@triton.jit
def gather(
    table0: "View", table1: "View | None", table2: "View | None",
    place: "Place", first: tensor, size: tl.constexpr, rotation: "Rotation",
) -> tensor:  # fmt: skip
    """[heads, size] entries. `first` is the number of each head's first pair. A negative pair's entry is undefined."""
    axes: tl.constexpr = rotation.axes
    run: tl.constexpr = min(size, 8)
    slots = run * tl.arange(0, size // run)[None, :]
    raised = (first + slots + axes.pad * axes.count).to(tl.uint32)  # unsigned division is quicker
    column, phase = (raised // axes.count).to(tl.int32) - axes.pad, (raised % axes.count).to(tl.int32)

    columns = (_columns(table0, 0, place, slots, column, phase, run, rotation),)  # type: Pieces
    if table1 is not None:
        columns += (_columns(table1, 1, place, slots, column, phase, run, rotation),)
    if table2 is not None:
        columns += (_columns(table2, 2, place, slots, column, phase, run, rotation),)
    entries = ()  # type: Pieces
    for k in tl.static_range(run):
        entry = columns[k % axes.count][k // axes.count]
        for other in tl.static_range(1, len(columns)):
            entry = tl.where(phase == other, columns[(k + other) % axes.count][k // axes.count], entry)
        entries += (entry,)
    return tl.reshape(_stack(entries, 0, 1), (first.shape[0], size))


@triton.jit
def _columns(
    table: "View", number: tl.constexpr, place: "Place", slots: tensor, column: tensor, phase: tensor,
    run: tl.constexpr, rotation: "Rotation",
) -> "Pieces":  # fmt: skip
    """The entries of one table that each run needs."""
    axes: tl.constexpr = rotation.axes
    count: tl.constexpr = axes.count
    passed = phase > number  # the run starts after this table's turn
    column += passed.to(tl.int32)
    slots += number - phase + tl.where(passed, count, 0)
    token = (tl.zeros((1, 1), tl.int32),) + place[0][1:]
    pointers = addresses(table, (token, column, passed))
    loaded = ()  # type: Pieces
    for j in tl.static_range((run + count - 1) // count):
        wanted = place[1] & (column >= -j) & (slots < rotation.pairs - j * count)
        loaded += (tl.load(pointers + j * table.strides.column, wanted),)
    return loaded


@triton.jit
def _stack(parts: "Pieces", first: tl.constexpr, step: tl.constexpr) -> tensor:
    """parts[first::step] along new last dimensions, in order."""
    if first + step >= len(parts):
        stacked = parts[first]
    else:
        stacked = tl.join(_stack(parts, first, 2 * step), _stack(parts, first + step, 2 * step))
    return stacked
