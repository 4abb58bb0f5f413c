"""The time of a model's first pass, and how `compile` gets from there to full speed.

Each contender gets a new process, whose compiler caches are empty.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from functools import partial

import torch

from ..entry import compile
from ..runtime import waiting
from . import models
from .contenders import each_of
from .example import Example
from .timing import Work
from .warming import Job, side_by_side
from .workers import Worker, close_all

_AT_ONCE = 3  # models whose processes wait for their turn
_LONGEST_S = 300  # until full speed


class FirstCalls:
    def __init__(self, examples: Sequence[Example], device: str, memory: float) -> None:
        self.examples, self._device, self._memory = examples, device, memory
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._workers: dict[Example, dict[str, Worker]] = {}
        self._start(examples[:1])  # no more, since each process holds some of the GPU's memory while the suites run

    def jobs(self) -> list[Job]:
        """What the waiting processes must do before they are timed, which they may do beside other work.

        Importing, and starting cuBLAS and cuDNN, is no contender's cost.
        """
        return [
            Job(example.name, partial(models.warm, example, "eager", self._device), models.footprint(example), worker)
            for example, workers in self._workers.items()
            for worker in workers.values()
        ]

    def measure(self, example: Example) -> dict[str, dict[str, float]]:
        """Call it for the examples in order, on an idle machine."""
        if example not in self._workers:
            self._start(self.examples[self.examples.index(example) :][:_AT_ONCE])
            side_by_side(self.jobs(), [], self._memory)
        workers = self._workers.pop(example)
        try:
            return each_of(workers, lambda name: workers[name](partial(_seconds, example, name, self._device)))
        finally:
            close_all(list(workers.values()))

    def close(self) -> None:
        close_all([worker for workers in self._workers.values() for worker in workers.values()])
        self._folder.cleanup()

    def _start(self, examples: Sequence[Example]) -> None:
        for example in examples:
            self._workers[example] = {}
            for name in models.names_for(example)[:0:-1]:
                folder = tempfile.mkdtemp(dir=self._folder.name)
                caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
                self._workers[example][name] = Worker(caches)


def _seconds(example: Example, name: str, device: str) -> dict[str, float]:
    if name != "exact":
        return {"first_call_s": _timed(models.prepare(example, name, device))}
    model = example.build(example.dtype, device)
    run = partial(example.run, model, example.inputs(example.dtype, device))
    eager, passes = min(_timed(run) for _ in range(3)), [_timed(lambda: (compile(model), run()))]
    while waiting.thread.notes and sum(passes) < _LONGEST_S:
        passes.append(_timed(run))
    stalls = [max(seconds - eager, 0) for seconds in passes]
    figures = {"stalls_s": sum(stalls), "longest_stall_s": max(stalls), "full_speed_s": sum(passes)}
    return {"first_call_s": passes[0]} | figures


def _timed(run: Work) -> float:
    torch.cuda.synchronize()
    waiting.thread.notes, started = 0, time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - started
