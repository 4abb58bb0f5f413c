"""How things are timed. docs/benchmarks.md gives the method."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

Work = Callable[[], Any]
_ROTATED_BYTES = 600e6  # twelve times an H100's L2 cache


def rotation(moved: int) -> int:
    """How many sets of inputs and outputs keep an operation that moves this many bytes out of the cache."""
    return max(4, min(64, int(_ROTATED_BYTES // moved)))


def event_ms(work: Work) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def gpu_us(calls: Sequence[Work], repeats: int = 15) -> float:
    """The GPU time of one call: the median over replays of a CUDA graph that holds them all."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]  # kept, so that each call writes to memory of its own

    def timed_replay() -> float:
        graph.replay()  # the GPU is busy while the host launches the replay that counts
        return event_ms(graph.replay)

    return statistics.median(timed_replay() for _ in range(repeats)) * 1e3 / len(results)


def copy_us(moved: int) -> float:
    """The time of the faster of two plain copies that read and write this many bytes in all."""
    sources = [torch.randn(max(8, moved // 4), device="cuda", dtype=torch.bfloat16) for _ in range(rotation(moved))]
    return min(gpu_us([partial(copy, source) for source in sources]) for copy in (torch.clone, torch.neg))


def host_us(calls: Sequence[Work], count: int = 1000, rounds: int = 9) -> list[float]:
    """The host's time for each of several calls whose kernels are too short to queue up. They take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(count):
                call()
            own.append((time.perf_counter() - started) / count * 1e6)
    return [statistics.median(own) for own in times]


def differing(got: Any, want: Any) -> float:
    """The share of output elements that differ, over one tensor or a tuple of them."""
    pairs = list(zip(*(t if isinstance(t, tuple) else (t,) for t in (got, want)), strict=True))
    return float(sum(int((a != b).sum()) for a, b in pairs) / sum(b.numel() for _, b in pairs))
