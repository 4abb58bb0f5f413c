"""Launch shapes of the weight-norm kernel. Sizes are rounded to powers of two, so a model's layers share kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ...kernels.powers import ceil_power
from ...runtime.tuning import picker
from .spec import WeightTiling

_PROGRAMS = 256  # enough to keep a GPU's memory busy


@dataclass(frozen=True)
class Weight:
    count: int  # of norms
    length: int  # of the row that each is taken over
    last: bool  # the kept dimension is the last, so the matrix of rows is column-major
    backward: bool
    itemsize: int


def weight_tilings(weight: Weight, device: torch.device) -> list[WeightTiling]:
    return [_tuned(tiling, weight, device) for tiling in (_last if weight.last else _first)(weight)]


def _first(weight: Weight) -> list[WeightTiling]:
    padded = ceil_power(weight.length)
    lanes = min(padded, 256)
    if padded <= 8192:
        rows = max((256 if weight.count > 4096 else 32) // padded, 1)  # a small weight is quickest in many programs
        warps, depth = min(max(padded // 1024, 1), 8), 4 if padded > 4096 else 1  # many loads are slow to compile
        return [WeightTiling("whole", lanes, lanes, rows, warps, depth, loads=padded // lanes // depth)]
    if weight.count >= _PROGRAMS or padded <= 32768:
        return [WeightTiling("whole", lanes, lanes, 1, 8, depth=8, loads=4, looped=True)]
    taken = min(max(ceil_power(weight.count), 8), 32)
    return [
        WeightTiling("sum", lanes, taken, 1, 1, depth=64, loads=1, looped=True, prefetch=4),
        WeightTiling("scale", lanes, lanes, 1, 4, depth=16, loads=1),
    ]


def _last(weight: Weight) -> list[WeightTiling]:
    padded, count = ceil_power(weight.length), ceil_power(weight.count)
    lanes = min(padded, 64)
    if padded <= 1024:
        rows = min(max(32 // weight.itemsize, 1024 // padded), count)
        warps = min(max(rows * padded // 512, 1), 8)
        return [WeightTiling("whole", lanes, lanes, rows, warps, depth=1, loads=padded // lanes)]
    if padded <= 4096 and count >= 8 * _PROGRAMS and weight.itemsize == 4:
        if weight.backward:  # two operands do not fit in registers, but part of them stays cached
            return [WeightTiling("whole", lanes, lanes, 32, 16, depth=1, loads=8, looped=True, spares_cache=True)]
        return [WeightTiling("whole", lanes, lanes, 8, 16, depth=4, loads=padded // 256)]  # 8 rows fill a sector
    rows = min(count, 32)
    if count >= 1024:
        summing = WeightTiling("sum", lanes, 1, 512, 4, depth=1, loads=4, looped=True, prefetch=4)
    else:
        summing = WeightTiling("sum", lanes, 32 // rows, rows, 1, depth=64, loads=1, looped=True, prefetch=4)
    return [summing, WeightTiling("scale", lanes, lanes, rows, 4, depth=64 // rows, loads=1)]


def _tuned(tiling: WeightTiling, weight: Weight, device: torch.device) -> WeightTiling:
    """The kernel's name is a key of the tuning file, so it must not change."""
    family = "weight norm" + " backward" * weight.backward + (" last" if weight.last else " first")
    size = f"{ceil_power(weight.count)} x {ceil_power(weight.length)}"
    rows, warps = picker(device, f"{family}, {size}, {8 * weight.itemsize} bits, {tiling.stage}")(
        tiling.rows, tiling.warps
    )
    return replace(tiling, rows=rows, warps=warps)
