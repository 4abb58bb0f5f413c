"""From the shapes and strides of a backward to its launches, and to where each wanted gradient ends up.

Each program loops over the longest leading dimension. If an operand is broadcast along it, as a weight is, the programs
sum its gradient and the fold kernel adds their partial sums. Any other gradient is stored row by row. Where the outcome
is still larger than the operand, PyTorch sums the rest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ...dispatch.addressing import Dimension, divisor_of, merge, too_large, view_of
from ...dispatch.operands import memory_by_field, present
from ...kernels.spec import Grid, View
from ...runtime.launch import Integer, Kernel, Launch
from ...runtime.layout import Memory, Shape
from ..rope.launch import rotation_of
from ..rope.spec import Rotation
from ..row.operands import MODULATIONS
from .operands import QUANTITIES, BackwardOperands, BackwardOptions, Wanted
from .spec import BackwardTiling, Derivative
from .tiling import WIDEST, Rows, backward_tiling, fold_tiling

_KERNEL = Kernel.beside(__name__, "backward_kernel")
_FOLD_KERNEL = Kernel.beside(__name__, "fold_kernel", "kernel_fold")
_SUMMED = ("gate", "weight", "bias", "scale", "shift")
_BY_ROW = ("stream", "branch", *MODULATIONS)
_FIELDS = (*BackwardOperands._fields, *(f"{name}_grad" for name in _BY_ROW), "sums")
_MOST_FOLDS = 8
_ROWS = "rows"  # among the layouts: that of a dense buffer with the result's shape


class Buffer(NamedTuple):
    """A contiguous tensor that each call allocates."""

    shape: Shape
    dtype: torch.dtype


class Source(NamedTuple):
    """The buffer that a gradient comes from."""

    buffer: int
    strides: Shape | None  # None if the buffer is the gradient. Else the gradient's, along the buffer's dimensions


class BackwardLaunches(NamedTuple):
    """The main launch takes the operands' addresses and then those of `buffers[:stored]`, at `slots`.

    If there is a fold, it takes those of `buffers[stored - 1:]`.
    """

    main: Launch
    slots: list[int]
    fold: Launch | None
    buffers: list[Buffer]
    stored: int
    sources: list[Source]


class _Target(NamedTuple):
    """A wanted gradient."""

    key: str  # its name among the layouts and strides, beside the operands' fields
    quantity: str
    dtype: torch.dtype
    shape: Shape
    as_rows: Shape  # the same, but with the heads flattened if a row spans them


class _Space(NamedTuple):
    """The kernel's coordinates, from the fastest on. Their strides are by operand field or `_Target.key`."""

    inner: Dimension | None  # a token's heads, where each is a row of its own
    along: Dimension  # the tokens. A program loops over these and `inner`
    outer: list[Dimension]  # fixed within a program. With an index, the first is the row of the tables
    width: int
    columns: dict[str, int]  # strides

    @property
    def heads(self) -> int:
        return 1 if self.inner is None else self.inner.size

    def view(self, key: str, m: Memory, run: int, entry: int | None = None) -> View:
        leading = [d.strides[key] for d in (self.inner, self.along, *self.outer) if d is not None]
        return view_of(m, leading, self.columns[key], run, entry)


def beyond_kernel(options: BackwardOptions, o: BackwardOperands) -> str | None:
    """Why the kernel cannot take this backward, if it cannot."""
    wanted, shape = [Wanted(*w) for w in options.wanted], _row_shape(options, o)
    if any(w.quantity in ("cos", "sin") for w in wanted):
        return "a RoPE table needs a gradient"
    if not shape or options.grows:
        return "the result has no dimensions, or is larger than the stream"
    if any(t is not None and t.shape != shape[-1:] for t in (o.weight, o.bias)):
        return "the norm's weight or bias is not one vector"
    if (options.kind is not None or o.cos is not None) and shape[-1] > WIDEST:
        return f"its rows have more than {WIDEST} columns"
    if o.cos is not None and options.interleaved and o.x.shape[-1] % 2:
        return "the head size is odd"
    if len(set(options.entries)) > 1:
        return "the tables differ in their number of rows"
    return too_large((*shape[:-1], max(options.entries, default=1), shape[-1]))


