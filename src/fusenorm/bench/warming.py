"""Filling the compilers' caches in many processes. The GPU's memory limits how many, more than the cores do.

A job needs most of its memory only while it runs a pass. So it lends the rest while it compiles.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from .lending import lending
from .workers import Failed, Request, Worker


class Job(NamedTuple):
    name: str
    call: Callable[[], Any]
    memory: float = 0  # an estimate of the bytes that it takes on the GPU
    worker: Worker | None = None  # if only this one will do. It lends nothing, since that would import the compiler


def side_by_side(jobs: Sequence[Job], pool: Sequence[Worker], memory: float) -> None:
    """Run the jobs, the earliest first, as many at a time as there are workers and as fit in `memory`.

    A job that fits beside no other runs alone. One that runs out of memory gets more, and tries again. One that fails
    otherwise is reported and dropped.
    """
    waiting, running, lent, returning = list(jobs), dict[Worker, Job](), dict[Worker, float](), list[Worker]()

    def free() -> float:
        return memory - sum(job.memory for job in running.values()) + sum(lent.values())

    while waiting or running:
        for worker in list(returning):
            if lent[worker] <= max(free(), 0) or len(returning) == len(running):
                returning.remove(worker)
                del lent[worker]
                worker.send(None)
        for job in list(waiting):
            idle = next((w for w in ([job.worker] if job.worker else pool) if w not in running), None)
            if idle and (not running or job.memory + max([0, *lent.values()]) <= free()):  # so any lender can return
                idle.submit(job.call if job.worker else partial(lending, job.call))
                running[idle] = job
                waiting.remove(job)
        ready = wait([worker.connection for worker in running])
        for worker, job in [(worker, job) for worker, job in running.items() if worker.connection in ready]:
            try:
                match worker.receive():
                    case Request(("lend", held)):
                        lent[worker] = job.memory - held
                        worker.send(True)
                        continue
                    case Request(("take_back",)):
                        returning.append(worker)
                        continue
            except Failed as error:
                if "out of memory" in str(error) and job.memory < memory:
                    waiting.insert(0, job._replace(memory=max(2 * job.memory, memory / 8)))
                else:
                    print(f"Could not warm up {job.name}: {error}", file=sys.stderr, flush=True)
            del running[worker]
            lent.pop(worker, None)
            returning = [other for other in returning if other is not worker]
