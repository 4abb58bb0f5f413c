"""`Replay`: the way that a site is offered.

A kind of call is first timed as it is. If the host limits it, each exact call of that kind goes through these steps,
one on each of its repeats. The caller always gets the result of one real run.

    observe     the stock code runs, and must leave the state as it was
    rehearse    the inner sites take the ways that the recording will have, until those leave nothing undone
    record      two extra runs, and a first check against the stock code

While a worker is compiling, the stock code is recorded, and recorded again later. The outermost module has the first
go. Those inside it begin only if it is refused.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ..runtime import capture, waiting, workers
from ..runtime.collecting import without_collections
from ..runtime.device import capturing
from ..runtime.overrides import overridden
from ..runtime.private import interception
from ..runtime.trace import FUSED, Call, Tally, listeners, trace, untraced
from ..sites import timing
from ..sites.choosing import is_sharded, wants_gradient
from ..sites.memory import has_storage, storage_address
from ..sites.outcomes import Choice
from ..sites.schedule import Schedule
from ..sites.settings import call_settings
from ..sites.site import ask
from ..sites.timing import Lap
from ..sites.way import CHOOSE, LEAST_GPU_TIME, PASS, STOCK, Rule, Way, inner, inner_sites
from . import arena, pauses
from .calls import Arguments
from .checking import Check
from .laps import Laps, is_limited_by_the_host
from .observing import Seen
from .operators import Findings, examined, without_kept_casts
from .recording import Recording, Unwanted
from .refusal import Kept, Refused
from .state import State

T = TypeVar("T")
REPLAYED = Call("replay", "kernel")
REPLAYED_STOCK = Call("replay", "torch", "a CUDA graph of PyTorch's own kernels ran")
CHECKING = Call("replay", "torch", "its stock code ran, to be observed or to check a CUDA graph against")
logger = logging.getLogger("fusenorm")

_LONGEST_S = 0.3  # of a call that is tried. Recording takes about six times as long
_LEAST_GAIN = 1.02
_FIRST_RETRY, _GROWTH = 64, 8  # in calls, after a refusal
_MOST_CALLS = 64  # exact calls that are remembered, with their recordings
_MOST_MISSES = 8  # calls in a row that are new, after which the inner modules may begin
_MOST_CHANGES = 3  # observed calls in a row that change the state. The first may only have filled a cache
_MOST_REHEARSALS = 64
# Steps are paid for in calls' worth of time. Replays earn that, and so does a hundredth of every other call.
_STEP_COST, _MOST_CREDIT, _CREDIT_PER_CALL = 4, 60, 0.01


class _Thread(threading.local):
    claimed = False  # an outer module is replayed, or may yet be


_thread = _Thread()


@dataclass
class _Kind:
    """Calls that take about as long."""

    choice: Choice
    laps: Laps = field(default_factory=Laps)
    saves: float | None = None  # the share of a call's time, once that is known
    saving: float = math.inf  # seconds, against the stock code
    is_tried: bool = False
    was_replayed: bool = False  # on its latest call
    claims: bool = True
    calls: int = 0
    misses: int = 0
    rests_until: int = 0  # a number of calls
    rests_while: int | None = None  # a number of the workers' finished jobs
    masks: Any = None  # how the latest call's differed from its recording's
    retry: int = _FIRST_RETRY


@dataclass
class _Exact:
    """Calls with the same key."""

    calls: int = 0
    changes: int = 0
    lapses: int = 0  # in a row, before it could be recorded
    unchecked: int = 0
    rehearsals: int = 0
    state: State | None = None
    findings: Findings | None = None
    is_rehearsed: bool = False
    lacks_a_workers_code: bool = False
    recording: Recording | None = None
    traced: list[Call] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)


class Replay:
    """For one module. `others` are its other ways. `is_forced` replays it whether or not that is faster."""

    def __init__(self, others: Sequence[Way], choices: list[Choice], is_forced: bool, is_block: bool) -> None:
        self._others, self._choices, self._is_forced, self._is_block = others, choices, is_forced, is_block
        self._kinds: dict[Any, _Kind | None] = {}
        self._exact = OrderedDict[Any, _Exact]()
        self._seen, self._credit = Seen(), float(_MOST_CREDIT)
        self._state: State | None = None  # the latest, which the next exact call may share

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        trains = args and type(args[0]) is Tensor and args[0].requires_grad and torch.is_grad_enabled()
        if trains or inner.rule is not CHOOSE or interception():
            return PASS
        key = timing.kind_of(args, kwargs | {pauses.MASK: None} if pauses.MASK in kwargs else kwargs)  # a mask grows
        if (kind := self._kinds.get(key)) is None and (kind := self._new_kind(key, module, args, kwargs)) is None:
            return PASS
        was_replayed, kind.was_replayed = kind.was_replayed, False  # if so, the key and the state answer the next line
        if not was_replayed and torch.is_grad_enabled() and wants_gradient(module, args, kwargs):
            return PASS
        kind.calls += 1
        call, device = (module, args, kwargs, tally), key[0]
        if kind.calls < kind.rests_until and kind.rests_while in (None, workers.finished()):
            return self._plainly(call, kind.claims)
        if capturing(device) or (memory := arena.arena_for(device)) is None:
            return PASS
        if not kind.is_tried and not self._is_worth_trying(kind):
            return (
                self._timed(kind, device, call) if kind.calls >= kind.rests_until else self._plainly(call, kind.claims)
            )
        if kind.saves is None and kind.laps.lack_the_stock_code():
            kind.was_replayed = was_replayed
            return self._timed(kind, device, call)
        lap = Lap(device) if kind.saves is None and kind.laps.lack_a_replay() else None
        try:
            arguments = Arguments(args, kwargs, self._is_block)
        except Refused as why:
            self._refuse(kind, why)
            return PASS
        if arguments.late and torch.is_grad_enabled():  # what the cache holds may need a gradient
            return PASS
        exact = self._exact_for((memory, arguments.key, kind.masks, *call_settings(), overridden()), kind)
        with capture.lock:
            # Checking a large model's Python takes milliseconds. Where it can, the GPU works meanwhile.
            is_early = bool(was_replayed and exact.recording and exact.recording.is_harmless)
            is_early = is_early and exact.state is not None and exact.state.tensors_hold()
            if exact.state is not None and not is_early and not exact.state.holds():
                self._lapse(kind, exact, exact.state.changed)
            if exact.recording is not None and memory.hold() != exact.recording.generation:
                exact.recording = None
            if exact.lacks_a_workers_code and (workers.are_idle() or waiting.thread.waits):
                exact.is_rehearsed = exact.lacks_a_workers_code = False
                exact.recording = None
                if not self._is_forced:
                    kind.saves = None
                    kind.laps.forget_replays()
            if exact.recording is not None and not _is_in_the_state(exact.state, exact.findings, arguments):
                kind.was_replayed = True
                with contextlib.suppress(Unwanted):
                    return self._replay(kind, exact, memory, arguments, call, is_early, lap)
                kind.was_replayed, is_early = False, False
                self._lapse(kind, exact, exact.state.changed if exact.state else "")
            if is_early and exact.state is not None and not exact.state.holds():
                self._lapse(kind, exact, exact.state.changed)
        if was_replayed and torch.is_grad_enabled() and wants_gradient(module, args, kwargs):
            return PASS
        return self._prepare(kind, exact, memory, arguments, call)

    def review(self) -> None:
        for kind in filter(None, self._kinds.values()):
            kind.rests_until = 0

    def _new_kind(self, key: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Kind | None:
        if key not in self._kinds:
            self._kinds[key] = None
            is_served = key[0] is not None and arena.serves(key[0]) and (self._is_forced or timing.can_time(key[0]))
            if is_served and not is_sharded(module, args, kwargs):
                self._choices.append(choice := Choice(type(module).__name__, timing.described(args, kwargs)))
                self._kinds[key] = _Kind(choice, is_tried=self._is_forced, saves=0.5 if self._is_forced else None)
        return self._kinds[key]

    def _exact_for(self, key: Any, kind: _Kind) -> _Exact:
        with capture.lock:
            if (exact := self._exact.get(key)) is None:
                kind.misses, exact = kind.misses + 1, self._exact.setdefault(key, _Exact())
                if len(self._exact) > _MOST_CALLS:
                    self._exact.popitem(last=False)
            else:
                kind.misses = 0
                self._exact.move_to_end(key)
        exact.calls += 1
        return exact

    def _plainly(self, call: tuple[Any, ...], claims: bool) -> Any:
        self._credit = min(self._credit + _CREDIT_PER_CALL, _MOST_CREDIT)
        before, _thread.claimed = _thread.claimed, claims or _thread.claimed
        try:
            return ask(self._others, *call)
        finally:
            _thread.claimed = before

    def _timed(self, kind: _Kind, device: torch.device, call: tuple[Any, ...]) -> Any:
        is_stock, waits = kind.laps.is_stocks_turn(), waiting.thread.waits
        unhindered = contextlib.nullcontext() if waits else waiting.without_stalls()
        with waiting.noted() as notes, inner_sites(STOCK if is_stock else CHOOSE), unhindered:
            lap = Lap(device)
            result = self._plainly(call, claims=True)
            lap.end()
        if not (waits and notes[0] & waiting.AGAIN):
            kind.laps.ran(lap, is_stock)
        waiting.note(waiting.TIMED)
        return result

    def _is_worth_trying(self, kind: _Kind) -> bool:
        """If it is not, the kind rests. Faster ways inside it may yet leave the host as its limit."""
        kind.rests_until = 0
        if (lap := kind.laps.quickest()) is None:
            return False
        if (is_limited := is_limited_by_the_host(lap)) and lap.whole <= _LONGEST_S:
            kind.is_tried = kind.laps.has_the_first()
        else:
            self._rest(kind, claims=not is_limited, rests_while=workers.finished())
        return kind.is_tried

    def _rest(self, kind: _Kind, claims: bool, rests_while: int | None = None) -> None:
        kind.rests_until, kind.rests_while, kind.claims = kind.calls + kind.retry, rests_while, claims
        kind.retry *= _GROWTH if rests_while is None or workers.are_idle() else 1
        kind.is_tried, kind.choice.way, kind.laps = self._is_forced, None, Laps()
        kind.saves = kind.saves if self._is_forced else None

    def _refuse(self, kind: _Kind, why: BaseException) -> None:
        self._rest(kind, claims=False)
        kind.choice.way, kind.choice.gain, kind.choice.reason = "no replay", None, str(why)
        waiting.note(waiting.TIMED)  # of the modules inside it

    def _lapse(self, kind: _Kind, exact: _Exact, changed: str) -> None:
        logger.info("a replay of %s has lapsed, since %s changed", kind.choice.name, changed)
        exact.lapses = 0 if exact.recording else exact.lapses + 1
        exact.state, exact.findings, exact.recording, exact.is_rehearsed = None, None, None, False
        if exact.lapses >= _MOST_CHANGES:
            self._refuse(kind, Refused(f"{changed} changes between its calls"))

    def _replay(
        self, kind: _Kind, exact: _Exact, memory: Any, arguments: Arguments, call: tuple[Any, ...], is_early: bool,
        lap: Lap | None,
    ) -> Any:  # fmt: skip
        """If it `is_early`, only the state's tensors are known to hold. It raises `Unwanted` if the rest does not."""
        assert exact.recording and exact.state and exact.findings
        if exact.lacks_a_workers_code:
            waiting.note(waiting.WORKER)
        if exact.schedule.is_due(None) and not exact.schedule.is_waiting() and waiting.may_stall():
            if is_early and not exact.state.python_holds():
                raise Unwanted
            with waiting.stall():
                return self._check(kind, exact, memory, arguments, call)
        try:
            result = exact.recording.replay(arguments.values, exact.state.python_holds if is_early else None)
        except pauses.OtherMask as other:
            kind.masks = other.args
            return self._plainly(call, claims=True)
        if written := exact.state.tensors_in(exact.findings.written):
            increment_version([t for t in written if not t.is_inference()])
        if kind.saves is None:
            self._weigh(kind, lap and lap.end())
        self._credit = min(self._credit + (kind.saves or 0), _MOST_CREDIT)
        inner.saved += kind.saving
        call[3][FUSED if exact.traced[-1] is REPLAYED else REPLAYED_STOCK.reason] += 1
        for calls in listeners.get()[1:]:
            for each in exact.traced:
                calls.append(each)
        return result

    def _weigh(self, kind: _Kind, lap: Lap | None) -> None:
        waiting.note(waiting.TIMED)
        if lap is not None:
            kind.laps.replayed(lap)
        elif verdict := kind.laps.verdict():
            kind.choice.gain, kind.saves, kind.saving = verdict.speed_up, 1 - 1 / verdict.gain, verdict.saving
            if verdict.gain < _LEAST_GAIN:
                self._rest(kind, claims=True, rests_while=workers.finished())

    def _prepare(self, kind: _Kind, exact: _Exact, memory: Any, arguments: Arguments, call: tuple[Any, ...]) -> Any:
        """The next step towards a recording, if there is time for it."""
        claims = kind.misses < _MOST_MISSES
        if _thread.claimed or (self._credit < 0 and not self._is_forced) or sys.getprofile() or exact.recording:
            return self._plainly(call, claims and self._credit >= 0)
        if exact.calls < 2 or (exact.state is not None and not exact.is_rehearsed):
            waiting.note(waiting.TIMED if claims else 0)
            return self._plainly(call, claims) if exact.calls < 2 else self._rehearse(exact, call)
        if not waiting.may_stall():
            return self._plainly(call, claims)
        self._credit -= _STEP_COST
        waiting.note(waiting.AGAIN)
        with waiting.stall(), without_collections():
            if exact.state is None:
                return self._observe(kind, exact, arguments, call)
            with capture.lock:
                try:
                    if exact.state is None:
                        raise Refused("another thread has changed its state")
                    self._record(exact, memory, arguments, call[0])
                except (Refused, torch.OutOfMemoryError) as why:
                    self._refuse(kind, why if isinstance(why, Refused) else Refused("memory is short"))
                else:
                    return self._check(kind, exact, memory, arguments, call)
        return self._plainly(call, claims=False)

    def _observe(self, kind: _Kind, exact: _Exact, arguments: Arguments, call: tuple[Any, ...]) -> Any:
        module, seen, state = call[0], self._seen, self._state
        roots = [module, *[arguments.values[i] for i in arguments.objects]]
        try:
            if not (
                state and state.roots == tuple(map(id, roots)) and state.codes == len(seen.codes) and state.holds()
            ):
                state = self._state = State(roots, seen) if seen.codes else None
        except Refused as why:
            self._refuse(kind, why)
            return self._plainly(call, claims=False)
        tensors = state and state.tensors()  # so that no new tensor gets the id and the address of one that it replaces
        call[3].append(CHECKING)
        for calls in listeners.get()[1:]:
            calls.append(CHECKING)
        with inner_sites(STOCK), seen.observing():
            result = type(module).forward(module, *arguments.args, **arguments.kwargs)
        if seen.objection:
            self._refuse(kind, Refused(seen.objection))
        elif state is not None and state.codes == len(seen.codes):
            is_pure = state.holds() and not _is_in_the_state(state, None, arguments)
            exact.state, exact.changes = (state, 0) if is_pure else (None, exact.changes + 1)
            if exact.changes >= _MOST_CHANGES:
                self._refuse(kind, Refused(f"it changes {state.changed}" if state.changed else "it keeps an argument"))
        del tensors
        return result

    def _rehearse(self, exact: _Exact, call: tuple[Any, ...]) -> Any:
        with waiting.noted() as notes, inner_sites(LEAST_GPU_TIME), without_kept_casts():
            result = ask(self._others, *call)
        exact.rehearsals += 1
        if not notes[0] & waiting.AGAIN or exact.rehearsals > _MOST_REHEARSALS:
            exact.is_rehearsed, exact.rehearsals = True, 0
            exact.lacks_a_workers_code = bool(notes[0] & waiting.WORKER)
        return result

    def _record(self, exact: _Exact, memory: Any, arguments: Arguments, module: nn.Module) -> None:
        state = exact.state
        assert state

        def extra(function: Callable[..., T], *args: Any) -> T:
            with state.undone_on_error():
                return contextvars.copy_context().run(function, *args)

        resident, stock = state.storages(), functools.partial(type(module).forward, module)
        makers = pauses.mask_makers(self._seen.codes.values()) if arguments.late else []
        with inner_sites(STOCK), untraced():
            exact.findings = exact.findings or extra(examined, stock, arguments, memory.device, resident, makers)
        if _is_in_the_state(exact.state, exact.findings, arguments):
            raise Refused("it keeps an argument, or writes to one")

        def run(*args: Any, **kwargs: Any) -> Any:
            return ask(self._others, module, args, kwargs, Tally())

        def recorded(rule: Rule) -> tuple[Recording, list[Call]]:
            assert exact.findings
            with inner_sites(rule), waiting.without_stalls(), untraced(), trace() as calls:
                with contextlib.suppress(torch.OutOfMemoryError):
                    return extra(Recording, memory, run, arguments, exact.findings, resident), calls
                torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
                calls.clear()
                return extra(Recording, memory, run, arguments, exact.findings, resident), calls

        try:
            exact.recording, calls = recorded(STOCK if exact.lacks_a_workers_code else LEAST_GPU_TIME)
        except Kept:
            raise
        except Refused as why:
            logger.info("%s is replayed without its fused ways, if at all: %s", type(module).__name__, why)
            exact.recording, calls = recorded(STOCK)
        exact.traced = [*calls, REPLAYED if any(each.path != "torch" for each in calls) else REPLAYED_STOCK]
        exact.schedule = Schedule(first_passes=1)
        exact.schedule.is_due(None)

    def _check(self, kind: _Kind, exact: _Exact, memory: Any, arguments: Arguments, call: tuple[Any, ...]) -> Any:
        """Answer with the stock code. The recording is kept only if its replay agrees with that."""
        assert exact.recording and exact.state and exact.findings
        module, recording, check, agrees = call[0], exact.recording, None, None
        exact.recording = None
        waiting.note(waiting.AGAIN)
        with contextlib.suppress(torch.OutOfMemoryError):
            check = Check(arguments, exact.state, exact.findings)
        if check is None:
            self._refuse(kind, Refused("memory is short"))
            return self._plainly(call, claims=False)
        for calls in (call[3], *listeners.get()[1:]):
            calls.append(CHECKING)
        memory.let_go()
        with inner_sites(STOCK):
            result = check.real_call(functools.partial(type(module).forward, module))
        with contextlib.suppress(torch.OutOfMemoryError, pauses.OtherMask):
            if exact.state.holds() and memory.hold() == recording.generation:
                agrees = check.agrees(recording, result)
        if agrees:
            exact.recording, kind.choice.way, kind.choice.reason = recording, "replay", ""
            exact.schedule.passed(None, on_zeros=False)
        elif agrees is False:
            self._refuse(kind, Refused("a replay did not have the stock code's bits"))
        elif exact.unchecked:
            self._refuse(kind, Refused(f"{exact.state.changed or 'its memory'} changed during each check"))
        exact.unchecked = 0 if agrees else exact.unchecked + 1
        return result


def _is_in_the_state(state: State | None, findings: Findings | None, arguments: Arguments) -> bool:
    """The Python may know such an argument by its identity, and a copy of it would miss a write."""
    tensors, written = [arguments.values[i] for i in arguments.tensors], findings.written if findings else ()
    if state is not None and not state.tensor_ids.isdisjoint(map(id, tensors)):
        return True
    return bool(written) and any(has_storage(t) and storage_address(t) in written for t in tensors)
