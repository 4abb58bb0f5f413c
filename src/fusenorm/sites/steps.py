"""Timing whole training steps with and without the ways, since a call's own time leaves out its backward.

Where the host limits a step, compiled code can lose to eager's backward, which runs in C++. A step lasts from one call
of its first block to the next. Steps vary with their data, so they are compared in neighbouring pairs.
A loop can change after its trial, so compiled steps must go on beating the times that the stock code had in it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..runtime import waiting
from ..runtime.device import capturing
from ..runtime.private import backward_number, checkpoint_pass
from . import timing
from .outcomes import Choice
from .timing import Lap

_CALM = 2  # steps in a row with no one-off work, before the first that is timed
_LEAD, _MOST_PAIRS = 4, 12  # a trial ends once one side has won so many pairs more than the other, or else after these
_MARGIN = 1.03  # by which the ways must win. The trial's stock steps are slowed by their asking
_MOST_UNPAIRED = 24  # steps of a trial that match no neighbour, after which it is given up
_FIRST_REVIEW, _GROWTH = 1024, 8  # in steps
_FIRST_PATIENCE = 8  # compiled steps in a row that miss the stock code's time, before a new trial. It grows likewise
_NOTICE = 64  # steps before a review, from which every block asks again. No checkpoint waits so long for its backward


class _Step(NamedTuple):
    kind: Any
    is_stock: bool
    lap: Lap


class Steps:
    """Of one `compile`."""

    def __init__(self, choices: list[Choice]) -> None:
        self._choices, self._choice = choices, Choice("", "a training step")
        self._first: int | None = None
        self._is_placed = False  # the first block's arguments show its device. A weight norm's do not
        self._begins_in_backward = True  # as it does if every block is inside a reentrant checkpoint
        self._is_stock, self._count, self._review = False, 0, _FIRST_REVIEW
        self._running: _Step | None = None
        self._patience = _FIRST_PATIENCE
        self._stock_checkpoints = WeakKeyDictionary[Any, bool]()
        self.stays_stock = False  # so no block need ask, which costs a small model 2%
        self._reopen()

    def takes_stock(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call, which needs a gradient, runs its stock code. A recomputation goes as its forward did."""
        if self._begins_a_step(module):
            kind, self._begins_in_backward = timing.kind_of(args, kwargs), backward_number() >= 0
            self._first, self._choice.name, self._is_placed = id(module), type(module).__name__, kind[0] is not None
            self._next_step(kind)
        checkpoint, _ = checkpoint_pass()
        return self._is_stock if checkpoint is None else self._stock_checkpoints.setdefault(checkpoint, self._is_stock)

    def has_begun(self) -> bool:
        return self._first is not None

    def ran_unasked(self, module: object) -> None:
        """While it `stays_stock`."""
        if self._begins_a_step(module):
            self.stayed_stock(1)

    def stayed_stock(self, steps: int) -> None:
        self._count += steps
        self.stays_stock &= self._count < self._review - _NOTICE

    def disturbed(self) -> None:
        """The running step has done one-off work."""
        self._calm, self._running = 0, None

    def _begins_a_step(self, module: object) -> bool:
        return (self._first == id(module) or not self._is_placed) and (
            self._begins_in_backward or backward_number() < 0
        )

    def _next_step(self, kind: tuple[Any, ...]) -> None:
        self._count += 1
        if self._count >= self._review:
            self._review *= _GROWTH
            self._reopen()
        if self._stock_seconds and not (self._is_open or self._is_stock):
            self._watch(kind)
        if self._is_open and kind[0] is not None and timing.can_time(kind[0]) and not capturing(kind[0]):
            self._end_step()
            self._begin_step(kind)
        is_settled = self._is_stock and not self._is_open and self._count < self._review - _NOTICE
        self.stays_stock = is_settled and all(self._stock_checkpoints.values())

    def _reopen(self) -> None:
        self._is_open, self._calm, self._unpaired = True, 0, 0
        self._running = None
        self._stock_seconds: dict[Any, float] = {}  # of the trial's quickest stock step of each kind
        self._deadline, self._doubtful = math.inf, 0  # for the running step, and how many in a row have missed theirs
        self._single: _Step | None = None
        self._pairs: list[tuple[_Step, _Step]] = []  # the stock one comes second

    def _end_step(self) -> None:
        step, self._running, self._calm = self._running, None, self._calm + 1
        if step is None or step.lap.end().stalled:
            return
        other, self._single = self._single, step
        if other is not None and other.kind == step.kind and other.is_stock != step.is_stock:
            self._pairs.append((other, step) if step.is_stock else (step, other))
            self._single = None
        elif other is not None:
            self._unpaired += 1

    def _begin_step(self, kind: tuple[Any, ...]) -> None:
        pairs = [(ways.lap, stock.lap) for ways, stock in self._pairs if ways.lap.is_over() and stock.lap.is_over()]
        gain = _gain(pairs) if pairs else None
        lead = sum(1 if stock.seconds() > _MARGIN * ways.seconds() else -1 for ways, stock in pairs)
        if abs(lead) >= _LEAD or len(pairs) >= _MOST_PAIRS or self._unpaired > _MOST_UNPAIRED:
            return self._decide(gain is not None and gain <= _MARGIN, gain)
        single = self._single
        # Each way goes first in every other pair, in case only some steps end with the optimiser's.
        self._is_stock = self._calm > _CALM and (not single.is_stock if single else len(self._pairs) % 2 == 1)
        if self._is_stock and single and not timing.has_room_for_stock(kind[0], single.lap):
            return self._decide(False, gain)
        waiting.note(waiting.TIMED)
        if self._calm > _CALM:
            self._running = _Step(kind, self._is_stock, Lap(kind[0]))

    def _decide(self, is_stock: bool, gain: float | None) -> None:
        self._is_stock, self._is_open = is_stock, False
        for _, (kind, _, lap) in self._pairs:
            if lap.is_over():
                self._stock_seconds[kind] = min(lap.seconds(), self._stock_seconds.get(kind, math.inf))
        self._choice.way = "stock" if is_stock else "compiled"
        self._choice.gain = gain
        if all(choice is not self._choice for choice in self._choices):
            self._choices.append(self._choice)

    def _watch(self, kind: tuple[Any, ...]) -> None:
        """A step of a kind that was not tried is doubtful too, since a smaller one may be limited by the host."""
        now = timing.now()
        self._doubtful = self._doubtful + 1 if now > self._deadline else 0
        self._deadline = now + self._stock_seconds.get(kind, 0.0)
        if self._doubtful >= self._patience:
            self._patience *= _GROWTH
            self._reopen()


def _gain(pairs: list[tuple[Lap, Lap]]) -> float:
    """A quick step stands for each side, since the optimiser's or a disturbance only ever adds.

    A step gets a head start from the GPU's backlog of the other side. By itself, none would be quicker than its host.
    """
    ways, stock = (
        max(timing.typical(side).seconds(), min(lap.host for lap in side)) for side in zip(*pairs, strict=True)
    )
    return stock / ways
