"""Saving what a call may change, and putting it back in place, so that aliases, strides and addresses stay."""

from __future__ import annotations

import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.generators import all_devices, random_states, set_random_states
from ..sites.memory import Saved, has_storage
from ..sites.objects import reachable

MOST_BYTES = 2**28  # of the model's own tensors that are copied. All of its weights may not fit twice


class Attributes:
    """Which object each attribute and container holds. A patch is made of attributes, so this also sets or lifts it."""

    def __init__(self, root: Any) -> None:
        found = list(reachable(root, modules=True))
        self._mappings = [(each, _items(each)) for each in found if isinstance(each, dict)]
        self._sequences = [(each, list(each)) for each in found if isinstance(each, (list, deque))]
        self._sets = [(each, set(each)) for each in found if isinstance(each, set)]

    def restore(self) -> None:
        for mapping, saved in self._mappings:
            now = _items(mapping)
            if not (_identical(now, saved) and _identical(now.values(), saved.values())):
                mapping.clear()
                for key, value in saved.items():
                    mapping[key] = _as_placed(value, now.get(key))
        for sequence, items in self._sequences:
            if not _identical(sequence, items):
                sequence.clear()
                sequence.extend(items)
        for members, kept in self._sets:
            members.intersection_update(kept)
            members.update(kept)


def _items(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return dict(mapping.items())


def _identical(ours: Any, theirs: Any) -> bool:
    return len(ours) == len(theirs) and all(a is b for a, b in zip(ours, theirs, strict=True))


def _as_placed(saved: Any, now: Any) -> Any:
    """Offloading and sharding swap parameters and move buffers. Where those are is left to them."""
    if not (isinstance(saved, Tensor) and isinstance(now, Tensor)):
        return saved
    if isinstance(saved, nn.Parameter) or (saved.is_meta and not now.is_meta):
        return now
    return saved.to(now.device)


class Contents:
    """The values of tensors, copied to the CPU, and the states of the random generators.

    Every tensor of the arguments is copied. Of the model's, buffers and caches go before parameters, and small ones
    before large, until `MOST_BYTES` is reached.
    """

    def __init__(self, model: Any, arguments: Any) -> None:
        given, own = list(reachable(arguments, modules=False)), list(reachable((model, arguments), modules=True))
        self._generators = [*_generator_states(own)]
        self._memory = Saved("cpu")
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}  # a tensor, and an alias that keeps its layout
        for t in filter(has_storage, given):
            self._save(t)
        room = MOST_BYTES
        for t in sorted(filter(has_storage, own), key=lambda t: (isinstance(t, nn.Parameter), t.nbytes)):
            if (size := 0 if t in self._memory else t.untyped_storage().nbytes()) <= room:
                room -= size
                self._save(t)
            else:
                self._memory.watch(t)

    def _save(self, t: Tensor) -> None:
        self._tensors[id(t)] = t, t.detach()
        self._memory.copy(t)

    def restore(self) -> None:
        for restore in self._generators:
            restore()
        for t, alias in self._tensors.values():
            if t.device == alias.device and _layout(t) != _layout(alias):
                t.data = alias
        self._memory.restore()

    def is_as_saved(self, t: Tensor) -> bool:
        """False for a tensor that has been made or written to since."""
        if id(t) not in self._tensors or t not in self._memory:
            return not has_storage(t)
        return self._memory.is_unchanged(t)

    def lost(self) -> int:
        """How many tensors that were too large to copy have been written to."""
        return len(self._memory.written())


def _layout(t: Tensor) -> tuple[Any, ...]:
    return t.data_ptr(), t.shape, t.stride(), t.dtype


def _generator_states(objects: list[Any]) -> Iterator[Callable[[], object]]:
    """Functions that set the generators back: the global ones, and those among the objects."""
    yield partial(set_random_states, random_states(all_devices()))
    for each in objects:
        if isinstance(each, torch.Generator):
            yield partial(each.set_state, each.get_state())
    yield partial(random.setstate, random.getstate())
    with contextlib.suppress(ImportError):
        import numpy

        yield partial(numpy.random.set_state, numpy.random.get_state())
