"""`fusenorm bench sweep`: a copy, eager and fusenorm over many widths and row counts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..norm import Norm
from ..runtime.trace import trace
from . import cases
from .case import Arguments, Case, Maker, least_bytes, tensors_in
from .timing import copy_us, differing_share, gpu_us, peak_bytes, rotation

WIDTHS = (
    64, 128, 256, 512, 768, 1024, 1152, 1536, 2048, 2240,
    2432, 3072, 3840, 4096, 5120, 5376, 7168, 8192, 12288, 16384,
)  # fmt: skip
_LARGE = 200e6  # bytes
_REPLAYS = 7


@dataclass(frozen=True)
class Point(Case):
    """A case, and where it lies in the sweep. A series with a `usual` row count keeps to one width."""

    series: str = ""
    rows: int = 1
    width: int = 1
    usual: int | None = None


def _modulate(rows: int, width: int, new: Maker) -> Arguments:
    return {"x": new(1, rows, width), "norm": Norm("layer"), "scale": new(1, 1, width), "shift": new(1, 1, width)}


def _add_modulate(rows: int, width: int, new: Maker) -> Arguments:
    return _modulate(rows, width, new) | {"residual": new(1, rows, width), "gate": new(1, 1, width)}


def _add_rms(rows: int, width: int, new: Maker) -> Arguments:
    return {"residual": new(1, rows, width), "x": new(1, rows, width), "norm": Norm("rms_unfused", new(width))}


def _across_widths(rows: int | None) -> list[Point]:
    """At this many rows, or at as many as move 200 MB."""
    points = []
    for series, op, make, results in (
        ("LayerNorm + modulate", "norm_modulate", _modulate, 1),
        ("Gated add + LayerNorm + modulate", "add_norm_modulate", _add_modulate, 2),
        ("Add + written-out RMSNorm", "add_norm_modulate", _add_rms, 2),
    ):
        for width in WIDTHS:
            n = rows or round(_LARGE / (4 * results * width))
            points.append(Point(f"{series}, {n} x {width}", op, partial(make, n, width), results, series, n, width))
    return points


def _across_rows(series: str, usual: int, width: int, case_of: Callable[[int], Case]) -> list[Point]:
    points = []
    for n in [*(8**power for power in range(6) if 8**power <= usual // 2), usual, 3 * usual, 10 * usual]:
        case = case_of(n)
        points.append(Point(f"{series}, {n} x {width}", case.op, case.make, case.results, series, n, width, usual))
    return points


# Cases that share a kernel lie far apart, so that two processes do not compile it at the same time.
WIDTH_CASES = [point for rows in (512, 1, 32, None) for point in _across_widths(rows)]
ROW_CASES = [
    *_across_rows(
        "Wan add + norm + modulate", 32760, 1536, lambda n: cases.row_cases("", partial(cases.wan, n, 1536))[1]
    ),
    *_across_rows("Flux norm + modulate", 4096, 3072, lambda n: cases.row_cases("", partial(cases.flux, n))[0]),
    *_across_rows(
        "RoPE, norm per head", 4608, 3072, lambda n: Case("", "norm_rope", partial(cases.rope, n, 24, False))
    ),
]
CASES = [*WIDTH_CASES, *ROW_CASES]


def warm_ups(case: Point) -> dict[str, float]:
    return {"fusenorm": least_bytes(case)}


def measure(case: Point, device: str) -> dict[str, Any]:
    moved, new = least_bytes(case), Maker(device)
    sets = [case.make(new) for _ in range(rotation(moved))]
    with trace() as calls:
        got = case.fused(**sets[0])
    outputs, differ = sum(t.nbytes for t in tensors_in(got)), differing_share(got, case.eager(**sets[0]))
    extra = peak_bytes(partial(case.fused, **sets[0])) - outputs
    contenders = {"eager": case.eager, "fusenorm": case.fused}
    times = {name: gpu_us([partial(f, **arguments) for arguments in sets], _REPLAYS) for name, f in contenders.items()}
    return {
        "case": case.name,
        "series": case.series,
        "rows": case.rows,
        "width": case.width,
        "usual_rows": case.usual,
        "bytes": moved,
        "path": calls[0].path,
        "us": {"copy": copy_us(moved, device)} | times,
        "differing": {"fusenorm": differ},
        "extra_bytes": extra,
    }
