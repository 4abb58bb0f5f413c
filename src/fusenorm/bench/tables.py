"""Benchmark results as Markdown."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from .cases import ADD_RMS
from .contenders import EXACT
from .results import UNTIL_FULL_SPEED, Results

NAMES = {
    "eager": "Eager",
    "compile": "`torch.compile`",
    "liger": "Liger",
    "comfy_kitchen": "comfy-kitchen",
    "fusenorm": "fusenorm",
    "exact": "`fusenorm.compile`",
    "graphs": "`fusenorm.compile`, CUDA graphs",
    "backend": '`backend="fusenorm"`',
}
LARGE = 100e6  # bytes, from which a case should come close to the limit
_VIDEO = re.compile(r"(?P<video>.*), (?P<frames>\d+) frames")

Entry = dict[str, Any]


def show(results: Results) -> None:
    parts = [f"## {results['suite']}", ", ".join(f"{name} {value}" for name, value in results["environment"].items())]
    notes = [f"Failed: {name}: {why}" for name, why in results.get("failures", {}).items()]
    if cases := results["cases"]:
        tables = {"ops": _ops, "sweep": _sweep, "models": _models, "training": _training, "vae": _vae}
        parts += tables[results["suite"]](cases)
        notes += [f"Left out: {c['case']}, {NAMES[n]}: {why}" for c in cases for n, why in c.get("skipped", {}).items()]
        notes += _exceptions(cases)
    if us := results.get("group_norm_us"):
        notes += [
            f"GroupNorm of 128 x 1024 x 1024: a plain read takes {us['read']:.0f} us, and the statistics "
            f"{us['statistics']:.0f} us, which is {us['read'] / us['statistics']:.0%} of its speed. "
            f"The last pass takes {us['last pass']:.0f} us"
        ]
    if host := results.get("host_us"):
        ours, theirs = host["norm_modulate"], host["F.rms_norm"]
        notes += [f"Host time per call: norm_modulate {ours:.1f} us, F.rms_norm {theirs:.1f} us, {ours / theirs:.2f}x"]
    print("\n\n".join([*parts, _list(notes)]) + "\n")


def of_the_limit(case: Entry, name: str = "fusenorm") -> float:
    return float(case["us"]["copy"] / case["us"][name])


def speed_up(case: Entry, name: str = "fusenorm") -> float:
    times = case.get("us") or case["ms"]
    return float(times["eager"] / times[name])


def grouped(cases: Iterable[Entry], key: str) -> dict[Any, list[Entry]]:
    groups: dict[Any, list[Entry]] = {}
    for case in cases:
        groups.setdefault(case[key], []).append(case)
    return groups


def share(part: float) -> str:
    """A share that is not zero never prints as zero."""
    return (
        "none" if part == 0 else "<0.01%" if part < 1e-4 else f"{100 * part:.2g}%" if part < 0.0995 else f"{part:.0%}"
    )


def _ops(cases: list[Entry]) -> list[str]:
    parts = [_times(cases, "differing")]
    if ratios := [
        c["us"]["fusenorm"] / c["us"]["compile"]
        for c in cases
        if c["case"].startswith(ADD_RMS) and "compile" in c["us"]
    ]:
        mean = statistics.geometric_mean(ratios)
        parts += [f"{ADD_RMS}: {mean:.2f} of `torch.compile`'s time in the geometric mean, {max(ratios):.2f} at worst."]
    return parts


def _times(cases: list[Entry], beside: str) -> str:
    """Each contender's time, with its share of differing outputs or its error in brackets."""

    def cell(case: Entry, name: str) -> str:
        if name not in case["us"]:
            return ""
        if beside == "error":
            return f"{_us(case['us'][name])} ({case[beside][name]:.1e})"
        return _us(case["us"][name]) + (f" ({share(case[beside][name])})" if name not in ("eager", "fusenorm") else "")

    names = [name for name in NAMES if any(name in case["us"] for case in cases)]
    heads = [
        NAMES[n] + (" (error)" if beside == "error" else " (differ)" * (n not in ("eager", "fusenorm"))) for n in names
    ]
    rows = [[c["case"], _us(c["us"]["copy"]), *(cell(c, n) for n in names), f"{of_the_limit(c):.1%}"] for c in cases]
    return _table(["Case, us", "Copy", *heads, "Of the limit"], rows)


