"""Launching a compiled kernel without Triton's public launcher, which costs several microseconds a call.

This relies on private names and on the order of `run`'s arguments, so it is tested on each kernel as that is loaded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def load_directly(compiled: Any, types: Sequence[str]) -> None:
    """Prepare `compiled.run` to take only the run-time arguments, as a flat list.

    The test launches have empty grids. It raises if this Triton works differently, and `compiled` is then unusable.
    """
    compiled.src = _flat_source(compiled, types)
    arguments = [blank(name) for name in types]
    type(compiled).__getitem__(listener := _Listener(compiled), (0, 3, 5))(*arguments, stream=7)
    start, rest = listener.heard[:6], listener.heard[9:]  # between them lie a description of the launch and two hooks
    if start != [0, 3, 5, 7, compiled.function, compiled.packed_metadata] or rest != arguments:
        raise TypeError("Triton passes other arguments to its launcher")
    compiled.run(0, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, *arguments)


def build_launcher(driver: Any, compiled: Any, types: Sequence[str]) -> None:
    """Leave the C code that `load_directly` needs in Triton's cache. The kernel is not loaded."""
    driver.launcher_cls(_flat_source(compiled, types), compiled.metadata)


def _flat_source(compiled: Any, types: Sequence[str]) -> Any:
    """Triton builds its launcher from this signature. Parsing the nested one costs 3 us more on each launch."""
    return type(compiled.src)(compiled.src.fn, {f"argument{i}": name for i, name in enumerate(types)})


def blank(name: str) -> Any:
    """An argument of the named type, for a launch of no programs."""
    return None if name == "constexpr" else 0.0 if name == "fp32" else 0


class _Listener:
    """Stands in for a kernel, and records what Triton's public launcher passes to its `run`."""

    def __init__(self, compiled: Any) -> None:
        self._kernel = compiled
        self.heard: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def run(self, *arguments: Any) -> None:
        self.heard = list(arguments)
