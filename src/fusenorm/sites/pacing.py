"""What holds for the length of one call of a compiled model, which is a call of its outermost site."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..runtime import stack, waiting, workers
from ..runtime.trace import record_fallback
from .buckets import note_ddp
from .outcomes import Choice
from .steps import Steps
from .way import STOCK, inner_sites

_FIRST_CALL = "a model's first call runs its stock code, so that it waits for nothing"
_CAUGHT_UP = 2  # calls in a row that leave nothing undone


class _Running(threading.local):
    at_end: list[Callable[[], None]] | None = None  # None outside a call
    steps: Steps | None = None
    inputs: tuple[int, ...] = ()  # see `_as_autograd_sees`


running = _Running()


class Pacing:
    """The sites of one `compile` share it."""

    def __init__(self, waits: bool, choices: list[Choice]) -> None:
        self._waits, self._is_first = waits, True
        self._catching_up = 0
        self._seconds: dict[str, float] = {}  # that the host spent on the latest call of each class of module
        self.steps = Steps(choices)
        self.lookout: Any = None  # the `Lookout` of sites that are installed

    def wait(self, timeout: float | None) -> bool:
        """For the workers. The calls that follow then wait too, until they leave nothing undone."""
        self._catching_up = _CAUGHT_UP
        return workers.wait(timeout)

    def run(
        self, call: Callable[[], Any], name: str, wants_gradient: Callable[[], bool], inputs: Iterable[Any] = (),
        is_idle: bool = False,
    ) -> Any:  # fmt: skip
        """If it `is_idle`, no site inside it is asked, so it goes no deeper than the stock code."""
        thread, is_first, self._is_first = waiting.thread, self._is_first, False
        waited, outer = thread.waits, thread.notes
        thread.waits, thread.stalled, thread.notes = self._waits or thread.insists or self._catching_up > 0, 0.0, 0
        running.at_end = at_end = list[Callable[[], None]]()
        note_ddp()
        grad_enabled = torch.is_grad_enabled()
        running.steps, running.inputs = self.steps, _as_autograd_sees(inputs) if grad_enabled else ()
        began, is_long = time.perf_counter(), self._seconds.get(name, 0) > stack.LEAST_S
        try:
            if thread.waits or not is_first or (grad_enabled and wants_gradient()):
                return stack.in_one_chunk(call) if is_long and not is_idle else call()
            waiting.note(waiting.AGAIN)
            record_fallback(name, _FIRST_CALL)
            with inner_sites(STOCK):
                return call()
        finally:
            running.steps, running.inputs, self._seconds[name] = None, (), time.perf_counter() - began
            if thread.notes & ~waiting.TIMED:
                self.steps.disturbed()
            if self._catching_up:
                self._catching_up = _CAUGHT_UP if thread.notes else self._catching_up - 1
            thread.waits, thread.notes, running.at_end = waited, thread.notes | outer, None
            for end in at_end:
                end()


def _as_autograd_sees(inputs: Iterable[Any]) -> tuple[int, ...]:
    """For each tensor: 0 if it needs no gradient, 1 if it is a result that does, and 2 if it is such a leaf."""
    return tuple([t.requires_grad * (1 + t.is_leaf) for x in inputs for t in leaves_of(x) if type(t) is torch.Tensor])


def leaves_of(argument: Any) -> Sequence[Any]:
    """Most arguments are no containers, and `tree_leaves` is slow to find that out."""
    return tree_leaves(argument) if isinstance(argument, (tuple, list, dict)) else (argument,)
