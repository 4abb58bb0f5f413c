"""The command line: `fusenorm check` and `fusenorm bench`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from . import __version__
from .bench.check import check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fusenorm", description="Fused transformer glue with eager PyTorch's bits.")
    parser.add_argument("--version", action="version", version=f"fusenorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="show versions, the device and the self-check's verdicts")
    bench = commands.add_parser("bench", help="time eager, torch.compile and fusenorm in one run")
    bench.add_argument("suite", choices=["ops", "models"], help="single operations, or a few blocks of real models")
    bench.add_argument("--only", metavar="TEXT", default="", help="run only the cases whose name contains TEXT")
    bench.add_argument(
        "--json", metavar="FILE", nargs="?", const="-", help="write the results to FILE, or print them and no table"
    )
    args = parser.parse_args(argv)
    return check() if args.command == "check" else _bench(bench, args.suite, args.only, args.json)


def _bench(parser: argparse.ArgumentParser, suite: str, only: str, destination: str | None) -> int:
    needed = ["rich"] * (destination != "-") + ["diffusers"] * (suite == "models")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        parser.error(f"it needs {' and '.join(missing)}, which the bench extra installs")
    from .bench import results

    cases = results.cases_of(suite, only)
    if not cases:
        parser.error(
            f"--only: no case contains {only!r}. They are:\n" + "\n".join(c.name for c in results.cases_of(suite))
        )
    if destination not in (None, "-") and (
        Path(destination or "").is_dir() or not Path(destination or "").parent.is_dir()
    ):
        parser.error(f"--json: {destination} is not a file in a folder that exists")
    if not torch.cuda.is_available():
        print("fusenorm bench: it needs a CUDA GPU, and PyTorch sees none", file=sys.stderr)
        return 1
    measured = results.measure(suite, cases)
    if destination == "-":
        print(json.dumps(measured, indent=1))
        return 0
    if destination is not None:
        Path(destination).write_text(json.dumps(measured, indent=1) + "\n")
    from .bench.tables import show

    show(measured)
    return 0
