"""Several cases at once, which take turns on the GPU. A case spends much of its time in Dynamo, even with warm caches.

A process has the GPU to itself, and lends it only while it compiles. So kernels are tuned, and ways are chosen, on an
idle GPU. While passes are timed, the other processes are stopped, so that the host is idle too.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from .lending import lending, send_signal
from .workers import Failed, Worker

_MOST_PROCESSES = 4
_KEPT_BYTES = 60e9  # of the GPU, for the case whose turn it is


def most(cases: int, cores: int, total_bytes: float) -> int:
    """How many processes can take turns on a GPU of that size."""
    is_possible = total_bytes > _KEPT_BYTES and hasattr(signal, "SIGSTOP")
    return max(1, min(cases, cores // 4, _MOST_PROCESSES)) if is_possible else 1


class Turns:
    """It has a thread for each process, and answers what `lending` asks."""

    def __init__(self, pool: Sequence[Worker], total_bytes: float) -> None:
        self._spare, self._free = total_bytes - _KEPT_BYTES, SimpleQueue[Worker]()
        self._threads, self._gpu, self._is_closed = ThreadPoolExecutor(len(pool)), threading.Lock(), False
        self._next_in_line = threading.Lock()
        self._lenders: dict[Worker, int] = {}  # with the bytes that each holds. Only a thread with the GPU changes it
        self._is_shared = len(pool) > 1
        for worker in pool:
            self._free.put(worker)

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        return self._threads.submit(self._run, call)

    def close(self) -> None:
        """No further call begins."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, call: Callable[[], Any]) -> Any:
        worker = self._free.get()
        self._wait_for_the_gpu()
        try:
            if self._is_closed:
                raise Failed("the run has ended")
            worker.submit(partial(lending, call) if self._is_shared else call)
            return worker.result(lambda request: getattr(self, request[0])(worker, *request[1:]))
        finally:
            if worker in self._lenders:  # it has died meanwhile
                self.take_back(worker)
            send_signal(self.lenders(worker), "SIGCONT")  # in case it has died while they were stopped
            self._gpu.release()
            self._free.put(worker)

    def lend(self, worker: Worker, held: int) -> bool:
        if sum(self._lenders.values()) + held > self._spare:
            return False
        self._lenders[worker] = held
        self._gpu.release()
        return True

    def take_back(self, worker: Worker) -> None:
        self._wait_for_the_gpu()
        del self._lenders[worker]

    def lenders(self, worker: Worker) -> list[int]:
        return [other.pid for other in self._lenders]

    def _wait_for_the_gpu(self) -> None:
        """With one lock, a process that ends a case would begin its next ahead of those that wait."""
        with self._next_in_line:
            self._gpu.acquire()
