"""Benchmark results as tables."""

from __future__ import annotations

import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .cases import ADD_RMS

_NAMES = {"eager": "Eager", "compile": "torch.compile", "fusenorm": "fusenorm"}


def show(results: dict[str, Any]) -> None:
    console = Console(width=180, highlight=False, markup=False)
    console.print(", ".join(f"{name} {value}" for name, value in results["environment"].items()))
    (_show_ops if results["suite"] == "ops" else _show_models)(console, results)


def _show_ops(console: Console, results: dict[str, Any]) -> None:
    table = _table("Case", "Copy, us", *(f"{name}, us (differ)" for name in _NAMES.values()), "Of the limit", "Path")
    for case in results["cases"]:
        us = case["us"]
        times = [f"{us[name]:.1f} ({_share(case['differing'][name])})" for name in _NAMES]
        table.add_row(case["case"], f"{us['copy']:.1f}", *times, f"{us['copy'] / us['fusenorm']:.1%}", case["path"])
    console.print(table)
    if ratios := [c["us"]["fusenorm"] / c["us"]["compile"] for c in results["cases"] if c["case"].startswith(ADD_RMS)]:
        mean = statistics.geometric_mean(ratios)
        console.print(
            f"{ADD_RMS}: {mean:.2f} of torch.compile's time in the geometric mean, {max(ratios):.2f} at worst"
        )
    ours, theirs = results["host_us"]["norm_modulate"], results["host_us"]["F.rms_norm"]
    console.print(f"Host time per call: norm_modulate {ours:.1f} us, F.rms_norm {theirs:.1f} us, {ours / theirs:.2f}x")


def _show_models(console: Console, results: dict[str, Any]) -> None:
    table = _table("Model", "Run", "Wall, ms", "Speed-up", "Glue, ms", "Peak, MB", "First call, s", "Differ", "Path")
    for case in results["cases"]:
        for name, label in _NAMES.items():
            if name not in case["ms"]:
                continue
            ms, first = case["ms"][name], case["first_call_s"].get(name)
            table.add_row(
                case["case"] if name == "eager" else "",
                label,
                f"{ms:.1f}",
                f"{case['ms']['eager'] / ms:.2f}x",
                f"{case['glue_ms'][name]:.1f}",
                f"{case['peak_mb'][name]:.0f}",
                "" if first is None else f"{first:.1f}",
                _share(case["differing"][name]),
                case["path"] if name == "fusenorm" else "",
            )
    console.print(table)


def _table(first: str, *others: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in others), box=box.MARKDOWN)


def _share(share: float) -> str:
    """A share that is not zero never prints as zero."""
    return (
        "none" if share == 0 else "<0.01%" if share < 1e-4 else f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"
    )
