"""`trace()`: which path each operation took, and why."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from .dynamo import constant

Path = Literal["kernel", "split", "torch"]


@dataclass(frozen=True)
class Call:
    """One operation. `reason` says why the path is not "kernel", or that `exact=False` allowed the kernel."""

    op: str
    path: Path
    reason: str = ""


listeners: ContextVar[tuple[list[Call], ...]] = ContextVar("fusenorm_trace", default=())


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Collect a record, with `.op`, `.path` and `.reason`, for each operation that this thread runs in the block."""
    calls: list[Call] = []
    token = listeners.set((*listeners.get(), calls))
    try:
        yield calls
    finally:
        listeners.reset(token)


def record(call: Call) -> None:
    for calls in listeners.get():
        calls.append(call)


@constant
def record_fallback(op: str, reason: str) -> None:
    """Record that PyTorch's own code runs. Under `torch.compile`, that happens only once, during tracing."""
    record(Call(op, "torch", reason))
