"""Replacing some of PyTorch's functions for the length of one compile or recording."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_ABSENT = object()
_thread = threading.local()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)


@contextlib.contextmanager
def generators_left_alone(drew_in_python: Callable[[], bool] = bool) -> Iterator[None]:
    """PyTorch's compilers put the generators back when they end, so another thread would draw its numbers again.

    Only tracing a call of Python's `random` draws anything.
    """

    def from_other_threads(module: Any, name: str) -> contextlib.AbstractContextManager[None]:
        def set_state(*args: Any, **kwargs: Any) -> None:
            drew = getattr(_thread, "drew_in_python", None)  # not from the closure: PyTorch's caches may keep that
            if drew is None or (module is random and drew()):
                own(*args, **kwargs)

        own = getattr(module, name)
        return replaced(module, name, set_state)

    with contextlib.ExitStack() as stack:
        if not hasattr(_thread, "drew_in_python"):
            stack.enter_context(replaced(_thread, "drew_in_python", drew_in_python))
            stack.enter_context(from_other_threads(random, "setstate"))
            for module in (torch, torch.random, torch.cuda):
                stack.enter_context(from_other_threads(module, "set_rng_state"))
        yield
