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
from ...runtime.layout import Memory, Shape

ALIGNMENT = 64  # bytes. No kernel of PyTorch's or cuDNN's asks for more


class Outcome(NamedTuple):
    layout: Memory
    same: bool  # the call returns its first argument itself
    view: bool  # the result shares that argument's memory


_outcomes: dict[Any, Outcome] = {}


def layout_of(t: Tensor) -> Memory:
    """Its address is only the offset from an aligned one."""
    return Memory(t.shape, t.stride(), t.dtype, t.data_ptr() % ALIGNMENT)


def allocate(m: Memory, device: torch.device) -> Tensor:
    if not m.address:
        return torch.empty_strided(m.shape, m.strides, dtype=m.dtype, device=device)
    offset, span = m.address // m.dtype.itemsize, sum((n - 1) * s for n, s in zip(m.shape, m.strides, strict=True))
    return torch.empty(offset + span + 1, dtype=m.dtype, device=device).as_strided(m.shape, m.strides, offset)


@functools.lru_cache(maxsize=MOST_ENTRIES)
def channels_last(shape: Shape) -> Shape:
    """The strides of a dense tensor whose channels are neighbours."""
    strides, step = [1] * len(shape), shape[1]
    for d in (*range(len(shape) - 1, 1, -1), 0):
        strides[d], step = step, step * shape[d]
    return tuple(strides)


def outcome_of(device: torch.device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Outcome:
    """Each tensor is given as its `Memory`, each list as a tuple, and each slice as a `Span`.

    Raises what the call raises.
    """
    key = device, function, args, *kwargs.items()
    if (outcome := _outcomes.get(key)) is None:
        made = [_stand_in(a, device) for a in args]
        result = function(*made, **{name: _stand_in(a, device) for name, a in kwargs.items()})
        view = isinstance(made[0], Tensor) and result.untyped_storage() is made[0].untyped_storage()
        outcome = remember(_outcomes, key, Outcome(layout_of(result), result is made[0], view))
    return outcome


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
