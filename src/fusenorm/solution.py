"""`fusenorm export-solution`: a FlashInfer-Bench Solution that carries the modules it runs on."""

from __future__ import annotations

import ast
import importlib.util
from pathlib import Path
from typing import Any

from . import __version__

DEFINITION = "fused_add_rmsnorm_h7168"
_ROOT = Path(__file__).parent
_ENTRY = "fusenorm.compat.flashinfer_bench"
_LOADED_BY_NAME = ["fusenorm.kernels.row"]
_MAIN = f'''"""{DEFINITION}, by fusenorm {__version__}."""

from .{_ENTRY} import run

__all__ = ["run"]
'''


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
    waiting = [_ENTRY, *_LOADED_BY_NAME]
    while waiting:
        module = waiting.pop()
        stem = _ROOT.parent.joinpath(*module.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        path = file.relative_to(_ROOT.parent).as_posix()
        if path in sources or not file.is_file():  # the second is a name inside a module
            continue
        if stem.is_dir():  # a package's own imports would bring in the rest of the library
            sources[path] = f'"""Part of fusenorm {__version__}."""\n'
            continue
        sources[path] = file.read_text(encoding="utf-8")
        package = module.rpartition(".")[0]
        waiting += [package, "fusenorm"]
        for node in ast.walk(ast.parse(sources[path])):
            if isinstance(node, ast.ImportFrom) and node.level:
                imported = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                waiting += [imported, *(f"{imported}.{alias.name}" for alias in node.names)]
    return sources
