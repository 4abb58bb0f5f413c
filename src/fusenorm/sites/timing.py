"""Timing real calls, without ever waiting for the GPU.

While the GPU is behind the host, a call costs the GPU's time between two events. While it keeps up, a call costs the
host's time, and a part of what the GPU then still has to do. The rest of that is done behind the Python that follows.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import waiting
from ..runtime.device import facts, has_room

_SHARE = 0.5  # that counts of the time of the side which is not the limit. Many models are limited by each in turn
_MOST_HIDDEN_S = 2e-3  # of the GPU's work, behind the Python that follows a call. The rest is waited for
_GPU_MARGIN, _HOST_MARGIN = 1.01, 1.05  # how many times as fast as the stock code a way must be. The host varies more
# Laps can flatter a short call, as `passes` says. So a way must also save the host this much, or win by a wide margin.
_LARGE_SAVING_S, _WIDE_MARGIN = 40e-6, 1.4
_TICK_S = 5e-7  # of a GPU's clock, by which a call that launches nothing may take no time
_BYTES_PER_S = 1e12  # about what a call can allocate and fill


def now() -> float:
    return time.perf_counter()


class Lap:
    """One call, from now until `end`. `spent` are seconds that the host has already spent on it."""

    def __init__(self, device: torch.device, spent: float = 0.0) -> None:
        self._events: list[Any] = []
        if device.type != "cpu":
            gpu = torch.get_device_module(device)
            self._stream, self._events = gpu.current_stream(device), [gpu.Event(enable_timing=True) for _ in range(2)]
            self._events[0].record(self._stream)
        self.host = self.whole = 0.0  # seconds. The second is known once it `is_over`
        self.kept_up = True  # the GPU had reached the call by the time that it returned
        self.stalled = False  # it did one-off work, such as compiling a kernel
        self._stalls, self._began = waiting.thread.stalls, now() - spent

    def end(self) -> Lap:
        self.host = self.whole = now() - self._began
        self.stalled = waiting.thread.stalls != self._stalls
        if self._events:
            self._events[1].record(self._stream)
            self.kept_up = self._events[0].query()
        return self

    def is_over(self) -> bool:
        if (events := self._events) and events[1].query():
            self.whole, self._events = events[0].elapsed_time(events[1]) / 1e3, []
        return not self._events

    def seconds(self) -> float:
        """How long it took, if nothing overlaps it."""
        return max(self.host if self.kept_up else 0, self.whole, _TICK_S)


def are_enough(laps: list[Lap]) -> bool:
    """A short call is cheap to repeat, and is the most disturbed."""
    return len(laps) > 1 and len(laps) >= (7 if (host := min(lap.host for lap in laps)) < 3e-3 else 3 - (host > 3e-2))


class Winner(NamedTuple):
    way: int
    is_clear: bool = True  # enough so to be taken where whole passes are not timed
    is_sure: bool = True  # or else whole passes should confirm it
    saving: float = 0.0  # seconds in one call. Infinite if the stock code could not be timed


def winner(laps: Sequence[Sequence[Lap]], ways: Iterable[int]) -> Winner:
    """The fastest of these ways or the stock code.

    `laps` has those of each way, and last those of the stock code, which gets the benefit of a doubt.
    A way's first lap may have paid for a first use, and a disturbance only ever adds. So a quick one stands for it.
    """
    keeps_up = 2 * sum(lap.kept_up for own in laps for lap in own) > sum(map(len, laps))

    def cost(lap: Lap) -> float:
        if keeps_up:
            return max(lap.host + _SHARE * max(lap.whole - lap.host, 0), lap.whole - _MOST_HIDDEN_S)
        return max(lap.whole, _SHARE * lap.host)

    *costs, stock = [cost(typical(own, cost)) if own else math.inf for own in laps]
    way = min((i for i in ways if laps[i]), key=costs.__getitem__, default=None)
    if way is None or costs[way] * (1 if keeps_up else _GPU_MARGIN) >= stock:
        return Winner(len(costs))
    saving = stock - costs[way]
    if not keeps_up or not laps[-1]:
        return Winner(way, saving=saving)
    is_large, is_wide = saving >= _LARGE_SAVING_S, costs[way] * _WIDE_MARGIN <= stock
    is_clear = is_wide or (is_large and costs[way] * _HOST_MARGIN <= stock)
    saves_gpu_time = stock > _HOST_MARGIN * typical(laps[-1], cost).host  # which the length of a pass may not show
    is_sure = (is_large and is_wide) or (is_clear and saves_gpu_time)
    return Winner(way, is_clear, is_sure, saving)


def typical(laps: Sequence[Lap], cost: Callable[[Lap], float] = Lap.seconds) -> Lap:
    return sorted(laps, key=cost)[len(laps) // 4]


def has_room_for_stock(device: torch.device, way: Lap) -> bool:
    """It can take twice a way's memory, and a model may fit only because of that way."""
    if device.type != "cuda":
        return True
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return has_room(device, int(2 * min(peak, _BYTES_PER_S * way.whole)))


def can_time(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") or (device.type == "cpu" and not facts(device).interpreted)


def kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Calls of one kind take about as long. Its first entry is their device, or None if they have no plain tensor."""
    first, size, flags = None, 0, []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if (cls := type(value)) is Tensor:
            size += value.numel()
            if first is None:
                first = value
        else:
            flags.append(value if cls is bool else bool(value) and value[0] is None if cls is list else cls)
    if first is None or first.is_nested:
        return (None,)
    batch = first.shape[0].bit_length() if first.ndim else 0
    return first.device, first.dtype, batch, (size * size).bit_length(), *flags


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def is_told_by(first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the shape of its first argument tells a call's kind well enough. A list may be a cache that fills."""
    return type(first) is Tensor and not first.is_nested and list not in map(type, (*args, *kwargs.values()))


def described(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """A kind of call, for the report."""
    tensors = [t for t in (*args, *kwargs.values()) if type(t) is Tensor and not t.is_nested]
    return f"{str(tensors[0].dtype).removeprefix('torch.')} {list(tensors[0].shape)}" if tensors else "any call"
