"""Benchmark results as SVG plots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from .contenders import EXACT
from .results import Results
from .tables import LARGE, NAMES, Entry, grouped, of_the_limit, share, speed_up

_STYLES = {  # colours that stay apart with any colour vision, and a marker each
    "eager": ("#8c8c8c", "x"),
    "compile": ("#e69f00", "s"),
    "liger": ("#009e73", "^"),
    "comfy_kitchen": ("#cc79a7", "D"),
    "fusenorm": ("#0072b2", "o"),
    **dict.fromkeys(EXACT, ("#56b4e9", "P")),
}
_SETTINGS: Any = {
    "font.size": 9,
    "svg.fonttype": "none",  # text stays text, and the file small
    "svg.hashsalt": "fusenorm",  # the same results give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


def draw(results: Results, folder: Path) -> list[Path]:
    """Write the plots that these results allow, and return their paths."""
    paths = []
    with rc_context(_SETTINGS):
        for name, figure in figures(results):
            paths.append(folder / f"{name}.svg")
            figure.savefig(paths[-1], metadata={"Date": None, "Creator": None})
    return paths


def figures(results: Results) -> Iterator[tuple[str, Figure]]:
    cases = results["cases"]
    plots: dict[str, list[tuple[str, Callable[[list[Entry]], Figure], list[Entry]]]] = {
        "ops": [("ops", _shares, cases)],
        "training": [("training", _shares, [case for case in cases if "us" in case])],
        "sweep": [
            ("rows", _rows, [case for case in cases if case.get("usual_rows")]),
            ("widths", _widths, [c for c in cases if not c.get("usual_rows") and c.get("bytes", 0) > LARGE]),
        ],
        "models": [
            ("models", _models, cases),
            ("compilers", _models, [case for case in cases if {"compile", "exact"} <= case.get("ms", {}).keys()]),
        ],
        "vae": [("vae", _models, cases)],
    }
    for name, plot, own in plots[results["suite"]]:
        if own:
            figure = plot(own)
            figure.supxlabel(results["environment"]["device"], x=0.99, ha="right", size=7, color="#666666")
            yield name, figure


def _shares(cases: list[Entry]) -> Figure:
    figure = Figure((8, 1.1 + 0.19 * len(cases)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=0.8)
    for name, (colour, marker) in _STYLES.items():
        if shares := {row: of_the_limit(case, name) for row, case in enumerate(cases) if name in case["us"]}:
            axes.scatter(
                list(shares.values()), list(shares), s=20, color=colour, marker=marker, label=_label(name), zorder=2
            )
    _label_rows(axes, cases)
    axes.set(xlabel="Share of the limit: a copy's time over the operation's", xlim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid()
    return _with_legend(figure, axes)


def _rows(cases: list[Entry]) -> Figure:
    series = grouped(cases, "series")
    figure = Figure((1 + 2.5 * max(len(series), 2), 3.3), layout="constrained")
    panels = figure.subplots(1, len(series), sharey=True, squeeze=False)[0]
    for axes, (title, own) in zip(panels, series.items(), strict=True):
        rows = [case["rows"] for case in own]
        for name in ("eager", "fusenorm"):
            colour, marker = _STYLES[name]
            axes.loglog(rows, [case["us"][name] for case in own], color=colour, marker=marker, ms=4, label=_label(name))
        axes.loglog(rows, [case["us"]["copy"] for case in own], "k--", linewidth=0.8, label="Copy")
        axes.axvline(own[0]["usual_rows"], color="black", linestyle=":", linewidth=0.8, label="The usual size")
        axes.set_title(title, size=9)
        axes.set_xlabel(f"Rows of {own[0]['width']}")
        axes.minorticks_off()
        axes.grid()
    panels[0].set_ylabel("Time, us")
    return _with_legend(figure, panels[0])


def _widths(cases: list[Entry]) -> Figure:
    figure = Figure((8, 3.3), layout="constrained")
    axes = figure.subplots()
    for (series, own), (colour, marker) in zip(
        grouped(cases, "series").items(), reversed(_STYLES.values()), strict=False
    ):
        widths, shares = [case["width"] for case in own], [of_the_limit(case) for case in own]
        axes.plot(widths, shares, color=colour, marker=marker, ms=4, linewidth=1, label=series)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="Width", ylabel="fusenorm's share of the limit at 200 MB", ylim=(0, 1.1))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid()
    return _with_legend(figure, axes)


def _models(cases: list[Entry]) -> Figure:
    figure = Figure((9, 1.2 + 0.42 * len(cases)), layout="constrained")
    speeds, changes = figure.subplots(1, 2, sharey=True)
    for name, offset in (("compile", -0.28), ("fusenorm", 0), *((name, 0.28) for name in EXACT)):
        if own := {row + offset: case for row, case in enumerate(cases) if name in case["ms"]}:
            gains, parts = [speed_up(c, name) for c in own.values()], [c["differing"][name] for c in own.values()]
            style = {"height": 0.27, "color": _STYLES[name][0], "label": _label(name)}
            bars = speeds.barh(list(own), [gain - 1 for gain in gains], left=1, **style)
            speeds.bar_label(bars, [f"{gain:.2f}x" for gain in gains], padding=2, size=7)
            changes.bar_label(changes.barh(list(own), parts, **style), list(map(share, parts)), padding=2, size=7)
    _label_rows(speeds, cases)
    speeds.axvline(1, color="black", linewidth=0.8)
    speeds.margins(x=0.2)
    speeds.set_xlabel("Speed-up over eager")
    changes.set(xlabel="Outputs that differ from eager's", xlim=(0, 1.05))
    changes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    return _with_legend(figure, speeds)


def _label(name: str) -> str:
    return NAMES[name].replace("`", "")


def _label_rows(axes: Any, cases: Sequence[Entry]) -> None:
    axes.set_yticks(range(len(cases)), [case["case"] for case in cases], size=8)
    axes.set_ylim(len(cases) - 0.4, -0.6)


def _with_legend(figure: Figure, axes: Any) -> Figure:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=5)
    return figure
