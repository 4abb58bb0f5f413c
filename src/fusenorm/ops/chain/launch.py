"""From one loop of a chain, and the layouts of its tensors, to its launch."""

from __future__ import annotations

import importlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...dispatch.addressing import grid_of, merge, transposed_view, view_of
from ...dispatch.norms import order_on
from ...dispatch.tiling import WARP_LOAD, row_tiling
from ...eager.orders import mean_factor
from ...kernels.powers import ceil_power
from ...kernels.spec import Order, Piece, RowTiling, View
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory
from .operands import strides_by_axis
from .program import ORDERS, Loop
from .source import FUNCTION, Layout, run_of, source_of

WIDEST_TRANSPOSED = 256  # of a row that is read down its columns. Wider ones are made contiguous first
_WIDEST_SHORT = {"layer": 1023, "softmax": 2048}
_SMALLEST_PIECE = 32

logger = logging.getLogger("fusenorm")
_defined: dict[str, Any] = {}


@dataclass(frozen=True)
class _Written(Kernel):
    source: str = field(repr=False)
    keeps_subnormals = True

    def load(self) -> Any:
        if self.source not in _defined:
            logger.debug("wrote a kernel:\n%s", self.source)
            _defined[self.source] = importlib.import_module(self.module).define(self.function, self.source)
        return _defined[self.source]


def orders_of(loop: Loop, rows: int, device: torch.device) -> list[Order]:
    """For each step that sums. Raises `NoKernelOrder`."""
    return [order_on(device, ORDERS[step.op], math.prod(loop.inner), rows) for step in loop.sums().values()]


def loop_launch(
    loop: Loop, sizes: Sequence[int], operands: Sequence[Memory], stored: Sequence[Memory], device: torch.device
) -> Launch:
    """Its views are the loop's loads and then its stores. `stored` describes where each of the latter goes."""
    tensors = {f"x{i}": (operands[slot], frame) for i, slot, frame in loop.loads()}
    tensors |= {f"y{n}": (m, store.frame) for n, (m, store) in enumerate(zip(stored, loop.stores, strict=True))}
    strides = {name: strides_by_axis(frame, m.strides, sizes) for name, (m, frame) in tensors.items()}
    leading, width = tuple(sizes[: loop.leading]), math.prod(loop.inner)
    orders = orders_of(loop, rows := math.prod(leading), device)

    transposed = [name for name, steps in strides.items() if name[0] == "x" and is_transposed(steps, loop.leading)]
    tiling = _tiling(loop, orders, bool(transposed))
    leader = max(transposed or strides, key=lambda name: sum(map(bool, strides[name])))
    dimensions = merge(leading, strides, leader)
    if dimensions[0].size < tiling.rows and not transposed:
        dimensions.sort(key=lambda d: -min(d.size, tiling.rows))  # tile a longer dimension, to fill the tiles
    grid, programs = grid_of(dimensions, tiling, vectors=bool(transposed))

    views, columns = [], {name: steps[loop.leading :] for name, steps in strides.items()}
    for name, (m, frame) in tensors.items():
        axes = [axis for dimension in frame for axis in dimension]
        steps = [d.strides[name] for d in dimensions] if any(axis < loop.leading for axis in axes) else []
        run = math.prod(sizes[axis] for axis in axes if axis >= loop.leading)
        views.append(_down_columns(m, steps) if name in transposed and steps[0] == 1 else view_of(m, steps, 1, run))
    beside = Kernel.beside(__name__, FUNCTION)
    kernel = _Written(beside.module, beside.function, source_of(loop, Layout(tiling, orders, columns, transposed)))
    return Launch(kernel, tuple(views), (grid, mean_factor(rows, width), tiling, *orders), programs, tiling.warps)


def is_transposed(strides: Sequence[Any], leading: int) -> bool:
    """Whether, with these strides along a loop's axes, neighbours in memory are in neighbouring rows."""
    return strides[-1] not in (0, 1) and 1 in strides[:leading]


def _tiling(loop: Loop, orders: Sequence[Order], reads_down: bool) -> RowTiling:
    """Where adding up a short row's lanes would cost more than loading it, a few threads hold all of it.

    Otherwise a piece holds whole steps of every order, and whole pairs of sides.
    """
    width = math.prod(loop.inner)
    if loop.side is None and any(_SMALLEST_PIECE < width <= _WIDEST_SHORT.get(order.kind, 0) for order in orders):
        is_softmax = any(order.kind == "softmax" for order in orders)  # which has fewer registers to spare
        size = min(max(ceil_power(width) // (4 if is_softmax else 8), _SMALLEST_PIECE), WARP_LOAD)
        warps = 4 if reads_down else 1 if is_softmax else 2
        rows = warps * WARP_LOAD // size * (2 if reads_down and width <= 128 else 1)
        pieces = tuple(Piece(start, size, start + size > width) for start in range(0, width, size))
        return RowTiling(width, rows, warps, pieces)
    step, shape = max(4, 2 * run_of(loop), *(order.step for order in orders)), (32, 4) if reads_down else None
    return row_tiling(width, Order("layer", width, 1, step, 1), lambda rows, warps: shape or (rows, warps))


def _down_columns(m: Memory, leading: list[int]) -> View:
    """The stride of its columns is in the kernel's source."""
    view = transposed_view(m, leading, 0)
    return view._replace(strides=view.strides._replace(column=1))
