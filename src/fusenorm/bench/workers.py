"""Worker processes. Compiling holds the GIL, and a fault on the GPU ends a process's use of it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch


class Failed(Exception):
    """A call raised, or its process ended."""


class Request(NamedTuple):
    content: Any


class Worker:
    """A process that makes one call at a time. If it ends, the next call starts another."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._start()

    def submit(self, call: Callable[[], Any]) -> None:
        if self.connection.closed:
            self._start()
        self.send(call)

    def result(self, answer: Callable[[Any], Any] = str) -> Any:
        """`answer` gives the reply to each `ask_parent` of the call."""
        while isinstance(message := self.receive(), Request):
            self.send(answer(message.content))
        return message

    def send(self, content: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says that it has ended
            self.connection.send(content)

    def receive(self) -> Any:
        """The call's next `Request`, or else its result."""
        try:
            if isinstance(message := self.connection.recv(), Request):
                return message
            value, error, usable = message
        except (EOFError, ConnectionError):
            self._process.join()
            value, error, usable = None, f"its process ended with status {self._process.exitcode}", False
        if not usable:
            self.close()
        if error is not None:
            raise Failed(error)
        return value

    def __call__(self, call: Callable[[], Any]) -> Any:
        self.submit(call)
        return self.result()

    @property
    def pid(self) -> int:
        assert self._process.pid
        return self._process.pid

    def close(self, wait: bool = True) -> None:
        self._process.kill()  # it has nothing to save, and PyTorch takes seconds to exit
        self.connection.close()
        if wait:
            self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        # Libraries read some variables as they are imported, which is before any of our code runs there.
        ours = dict(os.environ)
        os.environ.update(self._environment)
        try:
            self._process.start()
        finally:
            os.environ.clear()
            os.environ.update(ours)
            theirs.close()


def close_all(workers: Sequence[Worker]) -> None:
    for waits in (False, True):
        for worker in workers:
            worker.close(waits)


def reported(error: BaseException) -> str:
    """Print the traceback, and return one line for the results."""
    traceback.print_exception(error, file=sys.stderr)
    return f"{type(error).__name__}: {error}".splitlines()[0]


def outcome(call: Callable[[], Any]) -> tuple[Any, str | None, bool]:
    """The call's value, its error, and whether this process can go on."""
    value, error = None, None
    try:
        value = call()
    except Exception as raised:
        error = reported(raised)
    return value, error, _tidied()


_parent: Connection  # in a worker


def ask_parent(content: Any) -> Any:
    _parent.send(Request(content))
    return _parent.recv()


def _serve(connection: Connection) -> None:
    global _parent
    _parent = connection
    os.dup2(2, 1)  # standard output is for the results
    multiprocessing.set_start_method(None, force=True)  # under "spawn", libraries' locks would outlive a kill
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            connection.send(outcome(connection.recv()))


def _tidied() -> bool:
    """Hand the GPU's memory back. False if this process can no longer use the GPU."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.randn(1, device="cuda").item()  # a capture that failed leaves the generator unusable
    except RuntimeError:
        return False
    return True
