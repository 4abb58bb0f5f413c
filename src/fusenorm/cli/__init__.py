"""The command line. Each command is one file, which has its `HELP`, `add_options(parser)` and `main(parser, args)`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from typing import Any

from .. import __version__
from . import bench, check, export_solution, install_comfyui, tune, verify

_COMMANDS: dict[str, Any] = {
    "check": check,
    "verify": verify,
    "bench": bench,
    "tune": tune,
    "export-solution": export_solution,
    "install-comfyui": install_comfyui,
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name from a file may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("fusenorm", description="Fused transformer glue with eager PyTorch's bits.")
    parser.add_argument("--version", action="version", version=f"fusenorm {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    parsers = {name: subparsers.add_parser(name, help=command.HELP) for name, command in _COMMANDS.items()}
    for name, command in _COMMANDS.items():
        command.add_options(parsers[name])
    args = parser.parse_args(argv)
    status: int = _COMMANDS[args.command].main(parsers[args.command], args)
    return status
