"""Timing real calls, without ever waiting for the GPU.

What a call costs depends on what limits the model. If the GPU does, that is the GPU's time between two events. If the
host does, it is the host's time, since the GPU's work is done behind the Python that follows.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..runtime import waiting
from ..runtime.device import facts

_HIDDEN_S = 1e-3  # of the GPU's work after a call has returned, that a model which the host limits does not wait for
_HOST_LIMITED = 0.25  # the share of recent calls that the host limited, weighted by their time
_MOST_WEIGHT_S = 5e-3  # of one call
_TAIL_S = 2e-4  # about how long the last kernels of a call that the host limits may take
_HOST_WEIGHT = 0.5  # of the host's time where the GPU seems the limit. Much more of it would make the host the limit
_recent = deque[tuple[float, bool]](maxlen=32)  # each call's weight, and whether the host limited it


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
            _recent.append((min(self.host, _MOST_WEIGHT_S), self.is_host_limited()))
        return not self._events

    def is_host_limited(self) -> bool:
        """A GPU that has reached a long call may still be far behind at its end."""
        return self.kept_up and self.whole <= 1.1 * self.host + _TAIL_S

    def cost(self) -> float:
        """What ways are compared by."""
        if _is_host_the_limit():
            return max(self.host, self.whole - _HIDDEN_S)
        return max(self.whole, _HOST_WEIGHT * self.host)

    def seconds(self) -> float:
        """What a gain is reported by."""
        return max(self.host, self.whole) if _is_host_the_limit() else self.whole


def _is_host_the_limit() -> bool:
    recent = list(_recent)  # another thread may add to it
    return sum(weight for weight, limited in recent if limited) >= _HOST_LIMITED * sum(weight for weight, _ in recent)


def are_enough(laps: list[Lap]) -> bool:
    """A short call is cheap to repeat, and is the most disturbed."""
    return len(laps) > 1 and len(laps) >= (7 if (host := min(lap.host for lap in laps)) < 3e-3 else 3 - (host > 3e-2))


def typical(laps: list[Lap]) -> Lap:
    """The first may have paid for a first use, and a disturbance only ever adds."""
    return sorted(laps, key=Lap.cost)[len(laps) // 4]


def margin(lap: Lap) -> float:
    """How many times as fast as the stock code a way must be. The host's times vary far more than the GPU's."""
    return 1.01 if lap.cost() > lap.host else 1.1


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


def is_told_by(first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the shape of its first argument tells a call's kind well enough. A list may be a cache that fills."""
    return type(first) is Tensor and not first.is_nested and list not in map(type, (*args, *kwargs.values()))


def described(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """A kind of call, for the report."""
    tensors = [t for t in (*args, *kwargs.values()) if type(t) is Tensor and not t.is_nested]
    return f"{str(tensors[0].dtype).removeprefix('torch.')} {list(tensors[0].shape)}" if tensors else "any call"
