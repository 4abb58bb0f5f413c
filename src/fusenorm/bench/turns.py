"""Several cases at once, which take turns on the GPU. A case spends much of its time in Dynamo, even with warm caches.

A process has the GPU to itself, and lends it only while it compiles. So kernels are tuned, and ways are chosen, on an
idle GPU. While passes are timed, the other processes are stopped, so that the host is idle too.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from .lending import lending, send_signal
from .workers import Failed, Request, Worker

_MOST_PROCESSES = 4
_KEPT_BYTES = 60e9  # of the GPU, for the case whose turn it is


class Team(NamedTuple):
    """Processes, and the calls that they share out, by name."""

    workers: Sequence[Worker]
    calls: dict[str, Callable[[], Any]]  # each is removed as it begins


def most(cases: int, cores: int, total_bytes: float) -> int:
    """How many processes of a team can take turns on a GPU of that size."""
    is_possible = total_bytes > _KEPT_BYTES and hasattr(signal, "SIGSTOP")
    return max(1, min(cases, cores // 4, _MOST_PROCESSES)) if is_possible else 1


def in_turns(teams: Sequence[Team], total_bytes: float) -> Iterator[tuple[int, str, Any]]:
    """Yields each call's team, by its index, its name, and its result or `Failed`. It answers what `lending` asks.

    A team gets the GPU only while no earlier one wants it, and its own processes get it in the order in which they ask.
    """
    team_of = {worker: index for index, team in enumerate(teams) for worker in team.workers}
    is_shared = len(team_of) > len(teams)
    line, running = list(team_of), dict[Worker, str]()
    lenders: dict[Worker, int] = {}  # with the bytes that each holds
    while line or running:
        if line and running.keys() == lenders.keys():  # no process has the GPU
            line.remove(worker := min(line, key=team_of.__getitem__))
            if worker in lenders:
                del lenders[worker]
                worker.send(None)
            elif calls := teams[team_of[worker]].calls:
                running[worker] = name = next(iter(calls))
                call = calls.pop(name)
                worker.submit(partial(lending, call) if is_shared else call)
            continue
        ready = wait([worker.connection for worker in running])
        for worker in [worker for worker in running if worker.connection in ready]:
            try:
                message = worker.receive()
            except Failed as error:
                message = error
            match message:
                case Request(("lend", held)):
                    if sum(lenders.values()) + held <= total_bytes - _KEPT_BYTES:
                        lenders[worker] = held
                    worker.send(worker in lenders)
                case Request(("take_back",)):
                    line.append(worker)
                case Request(("lenders",)):
                    worker.send([other.pid for other in lenders])
                case _:
                    if lenders.pop(worker, None) is None:  # it had the GPU, and may have died while they were stopped
                        send_signal([other.pid for other in lenders], "SIGCONT")
                    line = [*(other for other in line if other is not worker), worker]
                    yield team_of[worker], running.pop(worker), message