def _sweep(cases: list[Entry]) -> list[str]:
    def summary(own: list[Entry]) -> str:
        """For one formula at one width."""
        large = [f"{of_the_limit(case):.0%}" for case in own if case["bytes"] > LARGE]
        return " ".join([*large, f"({min(map(speed_up, own)):.1f}x)"]) if own else ""

    parts = []
    if widths := [case for case in cases if case["usual_rows"] is None]:
        series = list(grouped(widths, "series"))
        rows = [
            [str(width), *(summary(grouped(own, "series").get(name, [])) for name in series)]
            for width, own in sorted(grouped(widths, "width").items())
        ]
        parts += ["The share of the limit at 200 MB, and in brackets the least speed-up over eager at any row count."]
        parts += [_table(["Width", *series], rows)]
    if lengths := [case for case in cases if case["usual_rows"] is not None]:
        rows = [
            [c["case"], *(_us(c["us"][name]) for name in ("copy", "eager", "fusenorm")), f"{of_the_limit(c):.1%}"]
            for c in lengths
        ]
        parts += [_table(["Case, us", "Copy", "Eager", "fusenorm", "Of the limit"], rows)]
    return [*parts, _list(_sweep_checks(cases))]


def _sweep_checks(cases: list[Entry]) -> list[str]:
    checks = []
    if large := sorted((case for case in cases if case["bytes"] > LARGE), key=of_the_limit):
        below = sum(of_the_limit(case) < 0.9 for case in large)
        least = "; ".join(f"{of_the_limit(case):.1%} ({case['case']})" for case in large[:5])
        checks += [f"Of {len(large)} cases over 100 MB, {below} are below 90% of the limit. The least: {least}"]
    worst, slower = min(cases, key=speed_up), sum(speed_up(case) < 1 for case in cases)
    checks += [
        f"Of {len(cases)} cases, {slower} are slower than eager. "
        f"The worst takes {1 / speed_up(worst):.2f} of eager's time ({worst['case']})"
    ]
    for series, own in grouped(cases, "series").items():
        times, usual = {case["rows"]: case["us"]["fusenorm"] for case in own}, own[0]["usual_rows"]
        if usual in times and 10 * usual in times:
            checks += [f"{series}: ten times {usual} rows take {times[10 * usual] / times[usual]:.2f} times as long"]
    most = max(cases, key=lambda case: case["extra_bytes"])
    extra = f"up to {most['extra_bytes']} bytes ({most['case']})" if most["extra_bytes"] else "none"
    return [*checks, f"Memory beyond the outputs: {extra}"]


def _models(cases: list[Entry]) -> list[str]:
    first_calls = ["First call, s"] * ("first_call_s" in cases[0])

    def figures(case: Entry, name: str) -> list[str]:
        first = case.get("first_call_s", {}).get(name)
        return [
            f"{case['glue_ms'][name]:.1f}",
            f"{case['peak_mb'][name]:.0f}",
            *["" if first is None else f"{first:.1f}"] * len(first_calls),
            "" if name == "eager" else share(case["differing"][name]),
        ]

    rows = [[*_run(case, name), *figures(case, name)] for case in cases for name in NAMES if name in case["ms"]]
    heads = ["Model", "Run", "Wall, ms", "Speed-up", "Glue, ms", "Peak, MB", *first_calls, "Differ"]
    return [_table(heads, rows, 2), *_compilers(cases), *_until_full_speed(cases)]


def _until_full_speed(cases: list[Entry]) -> list[str]:
    rows = [[c["case"], *(f"{c[key]['exact']:.1f}" for key in UNTIL_FULL_SPEED)] for c in cases if "full_speed_s" in c]
    heads = ["`fusenorm.compile`, s", "First result", "Longest stall", "All stalls", "Until full speed"]
    return [_table(heads, rows)] if rows else []


def _compilers(cases: list[Entry]) -> list[str]:
    """Peaks are not compared, since PyTorch's CUDA graphs hold their memory between passes."""
    parts = []
    for key, what in {"ms": "time", "glue_ms": "glue", "first_call_s": "first call"}.items():
        both = [own for case in cases if {"exact", "compile"} <= (own := case.get(key, {})).keys()]
        if ratios := [own["exact"] / own["compile"] for own in both if own["exact"] and own["compile"]]:
            parts.append(f"{what} {statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f} at worst)")
    return [f"`fusenorm.compile` over `torch.compile`, in the geometric mean: {', '.join(parts)}."] if parts else []


