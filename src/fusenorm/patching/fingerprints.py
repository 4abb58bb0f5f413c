"""Whether an upstream function is still the one that a rewrite was written from.

A fingerprint is a hash of the function's syntax tree, without comments, docstrings and annotations. Models copy
each other's classes, so a function elsewhere is known too if it has that source and its globals do what upstream's do.
"""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import hashlib
import inspect
import json
import linecache
import logging
import pkgutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from ..runtime.dynamo import constant

FILE = Path(__file__).with_name("fingerprints.json")
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


@functools.cache
def known() -> dict[str, dict[str, list[str]]]:
    """For each function's full name: its fingerprints, and the releases that have each."""
    table: dict[str, dict[str, list[str]]] = json.loads(FILE.read_text())
    return table


@functools.lru_cache(maxsize=512)
def is_known(function: Any, name: str) -> bool:
    """Whether `function` is the one that upstream has under this full name, in a version that has been read.

    An exact copy counts, wherever it is and whatever its class is called.
    """
    if name not in names_of(function):
        return False
    if f"{function.__globals__.get('__name__')}.{function.__qualname__}" == name:
        return True
    try:
        owner = pkgutil.resolve_name(name.rpartition(".")[0])
        return _is_copy(function, vars(owner if inspect.ismodule(owner) else sys.modules[owner.__module__]))
    except (AttributeError, ImportError, OSError, SyntaxError):  # upstream or a helper's source is missing
        return False


def names_of(function: Any) -> list[str]:
    """The full names of the upstream functions that have this one's source."""
    try:
        found = fingerprint(function) if inspect.isfunction(function) else None
    except (OSError, SyntaxError):  # there is no source to read
        return []
    return [name for name, fingerprints in known().items() if found in fingerprints]


def home_of(cls: type, method: str) -> Any:
    """The Python module in which a known method finds its helpers: upstream's, or that of a copy."""
    return sys.modules[_home_name(cls, method)]


@constant
def _home_name(cls: type, method: str) -> str:
    name: str = getattr(cls, method).__globals__["__name__"]
    return name


def fingerprint(function: Any) -> str:
    source = inspect.getsource(function.__code__)  # given the function, inspect would look through a wrapper
    return hashlib.sha256(repr(_essence(ast.parse(textwrap.dedent(source)))).encode()).hexdigest()[:16]


def _is_copy(function: Any, upstream: dict[str, Any]) -> bool:
    """Whether a function with upstream's source also means the same by each name. `upstream` has the globals there."""
    code, own = function.__code__, function.__globals__
    if code.co_freevars or getattr(sys.modules.get(own.get("__name__")), "__dict__", {}) is not own:
        return False  # `home_of` could not find what it reads
    steps = [step for part in _nested(code) for step in dis.get_instructions(part)]
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    if any(step.opname == "IMPORT_NAME" for step in steps):
        names.add("__package__")  # where a relative import starts
    if not all(_alike(own.get(name), upstream.get(name), code.co_names) for name in names):
        return False
    return own["__name__"].partition(".")[0] == upstream["__name__"].partition(".")[0] or _runs_its_source(code)


def _alike(own: Any, upstream: Any, attributes: tuple[str, ...]) -> bool:
    """Whether two globals do the same, for code that reads no more than these attributes."""
    if own is upstream or type(own) is not type(upstream):
        return own is upstream
    if inspect.isfunction(own):
        return fingerprint(own) == fingerprint(upstream) and _is_copy(own, upstream.__globals__)
    if inspect.isclass(own):
        return all(_alike(getattr(own, name, None), getattr(upstream, name, None), ()) for name in attributes)
    return isinstance(own, logging.Logger) or (isinstance(own, (int, float, str)) and own == upstream)


def _runs_its_source(code: CodeType) -> bool:
    """A user's file may have been edited since it was imported. A notebook compiles each statement alone."""
    text, flags = "".join(linecache.getlines(code.co_filename)), code.co_flags & __future__.annotations.compiler_flag
    return code in _compiled(text, flags, whole=True) or code in _compiled(text, flags, whole=False)


@functools.lru_cache(maxsize=4)
def _compiled(text: str, flags: int, whole: bool) -> list[CodeType]:
    parts: list[Any] = [text] if whole else [ast.Module([statement], []) for statement in ast.parse(text).body]
    return [code for part in parts for code in _nested(compile(part, "", "exec", flags, dont_inherit=True))]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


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
