"""Launch shapes of the backward and fold kernels. They fix the order of sums, so they are never tuned."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...kernels.powers import ceil_power, floor_power
from ...runtime.device import processors, shared_memory
from .spec import BackwardTiling, FoldTiling

WIDEST = 16384  # a program holds a whole row
_TILE = 2048  # elements, where rows are short
_IN_FLIGHT = 50_000  # bytes per multiprocessor. On an H100, both fewer and more are slower


class Rows(NamedTuple):
    width: int
    whole: bool  # a program needs all of a row
    loaded: int  # bytes per column that come from DRAM
    cached: int  # bytes per column, at most, that come from cache: RoPE tables that all heads share
    inner: int  # heads per token, where each head is a row
    interleaved: bool


def backward_tiling(rows: Rows, device: torch.device) -> tuple[BackwardTiling, int]:
    """The launch shape, and how many programs to aim for. They should all fit on the GPU at once."""
    held = rows.width if rows.whole else min(rows.width, 512)
    size, warps = (min(ceil_power(held), 512), 4) if held <= 2048 else (1024, 8) if held <= 8192 else (2048, 16)
    pieces = -(-held // size)
    height = floor_power(max(_TILE // (size * pieces), 1))
    if rows.inner > 1:  # heads share their tables through L1, which a prefetch bypasses
        height, resident, prefetch = (2 * height, 3, 1) if rows.interleaved else (height, 5, 1)
    else:
        tile = height * size * pieces
        resident = min(max(_IN_FLIGHT // (2 * tile * rows.loaded), 1), 3)
        room = shared_memory(device) * 7 // 8 // resident
        prefetch = min(room // (tile * (rows.loaded + rows.cached)), 2) + 1
    tiling = BackwardTiling(
        rows.width, height, warps, size, pieces, -(-rows.width // (size * pieces)), prefetch, rows.inner
    )
    return tiling, processors(device) * resident


def fold_tiling(width: int, device: torch.device) -> tuple[FoldTiling, int]:
    """The tile and its warps."""
    columns = min(ceil_power(max(width // processors(device), 8)), 1024)
    return FoldTiling(width, 8192 // columns, columns), 8
