"""A worker's side of sharing the GPU. While it compiles, it lends the GPU to the others, and all the memory it can.

It asks its parent `("lend", bytes that it still holds)`, and `("take_back",)` if that was accepted. The answers
come from `warming` and `turns`.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ..runtime.replacing import replaced
from .workers import ask_parent

_process = SimpleNamespace(may_lend=False)


def lending(call: Callable[[], Any]) -> Any:
    from torch._dynamo.callback import CallbackTrigger, callback_handler  # `timing` is used without Dynamo

    from ..compiler import inductor

    compiled, callbacks = inductor.compiled, callback_handler.install_callbacks

    @contextlib.contextmanager
    def around(trigger: CallbackTrigger, compile_id: str) -> Iterator[None]:
        compiles = trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD)
        with _lent() if compiles else contextlib.nullcontext(), callbacks(trigger, compile_id):
            yield

    with (
        replaced(_process, "may_lend", True),
        replaced(callback_handler, "install_callbacks", around),
        replaced(inductor, "compiled", _lent()(compiled)),
    ):
        return call()


@contextlib.contextmanager
def idle_host() -> Iterator[None]:
    """It stops the others itself, so that none stays stopped if the parent is killed."""
    send_signal(others := ask_parent(("lenders",)) if _process.may_lend else [], "SIGSTOP")
    try:
        with replaced(_process, "may_lend", False):
            yield
    finally:
        send_signal(others, "SIGCONT")


def send_signal(processes: Sequence[int], name: str) -> None:
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, getattr(signal, name))


@contextlib.contextmanager
def _lent() -> Iterator[None]:
    if not _process.may_lend or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        yield
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    is_lent = ask_parent(("lend", torch.cuda.memory_reserved()))
    try:
        with replaced(_process, "may_lend", False):
            yield
    finally:
        if is_lent:
            ask_parent(("take_back",))
