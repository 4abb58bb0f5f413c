"""Whether an upstream function is still the one that a rewrite was written from.

A fingerprint is a hash of the function's syntax tree, without comments, docstrings and annotations.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import textwrap
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("fingerprints.json")
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


@functools.cache
def known() -> dict[str, dict[str, list[str]]]:
    """For each function's full name: its fingerprints, and the releases that have each."""
    table: dict[str, dict[str, list[str]]] = json.loads(FILE.read_text())
    return table


@functools.lru_cache(maxsize=256)
def is_known(function: Any, name: str) -> bool:
    """Whether `function` is the one that upstream has under this full name, in a version that has been read."""
    if not inspect.isfunction(function) or not name.endswith(f".{function.__qualname__}"):
        return False
    if function.__globals__.get("__name__", "").partition(".")[0] != name.partition(".")[0]:
        return False  # a copy in another package would call that one's helpers
    try:
        return fingerprint(function) in known().get(name, ())
    except (OSError, SyntaxError):  # there is no source to read
        return False


def fingerprint(function: Any) -> str:
    source = inspect.getsource(function.__code__)  # given the function, inspect would look through a wrapper
    return hashlib.sha256(repr(_essence(ast.parse(textwrap.dedent(source)))).encode()).hexdigest()[:16]


def _essence(node: Any) -> Any:
    """The tree as plain data. `ast.dump` would not do: its text changes between versions of Python."""
    if isinstance(node, list):
        return [
            _essence(item) for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return type(node).__name__, [(name, _essence(value)) for name, value in fields if value is not None and value != []]
