"""How things are timed. docs/benchmarks.md gives the method."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..eager.equality import differing
from .lending import idle_host

Work = Callable[[], Any]
_ROTATED_BYTES = 600e6  # twelve times an H100's L2 cache
_IDLE_BYTES = 4e9
_BURSTS_MS = 30
FEWEST_ROUNDS, _DISTURBED_ROUNDS, _MOST_ROUNDS = 3, 9, 99
_DISTURBED = 1.1  # a median over the quickest pass. Of a few passes, a busy host can slow the majority
_LEAST_MS, _MOST_MS = 1000, 3000  # of all rounds together
_STEADY = 0.005  # a median's uncertainty, as a share of it
_SETTLED_MS = 400  # a pass this long sets the GPU's clock by itself


def rotation(moved: int) -> int:
    """How many sets of tensors to rotate through, so that an operation that moves this many bytes misses L2."""
    return max(4, min(64, int(_ROTATED_BYTES // moved)))


def event_ms(work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


@contextlib.contextmanager
def capturing_stream() -> Iterator[None]:
    """Work on the stream that `gpu_us` captures. A backward runs on its forward's stream, so that must be this one."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        yield
    torch.cuda.synchronize()


def gpu_us(calls: Sequence[Work], repeats: int = 15, rehearse: bool = True) -> float:
    """The GPU time of one call: the median over a burst of replays of a CUDA graph that holds them all.

    One short burst can be slow throughout, so the quickest of several counts.
    Without `rehearse`, each call is made only once, and one like it must have been made before.
    """
    with capturing_stream():
        if rehearse:
            calls[0]()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _IDLE_BYTES:
            torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        graph.capture_begin()  # `torch.cuda.graph` would empty the allocator's cache every time
        try:
            results = [call() for call in calls]  # kept, so that each call writes to memory of its own
        finally:
            graph.capture_end()
        bursts: list[float] = []
        while sum(bursts) * repeats < _BURSTS_MS:
            bursts.append(_burst_ms(graph, repeats))
    return min(bursts) * 1e3 / len(results)


def _burst_ms(graph: torch.cuda.CUDAGraph, repeats: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    graph.replay()
    for event in events:
        graph.replay()  # the GPU is busy while the host launches the next
        event.record()
    events[-1].synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events)))


def copy_us(moved: int, device: str) -> float:
    """The time of the faster of two plain copies that read and write this many bytes in all.

    Byte counts that agree in three digits share one measurement.
    """
    rounded = int(float(f"{moved:.3g}"))
    return _copy_us(rounded, device) * moved / rounded


@cache
def _copy_us(moved: int, device: str) -> float:
    count = max(8, moved // 4)
    sources = [torch.randn(count, device=device, dtype=torch.bfloat16) for _ in range(rotation(moved))]
    return min(gpu_us([partial(copy, source) for source in sources]) for copy in (torch.clone, torch.neg))


@cache
def _side_stream() -> Any:
    return torch.cuda.Stream()


@idle_host()
def passes_ms(runs: Mapping[str, Work], fewest_rounds: int = FEWEST_ROUNDS) -> dict[str, float]:
    """Each run's median time, over as many rounds as make it steady, and as fit in a few seconds.

    A GPU's clock follows its recent load. So each timed pass follows one of its own kind, unless it is very long, and
    the runs take turns. The first leads every round, and the others follow it equally often, since that is eager,
    whose load is unlike theirs.
    """
    (leader, *others), spent = runs, 0.0
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(_MOST_ROUNDS):
        enough = spent > _MOST_MS or (spent > _LEAST_MS and all(map(_is_steady, times.values())))
        if turn >= fewest_rounds and enough and not any(map(_is_disturbed, times.values())):
            break
        for name in (leader, *others):
            first = event_ms(runs[name])
            times[name].append(first if first > _SETTLED_MS else event_ms(runs[name]))
            spent += 2 * times[name][-1]
        others = others[1:] + others[:1]
    return {name: statistics.median(own) for name, own in times.items()}


def _is_disturbed(times: Sequence[float]) -> bool:
    return len(times) < _DISTURBED_ROUNDS and statistics.median(times) > _DISTURBED * min(times)


def _is_steady(times: Sequence[float]) -> bool:
    if len(times) < FEWEST_ROUNDS:
        return False
    low, median, high = statistics.quantiles(times)
    return bool(high - low < _STEADY * median * len(times) ** 0.5)


def peak_bytes(work: Work) -> int:
    """The most memory that the work asks for beyond what is in use already, its results included."""
    torch.cuda.synchronize()  # ways are chosen during such passes, so they begin on an idle GPU, as timed ones do
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    work()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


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


def differing_share(got: Tensor | Sequence[Tensor], want: Tensor | Sequence[Tensor]) -> float:
    """The share of output elements that differ."""
    return differing(got, want) / sum(t.numel() for t in ([want] if isinstance(want, Tensor) else want))