def _vae(cases: list[Entry]) -> list[str]:
    """The table, and how time and memory grow between cases that differ only in their frames."""
    videos = [case | named.groupdict() for case in cases if (named := _VIDEO.fullmatch(case["case"]))]
    pairs = [pair for own in grouped(videos, "video").values() for pair in pairwise(own)]
    return _models(cases) + [_growth(short, long) for short, long in pairs]


def _growth(short: Entry, long: Entry) -> str:
    time = {name: long["ms"][name] / short["ms"][name] for name in ("eager", "fusenorm")}
    peak = {name: long["peak_mb"][name] - short["peak_mb"][name] for name in time}
    return (
        f"{long['video']}: {long['frames']} frames take {time['fusenorm']:.2f} times as long as {short['frames']} "
        f"(eager {time['eager']:.2f}). The peak grows by {peak['fusenorm']:.0f} MB (eager {peak['eager']:.0f}), "
        f"and the video itself by {long['output_mb'] - short['output_mb']:.0f} MB."
    )


def _training(cases: list[Entry]) -> list[str]:
    def figures(case: Entry, name: str) -> list[str]:
        loss, want = case["loss"][name], case["loss"]["eager"]
        verdict = f"{loss:.6f}" if name == "eager" else "equal" if loss == want else f"{loss - want:+.1e}"
        later = share(case["differing"][name]) if "differing" in case and name != "eager" else ""
        return [f"{case['peak_mb'][name]:.0f}", verdict, *[later] * len(runs)]

    runs = ["Differ at the end"] * any("differing" in case for case in cases)

    parts = []
    if operations := [case for case in cases if "us" in case]:
        parts += [_times(operations, "error")]
    for case in operations:
        if case["case"].startswith("Forward"):
            us = case["us"]
            ratios = [f"{us[n] / us['fusenorm']:.2f}x {NAMES[n]}" for n in NAMES if n in us and n != "fusenorm"]
            parts += [f"{case['case']}. fusenorm's speed is {', '.join(ratios)}."]
    if rows := [[*_run(c, name), *figures(c, name)] for c in cases for name in NAMES if name in c.get("ms", ())]:
        parts += [_table(["Model", "Run", "Wall, ms", "Speed-up", "Peak, MB", "First loss", *runs], rows, 2)]
    return parts


def _run(case: Entry, name: str) -> list[str]:
    first = name == "eager"
    return [
        case["case"] * first,
        NAMES[name],
        f"{case['ms'][name]:.1f}",
        "" if first else f"{speed_up(case, name):.2f}x",
    ]


def _exceptions(cases: list[Entry]) -> list[str]:
    """What the tables leave out, since it is the same in every case unless something is wrong."""
    paths = [
        f'{case["case"]}: path "{case["path"]}"' + "".join(f"; {n} {why}" for why, n in case.get("reasons", {}).items())
        for case in cases
        if case["path"] != "kernel"
    ]
    parts = {  # in training, only the compiler promises eager's gradients
        case["case"]: max(case["differing"].get(name, 0) for name in [*EXACT, *["fusenorm"] * ("loss" not in case)])
        for case in cases
        if "differing" in case
    }
    differ = [f"{name}: {share(part)} of fusenorm's outputs DIFFER" for name, part in parts.items() if part]
    same = ["None of fusenorm's outputs differ"] if parts else []
    unsteady = [
        f"{case['case']}: eager does not repeat itself ({share(part)} differ), so equality cannot be judged"
        for case in cases
        if (part := case.get("differing", {}).get("eager"))
    ]
    return [*(paths or ['Every case took the "kernel" path']), *(differ or same), *unsteady]


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1) -> str:
    """The first `texts` columns are aligned to the left."""
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (heads, *rows)]
    return "\n".join([lines[0], "|" + "---|" * texts + "--:|" * (len(heads) - texts), *lines[1:]])


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _us(time: float) -> str:
    return f"{time:.0f}" if time >= 1000 else f"{time:.1f}"
