"""Finding the fastest of a module's ways, its stock code among them, for each kind of call.

The ways and the stock code run a few real calls by turns. Modules that are alike share
the work and the choice. It is made again when a worker has finished what a way lacked, and at intervals that grow.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.utils._pytree import tree_leaves

from ..dispatch.sharded import has_dtensor
from ..runtime import waiting, workers
from ..runtime.device import capturing
from ..runtime.private import checkpointing, interception, running_transform
from ..runtime.trace import Call, Tally, listeners
from . import slots, timing
from .attachment import Attachment
from .idle import Idle
from .outcomes import Choice
from .pacing import leaves_of, running
from .timing import Lap
from .way import CHOOSE, FIRST, LEAST_GPU_TIME, STOCK, Declined, Way, inner, inner_sites

NO_GAIN = "its stock code is as quick for this kind of call"
NOT_READY = "its faster ways are still being compiled"
_TIMED = "its stock code ran, to time the other ways against"
_WITH_GRADIENTS = "any call while gradients are on"
_FIRST_REVIEW, _GROWTH = 4096, 8  # in calls
_REPEATS = 31
_MOST_DECLINED = 8  # calls, after which a way is left out of a trial
_MOST_STALLED = 16  # calls that did one-off work and are not counted. If every call has a new size, that is its cost


class Trial:
    """Of one kind of call. Ways go by their numbers, and the stock code is the last."""

    def __init__(self, names: Sequence[str], choice: Choice) -> None:
        self.choice, self.stock, self._names = choice, len(names), [*names, "stock"]
        self.best: int | None = None
        self.winner = timing.Winner(self.stock)  # of the laps
        self._gain: float | None = None  # the winner's
        self.stock_way = _stock_way  # how the stock code runs, if it is the best
        self.on_gpu = list(reversed(range(self.stock)))  # the ways in the order for a CUDA graph
        self.calls, self.review = 0, _FIRST_REVIEW
        self.asleep: dict[int, int] = {}  # ways that wait for a worker, each with `workers.finished()` at the time
        self._laps: list[list[Lap]] = [[] for _ in self._names]
        self._declined = [0] * len(self._names)
        self._stalled = 0
        self._has_room: bool | None = None  # for the stock code

    def reopen(self) -> None:
        if self.calls >= self.review:
            self.review, self._stalled = self.review * _GROWTH, 0
            self._laps, self._declined = [[] for _ in self._names], [0] * len(self._names)
        self.best, self.asleep = None, {i: at for i, at in self.asleep.items() if at == workers.finished()}

    def next_timed(self, device: torch.device) -> int | None:
        """The way to time on this call. None while the GPU has not got that far, or once `best` is known."""
        entered = [i for i in range(self.stock) if i not in self.asleep and self._declined[i] < _MOST_DECLINED]
        laps, lacking = self._laps, [i for i in reversed(entered) if not timing.are_enough(self._laps[i])]
        if entered and self._has_room is None and len(first := laps[entered[-1]]) > 1 and first[0].is_over():
            self._has_room = timing.has_room_for_stock(device, first[0])
        lacking += [self.stock] * bool(entered and self._has_room and not timing.are_enough(laps[self.stock]))
        if lacking:
            return min(lacking, key=lambda i: max(len(laps[i]), 1))  # by turns, since the host's speed drifts
        if (self._has_room is not None or not entered) and all(lap.is_over() for own in laps for lap in own):
            self._decide(entered)
        return None

    def ran(self, way: int, lap: Lap | None, notes: int, finished: int) -> None:
        if notes & waiting.WORKER and not notes & waiting.AGAIN:
            self.best, self.asleep[way], self._laps[way] = None, finished, []
        elif lap is not None and not notes & waiting.AGAIN:
            self._stalled += lap.stalled
            if not lap.stalled or self._stalled > _MOST_STALLED:
                self._laps[way].append(lap)

    def declined(self, way: int) -> None:
        self._declined[way] += 1

    def settle(self, fuses: bool | None = None) -> None:
        """`fuses` is the verdict of whole passes, if they have one."""
        way, is_clear = self.winner.way, self.winner.is_clear
        self.best = best = way if (is_clear if fuses is None else fuses) else self.stock
        self.choice.way, self.choice.gain = self._names[best], self._gain if best == way else 1.0

    def _decide(self, entered: list[int]) -> None:
        usual = {i: timing.typical(self._laps[i]) for i in (*entered, self.stock) if self._laps[i]}
        self.winner = timing.winner(self._laps, entered)
        self._gain = usual[self.stock].seconds() / usual[self.winner.way].seconds() if self.stock in usual else None
        self.settle()
        # Where the host held the GPU up, the GPU's own time is not known, and a way is taken to save some.
        known = {i: lap.whole for i, lap in usual.items() if i == self.stock or lap.host < 0.7 * lap.whole}
        ways = sorted(reversed(range(self.stock)), key=lambda i: known.get(i, 0))
        self.on_gpu = [i for i in ways if known.get(i, 0) <= known.get(self.stock, math.inf)]
        self.stock_way = stock_throughout if len(usual) > 1 and not self.asleep else _stock_way
        self.choice.reason = NOT_READY if self.asleep else ""


def are_idle(trials: Collection[Trial | None]) -> bool:
    """Whether there are some, and the stock code has won each."""
    return bool(trials) and all(trial and trial.best == trial.stock and not trial.asleep for trial in trials)


class Group:
    """Modules of one class whose weights have the same shapes. It holds none of them."""

    def __init__(self, name: str, choices: list[Choice]) -> None:
        self.name, self.choices, self.is_sharded = name, choices, False
        self.trials: dict[Any, Trial | None] = {}  # None for a kind of call that is not timed

    def review(self) -> None:
        for trial in filter(None, self.trials.values()):
            trial.calls = trial.review

    def gains_nothing(self) -> bool:
        """Whether the stock code has won for every kind of call so far."""
        return are_idle(self.trials.values())


class Fastest:
    """A `Way` that takes the fastest of some others, which have names for the report. It serves one module."""

    def __init__(
        self, group: Group, ways: Mapping[str, Way], idle: Idle | None = None, times_gradients: bool = False,
        kind_of: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]] = timing.kind_of,
    ) -> None:  # fmt: skip
        """A call that needs a gradient is timed only with `times_gradients`. For `idle`, others gain nothing."""
        self._times_gradients, self._kind_of = times_gradients, kind_of
        self._group, self._names, self._ways, self._idle = group, list(ways), list(ways.values()), idle
        self._in_order = range(len(ways))
        # The shape of a call's first argument, its way, and the seconds that this saves.
        self._latest: tuple[Any, Way, float] = None, _stock_way, 0.0
        self._repeats = 0  # further calls of that shape that take it without a look at their kind
        self._is_sharded: bool | None = None  # in training

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        """Every patched call comes through here, so it is written for speed."""
        if (rule := inner.rule) is FIRST and len(self._ways) == 1:
            return self._ways[0](module, args, kwargs, tally)
        x = timing.first_argument(args, kwargs)
        if rule is FIRST or running_transform():
            return self._first_of(self._in_order, (module, args, kwargs, tally))
        shape, way, saving = self._latest
        may_repeat = self._repeats > 0 and rule is CHOOSE and not is_grad_enabled()
        is_on_trial = self._idle is not None and self._idle.passes.is_open
        if may_repeat and not is_on_trial and type(x) is Tensor and not x.is_nested and x.shape == shape:
            self._repeats -= 1
            inner.saved += saving
            inner.rule = CHOOSE if way is _stock_way else FIRST
            try:
                if type(result := way(module, args, kwargs, tally)) is not Declined:
                    return result
            finally:
                inner.rule = CHOOSE
        return self._choose(x, (module, args, kwargs, tally))

    def _choose(self, x: Any, call: tuple[Any, ...]) -> Any:
        began, group, idle, (module, args, kwargs, _) = timing.now(), self._group, self._idle, call
        is_timed = not (grad_enabled := is_grad_enabled()) or (self._times_gradients and not checkpointing())
        if not is_timed and wants_gradient(module, args, kwargs):
            return self._in_training(call)
        if (kind := self._kind_of(args, kwargs)) not in group.trials:
            self._add_trial(kind, module, args, kwargs)
        is_lookout = idle is not None and idle.saw(module, _WITH_GRADIENTS if grad_enabled else kind)
        if (trial := group.trials[kind]) is None:
            inner.saved = math.inf
            return self._in_step(call) if group.is_sharded else self._first_of(self._in_order, call)
        if inner.rule is LEAST_GPU_TIME:
            return self._first_of(trial.on_gpu, call)
        trial.calls += 1
        if trial.calls >= trial.review or (trial.asleep and min(trial.asleep.values()) != workers.finished()):
            trial.reopen()
        if trial.asleep:
            waiting.note(waiting.WORKER)
        if idle is not None and trial.best is None:
            idle.passes.disturb()
        elif idle is not None and not trial.winner.is_sure:
            trial.settle(idle.fuses((trial, trial.review), trial.winner.saving))
        is_on_trial = idle is not None and idle.passes.is_open
        if (best := trial.best) is None and (capturing(kind[0]) or interception()):
            return self._first_of(trial.on_gpu, call)
        self._repeats, is_idle = 0, best == trial.stock
        if idle is not None and best is not None and (trial.winner.is_sure or not is_on_trial):
            idle.was_idle(module) if is_idle else idle.was_busy(module)
        if is_idle:
            result = _run_stock(NOT_READY, *call) if trial.asleep else trial.stock_way(*call)
        else:
            result = self._noting(trial, kind[0], call, began)
            inner.saved += trial.winner.saving
        if best is None or best != trial.best or trial.asleep or is_on_trial:
            return result
        is_told = timing.is_told_by(x, args, kwargs)
        if idle is not None and is_idle:
            if is_lookout and (is_told or group.gains_nothing()):
                trial.calls += idle.nap(module, args, kwargs, trial.stock_way is stock_throughout)
        elif is_told and not is_lookout:
            way, saving = (trial.stock_way, 0.0) if is_idle else (self._ways[best], trial.winner.saving)
            self._latest, self._repeats = (x.shape, way, saving), _REPEATS
            trial.calls += _REPEATS
        return result

    def _in_training(self, call: tuple[Any, ...]) -> Any:
        idle, (module, args, kwargs, _) = self._idle, call
        is_lookout = idle is not None and idle.saw(module, _WITH_GRADIENTS)
        result = stock_throughout(*call) if self._is_in_a_stock_step(module, args, kwargs) else self._in_step(call)
        if idle is not None:
            idle.was_idle(module)
            if is_lookout and type(result) is Declined:
                idle.nap(module, args, kwargs, with_its_parts=False)
        return result

    def _is_in_a_stock_step(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if (steps := running.steps) is None:
            return False
        if self._is_sharded is None:
            self._is_sharded = is_sharded(module, args, kwargs)
        if self._is_sharded or not steps.takes_stock(module, args, kwargs):
            return False
        if (attachment := Attachment.of(module)) is not None:
            attachment.follows = steps
        return True

    def _add_trial(self, kind: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trial = None
        self._group.is_sharded |= is_sharded(module, args, kwargs)
        if kind[0] is not None and timing.can_time(kind[0]) and not self._group.is_sharded:
            trial = Trial(self._names, choice := Choice(self._group.name, timing.described(args, kwargs)))
            self._group.choices.append(choice)
        self._group.trials.setdefault(kind, trial)

    def _in_step(self, call: tuple[Any, ...]) -> Any:
        """Both passes of a checkpoint must take the same way, and so must all ranks that share a DTensor."""
        before, inner.saved = inner.is_in_step, math.inf
        inner.is_in_step = bool(self._is_sharded) or self._group.is_sharded  # the steps of others are timed
        try:
            with contextlib.nullcontext() if waiting.thread.waits else waiting.insisting():
                return self._first_of(self._in_order, call)
        finally:
            inner.is_in_step = before

    def _noting(self, trial: Trial, device: torch.device, call: tuple[Any, ...], began: float) -> Any:
        """Run the best way, or the one that is to be timed. That pays for its site, unlike the stock code."""
        thread, timed = waiting.thread, trial.next_timed(device) if trial.best is None else None
        if trial.best is None:
            thread.notes |= waiting.TIMED
        way = next((i for i in (timed, trial.best, *self._in_order) if i is not None and i not in trial.asleep), None)
        if way is None or way == trial.stock:
            if timed is None:
                return _run_stock(NOT_READY if trial.asleep else NO_GAIN, *call)
            with inner_sites(STOCK):
                lap = Lap(device)
                result = _run_stock(_TIMED, *call)
            trial.ran(timed, lap.end(), 0, 0)
            return result
        outer, thread.notes, finished = thread.notes, 0, workers.finished()
        try:
            timer = None if timed is None else Lap(device, timing.now() - began)
            if type(result := self._first_of((way,), call)) is not Declined:
                trial.ran(way, timer and timer.end(), thread.notes, finished)
                return result
            if not thread.notes & waiting.AGAIN:
                trial.declined(way)
        finally:
            thread.notes |= outer
        return self._first_of([i for i in self._in_order if i != way and i not in trial.asleep], call, result)

    def _first_of(self, ways: Sequence[int], call: tuple[Any, ...], result: Any = Declined(NO_GAIN)) -> Any:  # noqa: B008
        before = inner.rule
        inner.rule = FIRST if before is CHOOSE else before
        try:
            for i in ways:
                if type(result := self._ways[i](*call)) is not Declined:
                    break
            return result
        finally:
            inner.rule = before


def _run_stock(reason: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    tally[reason] += 1
    for calls in listeners.get()[1:]:
        calls.append(Call(type(module).__name__, "torch", reason))
    return type(module).forward(module, *args, **kwargs)


_stock_way: Way = functools.partial(_run_stock, NO_GAIN)


def stock_throughout(*call: Any) -> Any:
    """As it was timed, and beat the ways that fuse what is inside it. A part that fused alone might cost the rest."""
    before, inner.rule = inner.rule, STOCK
    try:
        return _run_stock(NO_GAIN, *call)
    finally:
        inner.rule = before


def wants_gradient(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an argument or a weight requires one."""
    for value in (*args, *kwargs.values()):
        if any(issubclass(type(t), Tensor) and t.requires_grad for t in leaves_of(value)):
            return True
    parts, seen = [module], {id(module)}
    while parts:
        part = parts.pop()
        if any(weight is not None and weight.requires_grad for weight in slots.parameters(part).values()):
            return True
        parts += (new := [child for child in slots.children(part) if id(child) not in seen])
        seen.update(map(id, new))
    return False


def is_sharded(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A check of such a call communicates, so no rank may make one on its own."""
    return has_dtensor([*tree_leaves((args, kwargs)), *module.parameters()])
