"""From the shapes and strides of a row operation to its launch."""

from __future__ import annotations

import math

from ...dispatch.addressing import grid_of, merge, transposed_view, view_of
from ...dispatch.operands import memory_by_field
from ...dispatch.tiling import row_picker, row_tiling, transposed_tiling
from ...eager.orders import mean_factor
from ...kernels.spec import Formula, View
from ...runtime.device import facts
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory, Shape
from .operands import MODULATIONS, RowOperands, stream_of, table_shape

_KERNEL = Kernel.beside(__name__, "row_kernel")
_STREAMS = ("residual", "x", "out", "residual_out", "passed_out")


def row_launch(
    operands: RowOperands, results: dict[str, Memory], shape: Shape, formula: Formula, eps: float, scale_offset: float
) -> Launch:
    """`results` describes `out`, and `residual_out` if the kernel is to write it."""
    memory = memory_by_field(operands) | results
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
    pick = row_picker(family, stream_of(operands), width, formula)
    if across:
        widened = formula.once or not facts(operands.x.device).packed_bf16
        itemsize = 4 if widened else stream_of(operands).itemsize
        tiling = transposed_tiling(width, formula.order, itemsize, operands.residual is not None, pick)
    else:
        tiling = row_tiling(width, formula.order, pick)
    if not across and dimensions[0].size < tiling.rows:
        dimensions.sort(key=lambda d: -min(d.size, tiling.rows))  # tile a longer dimension, to fill the tiles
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
    return Launch(_KERNEL, tuple(map(views.get, operands._fields)), arguments, programs, tiling.warps, formula.order)