def backward_launches(options: BackwardOptions, o: BackwardOperands) -> BackwardLaunches:
    """With a norm across heads, the heads of x and of the incoming gradient must lie end to end."""
    shape = _row_shape(options, o)
    targets = _targets(options, o, shape)
    memory = _layouts(options, o, targets, shape)
    space = _space(options, o, memory, targets, shape)
    summed = [t for t in targets if t.quantity in _SUMMED and not space.along.strides[t.key]]
    derivative = _derivative(options, o, space, summed)
    tiling, aim = backward_tiling(_rows(options, o, space, derivative), o.x.device)
    grid, programs = _grid(space, tiling, aim)

    views = {field: _input_view(options, field, memory[field], space, derivative.rotation) for field, _ in present(o)}
    buffers: list[Buffer] = []
    sources: dict[str, Source] = {}
    for quantity in _BY_ROW:
        if own := [t for t in targets if t.quantity == quantity and t not in summed]:
            buffer, strides = _row_buffer(own, memory, shape)
            views[f"{quantity}_grad"] = space.view(_ROWS, memory[_ROWS]._replace(dtype=buffer.dtype), space.width)
            sources |= {t.key: Source(len(buffers), s) for t, s in zip(own, strides, strict=True)}
            buffers.append(buffer)
    if summed:
        buffers.append(Buffer((len(derivative.summed), programs, space.width), torch.float32))
        views["sums"] = view_of(Memory.dense(*buffers[-1]), [space.width, programs * space.width], 1, space.width)
    arguments = (grid, float(options.eps), float(options.scale_offset), derivative, tiling)
    main = Launch(_KERNEL, tuple(map(views.get, _FIELDS)), arguments, programs * tiling.splits, tiling.warps)

    stored, jobs = len(buffers), []
    for target in summed:
        buffer, own_strides, groups = _fold_buffer(target, space)
        sources[target.key] = Source(len(buffers), own_strides)
        buffers.append(buffer)
        jobs.append((groups, derivative.summed.index(target.quantity) * programs))
    fold = _fold_launch(buffers[stored - 1 :], jobs, o.x.device) if jobs else None
    slots = list(map(_FIELDS.index, views))
    return BackwardLaunches(main, slots, fold, buffers, stored, [sources[t.key] for t in targets])


def _targets(options: BackwardOptions, o: BackwardOperands, shape: Shape) -> list[_Target]:
    targets = []
    for i, wanted in enumerate(map(Wanted._make, options.wanted)):
        own = wanted.shape(options, o)
        as_rows = shape if options.across_heads and wanted.quantity == "stream" else own
        targets.append(_Target(f"result {i}", wanted.quantity, wanted.dtype, own, as_rows))
    return targets


def _layouts(options: BackwardOptions, o: BackwardOperands, targets: list[_Target], shape: Shape) -> dict[str, Memory]:
    """The layout of each operand, of a dense buffer with one row for each row, and of each wanted gradient."""
    memory = memory_by_field(o) | {_ROWS: Memory.dense(shape, torch.float32)}
    if options.across_heads:
        memory |= {field: _flattened(memory[field]) for field in ("out_grad", "stream")}
    return memory | {t.key: Memory.dense(t.as_rows, t.dtype) for t in targets}


def _space(
    options: BackwardOptions, o: BackwardOperands, memory: dict[str, Memory], targets: list[_Target], shape: Shape
) -> _Space:
    """Choose the kernel's coordinates. Programs loop over the longest one that no indexed table steps along."""
    strides = {key: m.broadcast(len(shape)) for key, m in memory.items()}
    if o.indices is not None:
        strides["indices"] = [*memory["indices"].broadcast(len(shape) - 1), 0]
    if options.across_heads:
        strides |= {field: [*(s := memory[field].broadcast(4))[:2], s[3]] for field in ("cos", "sin")}
    quantities = {field: QUANTITIES.get(field, field) for field, _ in present(o)} | {t.key: t.quantity for t in targets}
    indexed = [key for key, quantity in quantities.items() if options.is_indexed(quantity, o)]
    entries = dict.fromkeys(strides, 0)
    for key in indexed:  # [B, K, D]: the index, and not the token, steps along K
        entries[key], strides[key][-2] = strides[key][-2], 0
    heads = shape[2] if o.cos is not None and not options.across_heads else 1

    outer = merge(shape[: -2 if heads > 1 else -1], strides, _ROWS)
    shared = [d for d in outer if not any(d.strides[key] for key in indexed)]
    along = max(shared, key=lambda d: d.size, default=Dimension(1, dict.fromkeys(strides, 0)))
    if shared:
        outer.remove(along)
    if o.indices is not None:
        outer.insert(0, Dimension(max(options.entries, default=1), entries))
    inner = Dimension(heads, {key: s[2] for key, s in strides.items()}) if heads > 1 else None
    return _Space(inner, along, outer, shape[-1], {key: s[-1] for key, s in strides.items()})


def _derivative(options: BackwardOptions, o: BackwardOperands, space: _Space, summed: list[_Target]) -> Derivative:
    kind = options.kind and ("layer" if options.kind == "layer" else "rms")
    quantities = tuple(quantity for quantity in _SUMMED if any(t.quantity == quantity for t in summed))
    steady = tuple(f for f in ("gate", "gate_term", "scale", "scale_term") if not space.along.strides.get(f))
    return Derivative(kind, options.unit_offset, options.adds, quantities, steady, _rotation(options, o))


