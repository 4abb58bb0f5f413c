"""The tuning file: launch shapes that `fusenorm tune` measured to beat the rules. docs/cli.md gives its format."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .device import identity

FORMAT = 1
MOST_ROWS, MOST_WARPS = 2048, 16


class LaunchShape(NamedTuple):
    rows: int  # per program
    warps: int


Pick = Callable[[int, int], tuple[int, int]]  # takes the default rows and warps, and gives the tuned ones
Tuned = dict[str, dict[str, LaunchShape]]  # by device, then by kernel


class NewerFormat(ValueError):
    """A later release wrote the file."""


_trial: ContextVar[tuple[Mapping[str, LaunchShape], dict[str, LaunchShape]] | None] = ContextVar("trial", default=None)


def picker(device: torch.device, kernel: str) -> Pick:
    def pick(rows: int, warps: int) -> tuple[int, int]:
        rule = LaunchShape(rows, warps)
        if (trial := _trial.get()) is not None:
            shapes, rules = trial
            rules[kernel] = rule
        else:
            stored = _stored()
            shapes = stored.get(identity(device), {}) if stored else {}
        return shapes.get(kernel, rule)

    return pick


@contextlib.contextmanager
def trying(shapes: Mapping[str, LaunchShape]) -> Iterator[dict[str, LaunchShape]]:
    """Make this thread's new plans use these shapes, not the file's. Yields the default shape of each kernel seen."""
    rules: dict[str, LaunchShape] = {}
    token = _trial.set((shapes, rules))
    try:
        yield rules
    finally:
        _trial.reset(token)


def path() -> Path:
    if folder := os.environ.get("FUSENORM_CACHE"):
        return Path(folder).expanduser() / "tuning.json"
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(caches, "fusenorm", "tuning.json")


def save(device: str, shapes: Mapping[str, LaunchShape | None]) -> None:
    """Store shapes beside the other entries. None removes one, so that the rule applies. A damaged file is replaced.

    Raises:
        NewerFormat: The file is left as it is.
        OSError: The folder cannot be written to.
    """
    from filelock import FileLock  # PyTorch depends on it

    file = path()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        try:
            tuned = _read(file)
        except NewerFormat:
            raise
        except ValueError:
            tuned = {}
        tuned[device] = {kernel: shape for kernel, shape in {**tuned.get(device, {}), **shapes}.items() if shape}
        devices = {name: {kernel: shape._asdict() for kernel, shape in own.items()} for name, own in tuned.items()}
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            with open(draft := Path(folder, file.name), "w", encoding="utf-8") as stream:
                print(json.dumps({"format": FORMAT, "devices": devices}, indent=1, sort_keys=True), file=stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
    _stored.cache_clear()


@functools.cache
def _stored() -> Tuned:
    try:
        return _read(path())
    except (OSError, ValueError) as error:
        warnings.warn(f"fusenorm: the tuning file {path()} is ignored: {error}", stacklevel=2)
        return {}


def _read(file: Path) -> Tuned:
    try:
        content = json.loads(file.read_bytes())
        if content["format"] > FORMAT:
            raise NewerFormat(f"it has format {content['format']}, and this release reads {FORMAT}")
        return {name: {key: _shape(key, own[key]) for key in own} for name, own in content["devices"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"it is not laid out as a tuning file ({error!r})") from error


def _shape(kernel: str, entry: Any) -> LaunchShape:
    rows, warps = entry.get("rows"), entry.get("warps")
    for name, n, most in (("rows", rows, MOST_ROWS), ("warps", warps, MOST_WARPS)):
        if type(n) is not int or not 1 <= n <= most or n & (n - 1):
            raise ValueError(f"{name} must be a power of two up to {most}, not {n!r}, for {kernel!r}")
    return LaunchShape(rows, warps)
