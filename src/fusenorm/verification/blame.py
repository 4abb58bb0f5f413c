"""Finding the first module whose result differs, from checksums that hooks take in a stock run and in a fused one.

A module with a hook is called, not fused, so a hook inside a block could hide the difference. The first round therefore
stops at each patched module, and the next looks inside the one at fault. A compiled block is not looked into.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..recognition.modules import is_scripted
from ..sites.objects import tensors_of
from .runs import comparable

Run = Callable[[AbstractContextManager[Any]], object]  # runs the model inside the context
_CHUNK = 2**22  # bytes


class _Event(NamedTuple):
    module: str
    returned: bool  # or else it has just been called
    author: str | None  # the watched module whose code made these tensors
    checksums: list[Any]


def first_difference(
    modules: Mapping[str, nn.Module], patched: Collection[str], compiled: Collection[str], stock: Run, fused: Run
) -> str | None:
    """The module's name, or None if all of them agree while they are watched."""
    culprit: str | None = None
    while culprit is None or (culprit in patched and culprit not in compiled):
        inside = [name for name in modules if culprit is None or culprit in _ancestors(name)]
        closed = set(inside) & set(patched)
        watched = {name: modules[name] for name in inside if not closed & _ancestors(name)}
        if not watched or (found := _compare(watched, stock, fused)) is None:
            break
        culprit = found
    return culprit


def _ancestors(name: str) -> set[str]:
    parts = name.split(".") if name else []
    return {".".join(parts[:length]) for length in range(len(parts))}


def _compare(watched: Mapping[str, nn.Module], stock: Run, fused: Run) -> str | None:
    want, got = list[_Event](), list[_Event]()
    stock(_watching(watched, want))
    fused(_watching(watched, got))
    wanted_calls, made_calls = (Counter(event.module for event in events) for events in (want, got))
    expected: dict[tuple[str, bool], list[Any]] = {}
    for event in reversed(want):
        expected.setdefault(event[:2], []).append(event.checksums)
    for event in got:
        # A rewrite leaves out the calls that it fuses. The remaining ones cannot be paired.
        if wanted_calls[event.module] == made_calls[event.module] and expected[event[:2]].pop() != event.checksums:
            return event.author
    return None


@contextlib.contextmanager
def _watching(modules: Mapping[str, nn.Module], events: list[_Event]) -> Iterator[None]:
    names, running, checksum = {module: name for name, module in modules.items()}, list[str](), _Checksum()

    def called(module: nn.Module, *arguments: Any) -> None:
        events.append(_Event(names[module], False, running[-1] if running else None, checksum.of(arguments)))
        running.append(names[module])

    def returned(module: nn.Module, arguments: Any, result: Any) -> None:
        events.append(_Event(names[module], True, running.pop(), checksum.of(result)))

    with contextlib.ExitStack() as hooks:
        for module in modules.values():
            if not is_scripted(module):
                hooks.enter_context(module.register_forward_pre_hook(called, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(returned, always_call=True))
        yield


class _Checksum:
    """Sums of bytes times random weights, taken on the tensor's device. A run's activations would not fit in memory."""

    def __init__(self) -> None:
        drawn = torch.randint(2**31, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu")
        self._drawn, self._weights = drawn, dict[torch.device, Tensor]()

    def of(self, value: Any) -> list[Any]:
        return [(t.shape, t.dtype, self._sums(comparable(t))) for t in tensors_of(value) if not t.is_meta]

    def _sums(self, t: Tensor) -> list[int]:
        if t.device not in self._weights:
            self._weights[t.device] = self._drawn.to(t.device)
        flat = t.new_empty(t.shape).copy_(t).view(-1)
        if t.is_floating_point():
            flat.masked_fill_(flat.isnan(), torch.nan)  # any NaN matches any other
        chunks = flat.view(torch.uint8).split(_CHUNK) if len(flat) else ()
        return [int((chunk * self._weights[t.device][: len(chunk)]).sum()) for chunk in chunks]