def _rows(options: BackwardOptions, o: BackwardOperands, space: _Space, derivative: Derivative) -> Rows:
    """What the tiling depends on: chiefly the bytes that the loop loads for each column."""
    left_out = ("weight", "bias", "indices", *derivative.steady)
    sizes = {field: t.itemsize for field, t in present(o) if field not in left_out}
    cached = 0
    if derivative.rotation and derivative.rotation.shared_tables:
        cached = (sizes.pop("cos") + sizes.pop("sin")) // (1 if options.per_channel or not options.interleaved else 2)
    whole = options.kind is not None or o.cos is not None
    return Rows(space.width, whole, sum(sizes.values()), cached, space.heads, options.interleaved)


def _grid(space: _Space, tiling: BackwardTiling, aim: int) -> tuple[Grid, int]:
    """The grid, and its programs for each split of the columns. In all there are about `aim`, if the rows allow."""
    rows, outer = space.along.size * space.heads, [d.size for d in space.outer]
    sharing = max(min(aim // (math.prod(outer) * tiling.splits), -(-rows // tiling.rows)), 1)
    return Grid(Integer(rows), tuple(map(divisor_of, [sharing, *outer][:-1]))), sharing * math.prod(outer)


def _input_view(options: BackwardOptions, field: str, m: Memory, space: _Space, rotation: Rotation | None) -> View:
    if field in ("weight", "bias"):
        return view_of(m, [], space.columns[field], space.width)
    if field in ("cos", "sin") and rotation is not None:
        return space.view(field, m, rotation.pairs, m.broadcast(4)[2] if options.across_heads else None)
    if field == "indices":
        return space.view(field, m, 1, max(options.entries, default=1))
    return space.view(field, m, space.width)


def _row_buffer(targets: list[_Target], memory: dict[str, Memory], shape: Shape) -> tuple[Buffer, list[Shape | None]]:
    """Where the kernel stores one quantity row by row, and `Source.strides` for each gradient that comes from there."""
    if len(targets) == 1 and math.prod(targets[0].shape) == math.prod(shape):
        return Buffer(targets[0].shape, targets[0].dtype), [None]
    return Buffer(shape, torch.float32), [tuple(memory[t.key].broadcast(len(shape))) for t in targets]


def _fold_buffer(target: _Target, space: _Space) -> tuple[Buffer, Shape | None, int]:
    """Where the fold stores a summed gradient, its `Source.strides`, and how many rows the fold leaves of it."""
    kept = [d for d in space.outer if d.size > 1]
    while kept and not kept[0].strides[target.key]:  # these programs' sums are adjacent, so the fold adds them too
        del kept[0]
    shape = (*(d.size for d in reversed(kept)), space.width)
    strides = (*(d.strides[target.key] for d in reversed(kept)), space.columns[target.key])
    if list(strides) == Memory.dense(shape, torch.float32).broadcast(len(shape)):
        return Buffer(target.shape, target.dtype), None, math.prod(shape[:-1])
    return Buffer(shape, torch.float32), strides, math.prod(shape[:-1])


def _fold_launch(buffers: list[Buffer], jobs: list[tuple[int, int]], device: torch.device) -> Launch:
    """`buffers[0]` holds the partial sums. Each other one has a job: its number of rows, and its first row of sums."""
    _, programs, width = buffers[0].shape
    views: list[View | None] = [view_of(Memory.dense(*buffer), [width], 1, width) for buffer in buffers]
    described, passed = [], 0
    for groups, first_row in jobs:
        described.append(tuple(map(Integer, (passed, groups, first_row, programs // groups))))
        passed += groups
    tiling, warps = fold_tiling(width, device)
    views += [None] * (_MOST_FOLDS - len(jobs))
    return Launch(_FOLD_KERNEL, tuple(views), (tuple(described), tiling), passed * -(-width // tiling.columns), warps)


def _row_shape(options: BackwardOptions, o: BackwardOperands) -> Shape:
    shape = tuple(o.x.shape)
    return (*shape[:2], shape[2] * shape[3]) if options.across_heads else shape


def _flattened(m: Memory) -> Memory:
    batch, length, heads, size = m.shape
    return m._replace(shape=(batch, length, heads * size), strides=(*m.strides[:2], m.strides[3 if size > 1 else 2]))


def _rotation(options: BackwardOptions, o: BackwardOperands) -> Rotation | None:
    if o.cos is None or o.sin is None:
        return None
    return rotation_of(o.x, o.cos, o.sin, options.interleaved, options.across_heads, options.per_channel)
