"""`fusenorm tune`: time launch shapes on scratch data, and keep those that beat the rules."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..bench.case import Arguments, Case, Maker, least_bytes
from ..bench.timing import gpu_us, rotation
from ..dispatch.core import forget_plans
from ..eager.equality import differing
from ..norm import KINDS, Norm
from ..runtime import tuning
from ..runtime.device import facts, identity
from ..runtime.private import interference
from ..runtime.threads import alongside
from ..runtime.trace import trace
from ..runtime.tuning import LaunchShape
from . import common

HELP = "time launch shapes on this GPU, and save those that beat the rules"

Timer = Callable[[Sequence[Callable[[], Any]]], float]

_GAIN = 0.98  # a winner takes at most this share of the rule's time, in the geometric mean over its cases
_LOSS = 1.02  # and at most this in any of them


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", metavar="TEXT", help="tune for the benchmark's cases whose name contains TEXT")
    parser.add_argument("--width", metavar="N", type=int, nargs="+", default=[], help="tune the norms at these widths")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    only, widths = args.only, args.width
    if any(width < 1 for width in widths):
        parser.error("--width: a width must be at least 1")
    cases = [case for width in widths for case in width_cases(width)]
    if only is not None or not widths:
        cases += common.cases(parser, ["ops"], [only or ""])["ops"]
    if not common.has_gpu(parser):
        return 1
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := facts(device).no_kernels or interference():
        print(f"{parser.prog}: no kernel can run, because {reason}", file=sys.stderr)
        return 1
    try:
        tune(cases, device)
    except (OSError, tuning.NewerFormat) as error:
        print(
            f"{parser.prog}: cannot write {tuning.path()}: {error}. FUSENORM_CACHE names another folder",
            file=sys.stderr,
        )
        return 1
    return 0


def width_cases(width: int) -> list[Case]:
    """Each norm at one width, with and without the add."""

    def make(kind: Any, adds: bool, new: Maker) -> Arguments:
        shape = (1, max(2**25 // width, 16), width)
        added = {"residual": new(*shape), "gate": new(1, 1, width)} if adds else {}
        return {"x": new(*shape), "norm": Norm(kind), "scale": new(1, 1, width), "shift": new(1, 1, width)} | added

    return [
        Case(f"{op}, {kind}, width {width}", op, partial(make, kind, bool(adds)), results=1 + adds)
        for kind in KINDS
        for adds, op in enumerate(("norm_modulate", "add_norm_modulate"))
    ]


def tune(cases: Sequence[Case], device: torch.device, timer: Timer = gpu_us) -> None:
    """Tune every kernel that the cases launch. Each outcome is saved as soon as it is known."""
    tuning.save(identity(device), {})  # a file that cannot be written should fail now
    kernels: dict[str, tuple[LaunchShape, list[Case]]] = {}
    for case in cases:
        with _using({}) as rules:
            case.fused(**case.make(Maker(device.type)))
        for kernel, rule in rules.items():
            kernels.setdefault(kernel, (rule, []))[1].append(case)
    for number, (kernel, (rule, own)) in enumerate(kernels.items(), 1):
        print(f"[{number}/{len(kernels)}] {kernel}", file=sys.stderr, flush=True)
        shapes = _around(rule)
        ratios = [_ratios(case, kernel, shapes, device, timer) for case in own]
        fair = [shape for shape in shapes if all(r.get(shape, 2.0) <= _LOSS for r in ratios)]
        means = {shape: statistics.geometric_mean(r[shape] for r in ratios) for shape in fair}
        best = min(means, key=means.__getitem__, default=rule)
        won = means.get(best, 1.0) <= _GAIN
        tuning.save(identity(device), {kernel: best if won else None})
        outcome = f"{best.rows} rows and {best.warps} warps take {means[best]:.0%} of the rule's time" if won else ""
        print(f"{kernel}: {outcome or 'the rule stays'}", flush=True)
    print(f"Saved for {identity(device)} in {tuning.path()}")


def _around(rule: LaunchShape) -> list[LaunchShape]:
    """The rule, and then each shape within a factor of two."""
    rows, warps = ([n, n // 2, 2 * n] for n in rule)
    shapes = itertools.starmap(LaunchShape, itertools.product(rows, warps))
    return [shape for shape in shapes if 0 < shape.rows <= tuning.MOST_ROWS and 0 < shape.warps <= tuning.MOST_WARPS]


def _ratios(
    case: Case, kernel: str, shapes: Sequence[LaunchShape], device: torch.device, timer: Timer
) -> dict[LaunchShape, float]:
    """Each shape's time over the first's. One that does not build, or that changes a bit, is left out."""

    def results() -> tuple[Any, list[str]]:
        with trace() as calls:
            return case.fused(**case.make(Maker(device.type))), [call.path for call in calls]

    def compile_ahead(shape: LaunchShape) -> None:
        with tuning.trying({kernel: shape}):
            forget_plans()  # or a quicker thread's plan would serve this call too
            case.fused(**sets[0])

    sets = [case.make(Maker(device.type)) for _ in range(rotation(least_bytes(case)))]
    if not facts(device).interpreted:
        with alongside([partial(compile_ahead, shape) for shape in shapes]):
            pass
    times, want = {}, None
    for shape in shapes:
        with _using({kernel: shape}):
            got = results()
            want = want or got
            if got[1] == want[1] and differing(got[0], want[0]) == 0:
                times[shape] = timer([partial(case.fused, **arguments) for arguments in sets])
    return {shape: time / times[shapes[0]] for shape, time in times.items()} if shapes[0] in times else {}


@contextlib.contextmanager
def _using(shapes: Mapping[str, LaunchShape]) -> Iterator[dict[str, LaunchShape]]:
    forget_plans()
    try:
        with tuning.trying(shapes) as rules:
            yield rules
    finally:
        forget_plans()
