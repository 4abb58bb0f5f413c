"""The stored form of a suite's results. docs/benchmarks.md describes it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FORMAT = 1
Results = dict[str, Any]


def load(path: Path) -> list[Results]:
    """The results in a file, or in a folder's JSON files. Raises `OSError` or `ValueError` if there are none."""
    if not path.is_dir():
        return _read(path)
    if not (files := sorted(path.glob("*.json"))):
        raise ValueError(f"{path} holds no JSON file")
    return [results for file in files for results in _read(file)]


def _read(file: Path) -> list[Results]:
    try:
        content = json.loads(file.read_text())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    suites = content if isinstance(content, list) else [content]
    for results in suites:
        if not isinstance(results, dict) or not results.keys() >= {"format", "suite", "environment", "cases"}:
            raise ValueError(f"{file} does not hold the results of `fusenorm bench`")
        if results["format"] != FORMAT:
            raise ValueError(f"{file} has format {results['format']}, and this release reads format {FORMAT}")
    return suites
