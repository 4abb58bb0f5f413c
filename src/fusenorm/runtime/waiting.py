"""Whether this thread waits for one-off work, such as a compile, and what a call has left undone.

A thread that does not wait hands what it can to `workers`. The rest is done in small stalls, a few in each call of the
model. Meanwhile PyTorch's own code runs, which has the same bits.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from .trace import Call, trace

T = TypeVar("T")

# Why a call did not run as later ones will. They are bits of `thread.notes`.
AGAIN = 1  # it did one-off work, or put that off to the next call
WORKER = 2  # it lacks something that a worker is compiling
TIMED = 4  # it was one of the calls on which ways are timed

_STALLS_S = 0.25  # in one call of the model, after which no further stall begins
_NESTED_STALLS_S = 0.75  # likewise, for the parts of a stall that has begun
# A model that has not settled in so many passes gets so much longer. A block's trials and then its parts' can take 120.
_MOST_PASSES, _GRACE_S = 64, 8.0


class Postponed(Exception):
    """One-off work cannot be done now: inside a graph capture, with little memory, or without a wait."""


class _Thread(threading.local):
    waits = True
    insists = False  # on waiting, whatever the model's own setting
    stalled = 0.0  # seconds, in the model's current call
    stalls = 0  # ever
    stall_began: float | None = None
    notes = 0


thread = _Thread()


def note(why: int) -> None:
    thread.notes |= why


@contextlib.contextmanager
def noted() -> Iterator[list[int]]:
    """Yields a list that receives what the block has noted."""
    outer, thread.notes, notes = thread.notes, 0, list[int]()
    try:
        yield notes
    finally:
        notes.append(thread.notes)
        thread.notes |= outer


def may_stall() -> bool:
    """Whether one-off work may begin now. If not, that is noted."""
    if thread.waits:
        return True
    began = thread.stall_began
    if thread.stalled < _STALLS_S if began is None else thread.stalled + time.perf_counter() - began < _NESTED_STALLS_S:
        return True
    note(AGAIN)
    return False


@contextlib.contextmanager
def stall() -> Iterator[None]:
    """Around one-off work. It may be put off midway, and then notes why by itself."""
    thread.stalls += 1
    if thread.stall_began is not None:
        yield
        return
    thread.stall_began = began = time.perf_counter()
    try:
        yield
    finally:
        thread.stalled += time.perf_counter() - began
        thread.stall_began = None


@contextlib.contextmanager
def insisting() -> Iterator[None]:
    """Every call in the block waits."""
    before = thread.waits, thread.insists
    thread.waits = thread.insists = True
    try:
        yield
    finally:
        thread.waits, thread.insists = before


@contextlib.contextmanager
def without_stalls() -> Iterator[None]:
    """No one-off work begins in the block."""
    before = thread.waits, thread.insists, thread.stalled
    thread.waits, thread.insists, thread.stalled = False, False, math.inf
    try:
        yield
    finally:
        thread.waits, thread.insists, thread.stalled = before


def settled(run: Callable[[], T]) -> tuple[T, list[Call]]:
    """Repeat a pass until one leaves nothing undone, and so is a usual one. Its result and its calls."""
    passes, deadline = 0, math.inf
    while True:
        thread.notes = 0
        with insisting(), trace() as calls:
            result = run()
        if (passes := passes + 1) == _MOST_PASSES:
            deadline = time.perf_counter() + _GRACE_S
        if not thread.notes or time.perf_counter() > deadline:
            return result, calls
