"""The fold kernel: it adds up the partial sums that the backward kernel's programs left, always in the same order."""

import triton
import triton.language as tl
from triton.language import tensor

from ...kernels.memory import block_at, load_wide, store, zeros
from ...kernels.spec import View
from .spec import FoldTiling

Job = tuple[tensor, tensor, tensor, tensor]  # its first group, its groups, its first row of `sums`, and rows per group


@triton.jit
def fold_kernel(
    sums: "View", out0: "View", out1: "View | None", out2: "View | None", out3: "View | None",
    out4: "View | None", out5: "View | None", out6: "View | None", out7: "View | None",
    jobs: "tuple[Job, ...]", tiling: "FoldTiling",
) -> None:  # fmt: skip
    """Job i writes `out{i}`. Each row of that is the sum of one group of consecutive rows of `sums`."""
    blocks: tl.constexpr = (tiling.width + tiling.columns - 1) // tiling.columns
    group, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * tiling.columns
    _fold(sums, out0, jobs, 0, group, first, tiling)
    _fold(sums, out1, jobs, 1, group, first, tiling)
    _fold(sums, out2, jobs, 2, group, first, tiling)
    _fold(sums, out3, jobs, 3, group, first, tiling)
    _fold(sums, out4, jobs, 4, group, first, tiling)
    _fold(sums, out5, jobs, 5, group, first, tiling)
    _fold(sums, out6, jobs, 6, group, first, tiling)
    _fold(sums, out7, jobs, 7, group, first, tiling)


@triton.jit
def _fold(
    sums: "View", out: "View | None", jobs: "tuple[Job, ...]", i: tl.constexpr,
    group: tensor, first: tensor, tiling: "FoldTiling",
) -> None:  # fmt: skip
    if out is not None:
        first_group, groups, first_row, count = jobs[i]
        own = group - first_group
        if (own >= 0) & (own < groups):
            ragged: tl.constexpr = tiling.width % tiling.columns != 0
            total = zeros(tiling.rows, tiling.columns)
            for start in range(0, count, tiling.rows):
                rows = start + tl.arange(0, tiling.rows)[:, None]
                place = ((own.to(tl.int64) * count + first_row + rows,), rows < count)
                total += load_wide(sums, block_at(place, first, tiling.columns, tiling.width, ragged))
            block = block_at(((own,), tl.full((1, 1), 1, tl.int1)), first, tiling.columns, tiling.width, ragged)
            store(out, block, tl.sum(total, 0, keep_dims=True))
