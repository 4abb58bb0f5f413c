"""The time and the peak of GPU memory of one run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds until the GPUs have finished it."""
    _synchronise()
    started = time.perf_counter()
    result = work()
    _synchronise()
    return result, time.perf_counter() - started


def measured(work: Callable[[], T]) -> tuple[T, float, int | None]:
    """`timed`, and the most bytes that it held on the GPUs beyond those in use before. None with no CUDA GPU."""
    before = {gpu: torch.cuda.memory_allocated(gpu) for gpu in _gpus()}
    for gpu in before:
        torch.cuda.reset_peak_memory_stats(gpu)
    result, seconds = timed(work)
    peak = sum(torch.cuda.max_memory_allocated(gpu) - used for gpu, used in before.items())
    return result, seconds, peak if before else None


def _gpus() -> list[int]:
    """Those that this process uses. Waiting for another would make a context on it."""
    if not torch.cuda.is_initialized():
        return []
    current = torch.cuda.current_device()
    return [gpu for gpu in range(torch.cuda.device_count()) if gpu == current or torch.cuda.memory_reserved(gpu)]


def _synchronise() -> None:
    for gpu in _gpus():
        torch.cuda.synchronize(gpu)
    if not torch.cuda.is_available() and torch.accelerator.is_available():
        torch.accelerator.synchronize()
