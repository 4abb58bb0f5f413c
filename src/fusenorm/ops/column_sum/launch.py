"""From the operands' shapes to the launches: one for PyTorch's blocks, and one that adds their sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...dispatch.addressing import view_of
from ...eager.reductions import column_order
from ...runtime.device import processors, resident_threads
from ...runtime.launch import Integer, Kernel, Launch, launcher_of
from ...runtime.layout import Memory
from ..chain.program import name_of
from .operands import ColumnOperands, ColumnOptions
from .spec import ColumnTiling

_KERNEL = Kernel.beside(__name__, "column_sum_kernel")
_TILE, _WARPS = 512, 2  # so each thread has eight columns
_OUT = len(ColumnOperands._fields)  # its place among the kernel's arguments

Run = Callable[[Tensor, list[int]], Tensor]  # takes the first operand, and the addresses of all


def order_on(device: torch.device, options: ColumnOptions, x: Memory) -> tuple[int, int]:
    return column_order(*options.extents(x.shape), processors(device), resident_threads(device))


def prepared(options: ColumnOptions, operands: Sequence[Memory], device: torch.device) -> Run:
    (groups, rows, width), (lanes, blocks) = options.extents(operands[0].shape), order_on(device, options, operands[0])
    result = Memory.dense(options.result(operands[0].shape), options.dtype)
    sums = Memory.dense((groups, blocks, width), torch.float32) if blocks > 1 else result

    def launcher(
        read: Sequence[Memory], out: Memory, rows: int, blocks: int, tiling: ColumnTiling
    ) -> Callable[[list[int]], None]:
        views = [view_of(m, [], 1, 1) for m in (*read, out)]
        arguments, programs = (
            (Integer(rows), Integer(blocks), width, tiling),
            groups * blocks * -(-width // tiling.columns),
        )
        launch = Launch(_KERNEL, (*views[:-1], *[None] * (_OUT - len(read)), views[-1]), arguments, programs, _WARPS)
        return launcher_of(launch, device, [*range(len(read)), _OUT])

    tiling = ColumnTiling(lanes, 4, _TILE // lanes, 4, name_of(options.scaled), name_of(options.dtype))
    first = launcher(operands, sums, rows, blocks, tiling)
    second = (
        launcher([sums], result, blocks, 1, ColumnTiling(lanes, 1, _TILE // 4 // lanes, 16)) if blocks > 1 else None
    )

    def run(x: Tensor, addresses: list[int]) -> Tensor:
        partial = x.new_empty(sums.shape, dtype=sums.dtype)
        first([*addresses, partial.data_ptr()])
        if second is None:
            return partial
        total = x.new_empty(result.shape, dtype=result.dtype)
        second([partial.data_ptr(), total.data_ptr()])
        return total

    return run
