"""Stand-ins for CUDA's streams, graphs, events and counters, so that the benchmark's own code runs on the CPU."""

import contextlib
import itertools
import multiprocessing
import pickle
from types import SimpleNamespace

import torch
import torch._dynamo  # before anything is replaced: it keeps parts of torch.cuda

from fusenorm.bench import models, timing, workers

MS = 2.0  # between one event and the next
_clock = itertools.count()


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = MS * next(_clock)

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.time - self.time


def _nothing(*args):
    pass


class Graph:
    capture_begin = capture_end = replay = _nothing


def install(setattr):
    for name, value in {
        "Event": Event,
        "CUDAGraph": Graph,
        "stream": contextlib.nullcontext,
        "synchronize": _nothing,
        "reset_peak_memory_stats": _nothing,
        "memory_stats": lambda device=None: {"requested_bytes.all.current": 1000, "requested_bytes.all.peak": 9000},
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8e9),
    }.items():
        setattr(torch.cuda, name, value)
    setattr(timing, "_side_stream", _nothing)
    setattr(timing, "_ROTATED_BYTES", 1)
    setattr(models, "ProfilerActivity", SimpleNamespace(CUDA=torch.profiler.ProfilerActivity.CPU))


class InlineWorker(workers.Worker):
    """Makes its calls in this process, as they are submitted."""

    def _start(self):
        self.connection, self._theirs = multiprocessing.Pipe()

    def submit(self, call):
        self._theirs.send(workers.outcome(pickle.loads(pickle.dumps(call))))

    def close(self, wait=True):
        self.connection.close()
        self._theirs.close()
