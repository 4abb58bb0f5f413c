"""`fusenorm export-solution`: a FlashInfer-Bench Solution that carries the modules it runs on."""

from __future__ import annotations

import argparse
import ast
import importlib.util
from pathlib import Path
from typing import Any

from .. import __version__
from . import common

HELP = "write add + RMSNorm as a FlashInfer-Bench Solution"

DEFINITION = "fused_add_rmsnorm_h7168"
_ROOT = Path(__file__).parents[1]
_ENTRY = "fusenorm.compat.flashinfer_bench"
_NOT_IMPORTED = ["fusenorm.ops.row.kernel", "fusenorm.dispatch.library"]  # by the entry, but needed when it runs
_MAIN = f'''"""{DEFINITION}, by fusenorm {__version__}."""

import torch

from .{_ENTRY} import run

if not hasattr(torch.ops.fusenorm, "compute"):  # an installed fusenorm keeps its operators
    from .fusenorm.dispatch import library

__all__ = ["run"]
'''


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", default="-", help="the JSON file to write; without one, it is printed")
    parser.add_argument("--name", default="fusenorm_add_rmsnorm", help="the Solution's name (default: %(default)s)")
    parser.add_argument("--author", default="fusenorm", help="its author (default: %(default)s)")
    parser.add_argument("--hardware", nargs="+", default=["NVIDIA_H100"], help="its targets (default: NVIDIA_H100)")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    name, author, hardware = args.name, args.author, args.hardware
    for flag, values in (("--name", [name]), ("--author", [author]), ("--hardware", hardware)):
        if not all(map(str.strip, values)):
            parser.error(f"{flag} must not be empty")
    common.check_destination(parser, "file", args.file)
    common.write(solution(name, author, hardware), args.file)
    return 0


def solution(name: str, author: str, hardware: list[str]) -> dict[str, Any]:
    """The Solution's JSON. It needs PyTorch and Triton, and no installed fusenorm."""
    files = {"main.py": _MAIN} | dict(sorted(_sources().items()))
    return {
        "name": name,
        "definition": DEFINITION,
        "author": author,
        "description": f"fusenorm {__version__} (MIT licence): one Triton launch with the bits of the reference.",
        "spec": {
            "language": "triton",
            "target_hardware": hardware,
            "entry_point": "main.py::run",
            "dependencies": ["torch", "triton"],
            "destination_passing_style": False,
        },
        "sources": [{"path": path, "content": content} for path, content in files.items()],
    }


def _sources() -> dict[str, str]:
    """The entry's module and all that it imports from the package. Their imports are relative, so they run anywhere."""
    sources: dict[str, str] = {}
    waiting = [_ENTRY, *_NOT_IMPORTED]
    while waiting:
        module = waiting.pop()
        stem = _ROOT.parent.joinpath(*module.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        path = file.relative_to(_ROOT.parent).as_posix()
        if path in sources or not file.is_file():  # the second is a name inside a module
            continue
        package = module.rpartition(".")[0]
        waiting += [package] if package else []
        if stem.is_dir():  # a package's own imports would bring in the rest of the library
            sources[path] = f'"""Part of fusenorm {__version__}."""\n'
            continue
        sources[path] = file.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(sources[path])):
            if isinstance(node, ast.ImportFrom) and node.level:
                imported = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                waiting += [imported, *(f"{imported}.{alias.name}" for alias in node.names)]
    return sources
