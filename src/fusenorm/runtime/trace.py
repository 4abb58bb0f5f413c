"""`trace()`: which path each operation took, and why."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from .dynamo import constant

Path = Literal["kernel", "split", "torch"]


@dataclass(frozen=True)
class Call:
    """One operation. `reason` says why the path is not "kernel", or that `exact=False` allowed the kernel."""

    op: str
    path: Path
    reason: str = ""


FUSED = "fused"


class Tally(dict[str, int]):
    """The calls of one patched module: those that ran a kernel under `FUSED`, and the others under their reasons."""

    undone = False  # other code has taken the module's patch away

    def __missing__(self, outcome: str) -> int:
        return 0

    def append(self, call: Call) -> None:
        self[call.reason if call.path == "torch" else FUSED] += 1


# The tally of the innermost patched module that is running, and then the list of each `trace` that is open.
listeners: ContextVar[tuple[Tally | list[Call], ...]] = ContextVar("fusenorm_trace", default=())


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Collect a record, with `.op`, `.path` and `.reason`, for each operation that this thread runs in the block."""
    calls: list[Call] = []
    token = listeners.set((*(listeners.get() or [Tally()]), calls))
    try:
        yield calls
    finally:
        listeners.reset(token)


@contextmanager
def untraced() -> Iterator[None]:
    """No open trace and no tally hears of what runs in the block."""
    token = listeners.set(())
    try:
        yield
    finally:
        listeners.reset(token)


def counted_in(tally: Tally, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, whose operations count in this tally."""
    token = listeners.set((tally, *listeners.get()[1:]))
    try:
        return function(*args, **kwargs)
    finally:
        listeners.reset(token)


def record(call: Call) -> None:
    for calls in listeners.get():
        calls.append(call)


@constant
def record_fallback(op: str, reason: str) -> None:
    """Record that PyTorch's own code runs. Under `torch.compile`, that happens only once, during tracing."""
    for calls in listeners.get():
        calls.append(_fallback(op, reason))


def count_fallback(reason: str) -> None:
    """Tell the tally alone, of a step that PyTorch runs inside a rewrite. Not for traced code."""
    if heard := listeners.get():
        heard[0].append(_fallback("", reason))


@functools.lru_cache(maxsize=256)
def _fallback(op: str, reason: str) -> Call:
    return Call(op, "torch", reason)
