"""Processes that compile, so that the model need not wait. A thread would hold the GIL, and slow the model's Python.

A job is a function and its arguments, pickled through a pipe. What it compiles goes to the caches on disk. A worker
never allocates on the GPU, so it takes none of its memory. It is a new interpreter that does not import the user's
script, and it ends when its pipe closes: with its parent, or after a while with no job.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

_MOST_WORKERS, _CORES_EACH = 4, 4
_NICENESS = 5  # so that the model's own Python goes first, where the system has such a thing
_IDLE_S = 60.0
_ATTEMPTS = 2  # of a job whose worker dies
_PASSED_ON = ("TRITON", "TORCHINDUCTOR")  # prefixes of the variables that may change after a worker has started
_GREETING = b"fusenorm: replies follow\n"
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w.serve()"

logger = logging.getLogger("fusenorm")


class Died(Exception):
    """No worker lived to finish the job."""


class Failed(Exception):
    """The job raised in the worker."""


class _Job(NamedTuple):
    title: str  # empty for one that is not worth showing
    message: bytes
    result: Future[Any]


class _Pool:
    def __init__(self) -> None:
        self.lock, self.jobs = threading.Lock(), queue.SimpleQueue[_Job]()
        self.workers: list[_Worker] = []
        self.pending: dict[Future[Any], str] = {}
        self.finished = 0  # jobs, ever
        self.shown, self.began = 0, 0.0  # of the jobs since the pool was last idle


_pool = _Pool()
_is_serving = False


def is_worker() -> bool:
    return _is_serving


def start(count: int, imports: Sequence[str]) -> None:
    """Start workers ahead of their jobs, which need then not wait for these modules."""
    with _pool.lock:
        while len(_pool.workers) < min(count, _most_workers()):
            _pool.workers.append(_Worker(imports))


def _most_workers() -> int:
    return min(max((os.cpu_count() or 1) // _CORES_EACH, 1), _MOST_WORKERS)


def submit(title: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Raises if the job cannot be pickled. Its future raises `Failed` or `Died`."""
    settings = {name: text for name, text in os.environ.items() if name.startswith(_PASSED_ON)}
    job = _Job(title, pickle.dumps((settings, pickle.dumps((function, arguments)))), Future())
    with _pool.lock:
        if not _pool.pending:
            _pool.shown, _pool.began = 0, time.perf_counter()
        _pool.pending[job.result] = title
        _pool.jobs.put(job)
        if len(_pool.workers) < min(len(_pool.pending), _most_workers()):
            _pool.workers.append(_Worker())
        if title:
            _pool.shown += 1
            logger.info("compiling %s in another process", title)
            if _pool.shown == 1:
                _show_progress()
    return job.result


def finished() -> int:
    """How many jobs have ended. When this changes, something new may be ready."""
    return _pool.finished


def are_idle() -> bool:
    return not _pool.pending


def wait(timeout: float | None = None) -> bool:
    """For the jobs that have been submitted. False if the time ran out."""
    is_done = not futures.wait(list(_pool.pending), timeout).not_done
    with _pool.lock:  # the last of them is counted under it
        return is_done


class _Worker:
    """One process, and the thread that hands it jobs."""

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._work, args=(imports,), name="fusenorm-worker", daemon=True).start()

    def _work(self, imports: Sequence[str]) -> None:
        with contextlib.suppress(OSError):  # the first job tries again, and reports it
            self._start(imports)
        while True:
            try:
                job = _pool.jobs.get(timeout=_IDLE_S)
            except queue.Empty:
                with _pool.lock:
                    if _pool.jobs.empty():
                        _pool.workers.remove(self)
                        break
            else:
                self._finish(job)
        self.stop()

    def _start(self, imports: Sequence[str] = ()) -> Any:
        pipe = subprocess.PIPE
        self.process = process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(str, sys.path)], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        _send(process.stdin, pickle.dumps(imports))
        for line in process.stdout or ():  # starting Python may print anything
            if line.endswith(_GREETING):
                break
        return process

    def _finish(self, job: _Job) -> None:
        began, result = time.perf_counter(), None
        error: Exception | None = None
        for _ in range(_ATTEMPTS):
            try:
                process = self.process or self._start()
                _send(process.stdin, job.message)
                result, failure = pickle.load(process.stdout)  # type: ignore[arg-type]
            except Exception as lost:
                error = Died(f"its worker process died or could not start: {lost!r}")
                self.stop()
            else:
                error = Failed(failure) if failure else None
                break
        with _pool.lock:
            job.result.set_exception(error) if error else job.result.set_result(result)
            del _pool.pending[job.result]
            _pool.finished += 1
            if job.title:
                logger.info("%s: %s, after %.1f s", job.title, error or "compiled", time.perf_counter() - began)
                _show_progress()

    def stop(self) -> None:
        if (process := self.process) is not None:
            self.process = None
            with contextlib.suppress(OSError), process:  # which closes its pipes, and waits for it
                process.kill()


def _send(pipe: Any, message: bytes) -> None:
    pipe.write(message)
    pipe.flush()


def _show_progress() -> None:
    """On a terminal. Whole lines, since rewriting one would break the user's progress bar."""
    if sys.stderr is None or not sys.stderr.isatty():
        return
    if done := _pool.shown - sum(map(bool, _pool.pending.values())):
        text = f"{done} of {_pool.shown} graphs compiled, after {time.perf_counter() - _pool.began:.0f} s"
    else:
        text = "compiling in the background, while the model goes on"
    print(f"fusenorm: {text}", file=sys.stderr)


@atexit.register
def _stop_all() -> None:
    for worker in list(_pool.workers):
        if worker.process is not None:
            worker.process.kill()


def _forget_all() -> None:
    """In a forked child, whose copies of the pipes would keep the workers alive after their parent."""
    global _pool
    for worker in _pool.workers:
        if worker.process is not None:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), worker.process.stdin.fileno())  # type: ignore[union-attr]
    for result in _pool.pending:
        result.set_exception(Failed("it was submitted before this process was forked"))
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)


def serve() -> None:
    """A worker's main function."""
    global _is_serving
    _is_serving = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent's children too
    getattr(os, "nice", int)(_NICENESS)
    requests, replies, jobs = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    for standard in (0, 1):  # a compiler's own input and output must stay out of the pipes
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)

    _send(replies, _GREETING)

    def listen() -> None:
        try:
            while True:
                jobs.put(pickle.load(requests))
        finally:
            os._exit(0)  # also in the middle of a job

    threading.Thread(target=listen, daemon=True).start()
    for name in jobs.get():
        with contextlib.suppress(Exception):  # the job that needs it reports that
            importlib.import_module(name)
    while True:
        settings, job = jobs.get()
        for name in [name for name in os.environ if name.startswith(_PASSED_ON)]:
            del os.environ[name]
        os.environ.update(settings)
        try:
            function, arguments = pickle.loads(job)
            reply = pickle.dumps((function(*arguments), None))
        except Exception as error:
            reply = pickle.dumps((None, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"))
        _send(replies, reply)
