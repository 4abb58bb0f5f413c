"""Running compiles side by side. Much of a compile releases the GIL."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from . import waiting

Calls = Sequence[Callable[[], object]]


@contextlib.contextmanager
def alongside(calls: Calls) -> Iterator[Callable[[Calls], None]]:
    """Make each call in a thread of its own while the block runs, and wait for them at its end.

    The block is given a function that starts more. The calls only do early what the caller would do later anyway. So
    their errors are ignored, and a call that gets no thread is skipped. No thread outlives the block, because Triton
    swaps the warning filters while it compiles.
    """

    def attempt(call: Callable[[], object]) -> None:
        with contextlib.suppress(Exception):
            call()

    def start(calls: Calls) -> None:
        for call in calls:
            if not waiting.thread.waits:
                attempt(call)  # it only asks the workers for its kernels
                continue
            with contextlib.suppress(RuntimeError):
                (thread := threading.Thread(target=attempt, args=(call,), name="fusenorm-compile")).start()
                started.append(thread)

    started: list[threading.Thread] = []
    try:
        start(calls)
        yield start
    finally:
        for thread in started:
            thread.join()
