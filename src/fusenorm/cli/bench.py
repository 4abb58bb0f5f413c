"""`fusenorm bench`."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import common

HELP = "time eager, torch.compile and fusenorm in one run"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        nargs="+",
        choices=["ops", "sweep", "training", "models", "vae", "all"],
        help="single operations; many widths and row counts; backward and LoRA steps; a few blocks of real models; "
        "whole VAEs and UNets",
    )
    parser.add_argument(
        "--only", metavar="TEXT", action="append", help="run only the cases whose name contains TEXT; can be repeated"
    )
    parser.add_argument(
        "--json",
        metavar="FILE",
        nargs="?",
        const="-",
        help="write the results to FILE, a folder for several suites; without one, print them and no table",
    )
    parser.add_argument("--plot", metavar="FOLDER", help="draw the results as SVG files in FOLDER")
    parser.add_argument(
        "--from", metavar="PATH", dest="stored", action="append", help="read stored results in place of measuring"
    )
    parser.add_argument("--no-compile", action="store_true", help="time no model with torch.compile")
    first = parser.add_mutually_exclusive_group()
    first.add_argument(
        "--first-call",
        metavar="TEXT",
        action="append",
        help="time the first call only of models whose name contains TEXT; can be repeated",
    )
    first.add_argument("--no-first-call", action="store_true", help="time no model's first call")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from ..bench.suites import SUITES
    from ..bench.tables import show

    suites = [name for name in SUITES if name in args.suite or "all" in args.suite]
    if args.plot is not None:
        common.check_installed(parser, ["matplotlib"])
        common.make_folder(parser, "--plot", Path(args.plot))
    if (measured := _stored(parser, args, suites) if args.stored else _measured(parser, args, suites)) is None:
        return 1
    if args.json == "-":
        common.write(measured if len(suites) > 1 else measured[0], "-")
    else:
        for results in measured:
            show(results)
    if args.plot is not None:
        from ..bench.plots import draw

        for path in [path for results in measured for path in draw(results, Path(args.plot))]:
            print(f"Drew {path}", file=sys.stderr)
    failures = sum(len(results.get("failures", ())) for results in measured)
    if failures and not args.stored:
        print(f"{parser.prog}: {failures} of the cases failed", file=sys.stderr)
        return 1
    return 0


def _measured(parser: argparse.ArgumentParser, args: argparse.Namespace, suites: list[str]) -> list[Any] | None:
    from ..bench import run
    from ..bench.example import Example
    from ..bench.suites import matching, packages_for

    chosen = common.cases(parser, suites, args.only or [""])
    for cases in chosen.values():
        for case in list(cases):
            if missing := [name for name in getattr(case, "needs", ()) if importlib.util.find_spec(name) is None]:
                print(f"Left out: {case.name}. It needs {missing[0]}, which the field extra installs", file=sys.stderr)
                cases.remove(case)
    if args.no_compile:
        for cases in chosen.values():
            cases[:] = [replace(case, compiled=False) if isinstance(case, Example) else case for case in cases]
    first_calls = [] if args.no_first_call else matching(chosen.get("models", []), args.first_call or [""])
    if absent := [text for text in args.first_call or () if text and not matching(first_calls, [text])]:
        parser.error(f"--first-call: no model that is run contains {absent[0]!r}")
    common.check_installed(parser, packages_for(chosen))
    files = {} if args.json in (None, "-") else dict.fromkeys(suites, args.json)
    if len(files) > 1:
        common.make_folder(parser, "--json", Path(args.json))
        files = {suite: str(Path(args.json, f"{suite}.json")) for suite in suites}
    for file in files.values():
        common.check_destination(parser, "--json", file)
    if not common.has_gpu(parser):
        return None
    common.make_folder(parser, "the cache, which FUSENORM_CACHE can move", run.cache_folder())
    measured = {}
    for results in run.run(chosen, first_calls, "cuda"):
        measured[results["suite"]] = results
        if files:
            common.write(results, files[results["suite"]])
    return [measured[suite] for suite in suites if suite in measured]


def _stored(parser: argparse.ArgumentParser, args: argparse.Namespace, suites: list[str]) -> list[Any]:
    from ..bench.results import load

    if args.only or args.json is not None or args.first_call or args.no_first_call or args.no_compile:
        parser.error("--from measures nothing, so it goes only with --plot")
    try:
        found = [results for path in args.stored for results in load(Path(path))]
    except (OSError, ValueError) as error:
        parser.error(f"--from: {error}")
    if not (stored := [results for suite in suites for results in found if results["suite"] == suite]):
        parser.error(f"--from: there are no results of {' or '.join(suites)} in {' or '.join(args.stored)}")
    return stored
