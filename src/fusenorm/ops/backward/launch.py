"""From the shapes and strides of a backward to its launches, and to where each wanted gradient ends up.

Programs run along the longest dimension. A gradient whose operand is broadcast along it is summed by the programs and
then folded. Any other is stored for each row. Where that is not yet the operand's shape, PyTorch sums the rest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ...dispatch.addressing import Dimension, divisor_of, merge, too_large, view_of
from ...dispatch.operands import present
from ...kernels.spec import Grid, View
from ...runtime.launch import Integer, Kernel, Launch
from ...runtime.layout import Memory, Shape
from ..rope.launch import rotation_of
from ..rope.spec import Rotation
from ..row.operands import MODULATIONS
from .operands import BackwardOperands, BackwardOptions, Wanted
from .spec import Derivative
from .tiling import WIDEST, Rows, backward_tiling, fold_tiling

_KERNEL = Kernel.beside(__name__, "backward_kernel")
_FOLD_KERNEL = Kernel.beside(__name__, "fold_kernel", "kernel_fold")
_SUMMED = ("gate", "weight", "bias", "scale", "shift")
_BY_ROW = ("stream", "branch", *MODULATIONS)
_FIELDS = (*BackwardOperands._fields, *(f"{name}_grad" for name in _BY_ROW), "sums")
_MOST_FOLDS = 8


class Source(NamedTuple):
    """The buffer that a gradient comes from."""

    buffer: int
    strides: Shape | None  # None if it is the gradient. Otherwise the gradient's own, along the buffer's dimensions


class BackwardLaunches(NamedTuple):
    """The main launch takes the operands' addresses and then those of `buffers[:stored]`, at `slots`.

    If there is a fold, it takes those of `buffers[stored - 1:]`.
    """

    main: Launch
    slots: list[int]
    fold: Launch | None
    buffers: list[tuple[Shape, torch.dtype]]
    stored: int
    sources: list[Source]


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
    """Across heads, x and the incoming gradient must have heads that lie end to end."""
    wanted, shape = [Wanted(*w) for w in options.wanted], _row_shape(options, o)
    width, shapes = shape[-1], [w.shape(options, o) for w in wanted]
    memory = {field: Memory.of(t) for field, t in present(o)} | {"rows": Memory.dense(shape, torch.float32)}
    if options.across_heads:
        memory |= {f: _flattened(memory[f]) for f in ("out_grad", "stream")}
        shapes = [shape if w.quantity == "stream" else own for w, own in zip(wanted, shapes, strict=True)]
    names = [f"{w.quantity} {i}" for i, w in enumerate(wanted)]
    memory |= {name: Memory.dense(own, w.dtype) for name, w, own in zip(names, wanted, shapes, strict=True)}
    indexed = [f for f in memory if options.is_indexed(f.split()[0].removesuffix("_term"), o)]
    dimensions, columns, heads = _dimensions(options, o, memory, shape, indexed)

    along = dimensions[1] if heads > 1 else dimensions[0]
    summed = [w.quantity in _SUMMED and not along.strides[name] for name, w in zip(names, wanted, strict=True)]
    quantities = tuple(q for q in _SUMMED if any(s and w.quantity == q for s, w in zip(summed, wanted, strict=True)))
    steady = tuple(field for field in ("gate", "gate_term", "scale", "scale_term") if not along.strides.get(field))
    kind = options.kind and ("layer" if options.kind == "layer" else "rms")
    derivative = Derivative(kind, options.unit_offset, options.adds, quantities, steady, _rotation(options, o))
    moving = {field: t.itemsize for field, t in present(o) if field not in ("weight", "bias", "indices", *steady)}
    cached = moving["cos"] + moving["sin"] if derivative.rotation and derivative.rotation.shared_tables else 0
    cached //= 1 if options.per_channel or not options.interleaved else 2
    loaded = sum(size for field, size in moving.items() if not (cached and field in ("cos", "sin")))
    whole = options.kind is not None or o.cos is not None
    tiling, aim = backward_tiling(Rows(width, whole, loaded, cached, heads, options.interleaved), o.x.device)
    outer = dimensions[1 + (heads > 1) :]
    rows, others = along.size * heads, math.prod(d.size for d in outer)
    extents = [max(min(aim // (others * tiling.splits), -(-rows // tiling.rows)), 1), *(d.size for d in outer)]
    programs = math.prod(extents)

    def view(field: str, m: Memory) -> View:
        leading = [d.strides[field] for d in dimensions] if field not in ("weight", "bias") else []
        if field in ("cos", "sin") and derivative.rotation is not None:
            entry = m.broadcast(4)[2] if options.across_heads else None
            return view_of(m, leading, columns[field], derivative.rotation.pairs, entry)
        count = max(options.entries, default=1) if field == "indices" else None
        return view_of(m, leading, columns[field], 1 if field == "indices" else width, count)

    views = {field: view(field, memory[field]) for field, _ in present(o)}
    buffers: list[tuple[Shape, torch.dtype]] = []
    sources: dict[int, Source] = {}
    for quantity in _BY_ROW:
        if own := [i for i, w in enumerate(wanted) if w.quantity == quantity and not summed[i]]:
            direct = len(own) == 1 and math.prod(shapes[own[0]]) == math.prod(shape)
            dtype = wanted[own[0]].dtype if direct else torch.float32
            views[f"{quantity}_grad"] = view("rows", memory["rows"]._replace(dtype=dtype))
            for i in own:
                sources[i] = Source(len(buffers), None if direct else tuple(memory[names[i]].broadcast(len(shape))))
            buffers.append((wanted[own[0]].shape(options, o) if direct else shape, dtype))
    if quantities:
        buffers.append(((len(quantities), programs, width), torch.float32))
        views["sums"] = view_of(Memory.dense(*buffers[-1]), [width, programs * width], 1, width)
    grid = Grid(Integer(rows), tuple(map(divisor_of, extents[:-1])))
    arguments = (grid, float(options.eps), float(options.scale_offset), derivative, tiling)
    main = Launch(_KERNEL, tuple(map(views.get, _FIELDS)), arguments, programs * tiling.splits, tiling.warps)

    stored, jobs = len(buffers), []
    for i in (i for i, is_summed in enumerate(summed) if is_summed):
        kept = [d for d in outer if d.size > 1]
        while kept and not kept[0].strides[names[i]]:
            del kept[0]
        left = (*(d.size for d in reversed(kept)), width)
        strides = (*(d.strides[names[i]] for d in reversed(kept)), columns[names[i]])
        direct = list(strides) == Memory.dense(left, torch.float32).broadcast(len(left))
        sources[i] = Source(len(buffers), None if direct else strides)
        buffers.append((shapes[i], wanted[i].dtype) if direct else (left, torch.float32))
        jobs.append((math.prod(left[:-1]), quantities.index(wanted[i].quantity) * programs))
    fold = _fold(buffers[stored - 1 :], jobs, o.x.device) if jobs else None
    slots = list(map(_FIELDS.index, views))
    return BackwardLaunches(main, slots, fold, buffers, stored, [sources[i] for i in range(len(wanted))])


def _dimensions(
    options: BackwardOptions, o: BackwardOperands, memory: dict[str, Memory], shape: Shape, indexed: list[str]
) -> tuple[list[Dimension], dict[str, int], int]:
    """The kernel's coordinates, each operand's column stride, and the heads that the first coordinate counts, or 1."""
    strides = {field: m.broadcast(len(shape)) for field, m in memory.items()}
    if o.indices is not None:
        strides["indices"] = [*memory["indices"].broadcast(len(shape) - 1), 0]
    if options.across_heads:
        strides |= {field: [*(s := memory[field].broadcast(4))[:2], s[3]] for field in ("cos", "sin")}
    entries = dict.fromkeys(strides, 0)
    for field in indexed:  # [B, K, D]: the index, and not the token, steps along K
        entries[field], strides[field][-2] = strides[field][-2], 0
    heads = shape[2] if o.cos is not None and not options.across_heads else 1

    dimensions = merge(shape[: -2 if heads > 1 else -1], strides, "rows")
    shared = [d for d in dimensions if not any(d.strides[field] for field in indexed)]
    first = max(shared, key=lambda d: d.size, default=Dimension(1, dict.fromkeys(strides, 0)))
    if shared:
        dimensions.remove(first)
    if o.indices is not None:
        dimensions.insert(0, Dimension(max(options.entries, default=1), entries))
    within = [Dimension(heads, {field: s[2] for field, s in strides.items()})] if heads > 1 else []
    return [*within, first, *dimensions], {field: s[-1] for field, s in strides.items()}, heads


def _fold(buffers: list[tuple[Shape, torch.dtype]], jobs: list[tuple[int, int]], device: torch.device) -> Launch:
    """The first buffer is the partial sums. A job is the groups of one of the others, and its first row of sums."""
    _, programs, width = buffers[0][0]
    views: list[View | None] = [view_of(Memory.dense(*buffer), [width], 1, width) for buffer in buffers]
    described, passed = [], 0
    for groups, first_row in jobs:
        described.append(tuple(map(Integer, (passed, groups, first_row, programs // groups))))
        passed += groups
    fold, warps = fold_tiling(width, device)
    views += [None] * (_MOST_FOLDS - len(jobs))
    return Launch(_FOLD_KERNEL, tuple(views), (tuple(described), fold), passed * -(-width // fold.columns), warps)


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
