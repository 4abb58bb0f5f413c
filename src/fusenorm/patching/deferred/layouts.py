"""The layout that eager gives the result of a call.

PyTorch has many rules for it, and dimensions of size 1 can decide. So it is asked: the first call with a signature
runs on uninitialised tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.cache import MOST_ENTRIES, remember
from ...runtime.layout import Memory, allocate, layout_of


class NotDeferred(Exception):
    """PyTorch must make this call, on real tensors."""


class Outcome(NamedTuple):
    layout: Memory
    same: bool  # the call returns its first argument itself
    view: bool  # the result shares that argument's memory


_outcomes: dict[Any, Outcome] = {}


def can_be_new(m: Memory) -> bool:
    """Whether a new tensor can have this layout."""
    return not m.address and 0 not in m.strides


def outcome_of(device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Outcome:
    """Each tensor is given as its `Memory`, each list as a tuple, and each slice as a `Span`.

    Raises `NotDeferred` if the call fails. So does the real one, unless only the stand-ins did not fit in memory.
    """
    key = device, function, args, *kwargs.items()
    if (outcome := _outcomes.get(key)) is None:
        result, first = _on_stand_ins(device, function, args, kwargs)
        view = isinstance(first, Tensor) and result.untyped_storage() is first.untyped_storage()
        outcome = remember(_outcomes, key, Outcome(layout_of(result), result is first, view))
    return outcome


@functools.lru_cache(maxsize=MOST_ENTRIES)
def layouts_of(device: torch.device, function: Callable[..., Any], *args: Any) -> tuple[Memory, ...]:
    """Likewise, for a function that returns several new tensors."""
    return tuple(map(layout_of, _on_stand_ins(device, function, args, {})[0]))


def _on_stand_ins(device: torch.device, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The result, and the first argument."""
    try:
        made = _stand_in(args, device)
        return function(*made, **{name: _stand_in(a, device) for name, a in kwargs.items()}), made[0]
    except Exception:
        raise NotDeferred from None


class Span(NamedTuple):
    """A slice that can be a key."""

    start: Any
    stop: Any
    step: Any
    kind: str = "slice"  # so that it equals no tuple of sizes


def _stand_in(argument: Any, device: torch.device) -> Any:
    if type(argument) is Memory:
        return allocate(argument, device)
    if type(argument) is Span:
        return slice(*argument[:3])
    return tuple(_stand_in(a, device) for a in argument) if type(argument) is tuple else argument
