"""Keeping Python's garbage collector out of a call that is being observed."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_open: list[bool] = []  # for each block on any thread, whether the collector was on when it began


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A collection runs callbacks and finalisers, which would be taken for the call's own doing."""
    with _lock:
        _open.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _open.pop():
                gc.enable()
