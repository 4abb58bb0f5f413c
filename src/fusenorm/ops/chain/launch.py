"""From one loop of a chain, and the layouts of its tensors, to its launch."""

from __future__ import annotations

import importlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...dispatch.addressing import grid_of, merge, view_of
from ...dispatch.norms import order_on
from ...dispatch.tiling import row_tiling
from ...eager.orders import mean_factor
from ...kernels.spec import Order
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory
from .operands import strides_by_axis
from .program import ORDERS, Loop
from .source import FUNCTION, run_of, source_of

logger = logging.getLogger("fusenorm")
_defined: dict[str, Any] = {}


@dataclass(frozen=True)
class _Written(Kernel):
    source: str = field(repr=False)

    def load(self) -> Any:
        if self.source not in _defined:
            logger.debug("wrote a kernel:\n%s", self.source)
            _defined[self.source] = importlib.import_module(self.module).define(self.function, self.source)
        return _defined[self.source]


def orders_of(loop: Loop, rows: int, device: torch.device) -> list[Order]:
    """For each step that sums. Raises `NoKernelOrder`."""
    return [order_on(device, ORDERS[step.op], math.prod(loop.inner), rows) for step in loop.steps if step.op in ORDERS]


def loop_launch(
    loop: Loop, sizes: Sequence[int], operands: Sequence[Memory], stored: Sequence[Memory], device: torch.device
) -> Launch:
    """Its views are the loop's loads and then its stores. `stored` describes where each of the latter goes."""
    tensors = {f"x{i}": (operands[slot], frame) for i, slot, frame in loop.loads()}
    tensors |= {f"y{n}": (m, store.frame) for n, (m, store) in enumerate(zip(stored, loop.stores, strict=True))}
    strides = {name: strides_by_axis(frame, m.strides, sizes) for name, (m, frame) in tensors.items()}
    leading, width = tuple(sizes[: loop.leading]), math.prod(loop.inner)
    orders = orders_of(loop, rows := math.prod(leading), device)

    # A piece must hold whole steps of every order, and whole pairs of sides.
    step = max(4, 2 * run_of(loop), *(order.step for order in orders))
    tiling = row_tiling(width, Order("layer", width, 1, step, 1), lambda rows, warps: (rows, warps))
    leader = max(strides, key=lambda name: sum(map(bool, strides[name])))
    dimensions = merge(leading, strides, leader)
    if dimensions[0].size < tiling.rows:
        dimensions.sort(key=lambda d: -min(d.size, tiling.rows))  # tile a longer dimension, to fill the tiles
    grid, programs = grid_of(dimensions, tiling, vectors=False)

    views, columns = [], {name: steps[loop.leading :] for name, steps in strides.items()}
    for name, (m, frame) in tensors.items():
        axes = [axis for dimension in frame for axis in dimension]
        steps = [d.strides[name] for d in dimensions] if any(axis < loop.leading for axis in axes) else []
        views.append(view_of(m, steps, 1, math.prod(sizes[axis] for axis in axes if axis >= loop.leading)))
    beside = Kernel.beside(__name__, FUNCTION)
    kernel = _Written(beside.module, beside.function, source_of(loop, tiling, columns))
    return Launch(kernel, tuple(views), (grid, mean_factor(rows, width), tiling, *orders), programs, tiling.warps)
