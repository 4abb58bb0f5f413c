"""A call of a compiled graph. It runs the compiled code, or hands the call back to the user's Python.

On the calls that its `Schedule` names, the Python runs and the caller gets its result. The compiled code is then
compared with that. A graph that ends at a graph break has no result of the Python's to be held against, so it is
compared with the traced graph before it runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..runtime import waiting, workers
from ..runtime.autocast import is_in_a_region
from ..runtime.device import capturing
from ..runtime.generators import random_states, set_random_states
from ..runtime.overrides import overridden
from ..runtime.private import running_transform, switched_off
from ..runtime.trace import Call, record
from ..sites.choosing import NOT_READY
from ..sites.memory import Saved, has_storage
from ..sites.outcomes import Cause, History, Outcome, summary
from ..sites.schedule import CHECKING, Schedule
from .autograd.backward import Backward
from .background import Background
from .building import Code, compiled_here
from .checking import blame, stock, untested
from .checking.aliasing import SHARED, Aliasing
from .checking.operators import Recording
from .checking.trial import Found, Graph, Trial, Verdict
from .cuda_graphs import Replayed, can_replay
from .description import Description
from .shared_casts import UNSHARED, followed_by_casts
from .strengths import as_tensors
from .tracing import checkpoints, graphs
from .tracing.gate import Python, RunPython, hand_back
from .tracing.graphs import Effects
from .tracing.refusals import computes_with_sizes

_FUSED = Call("graph", "kernel")
UNFUSED = Call("graph", "torch", "its compiled code has nothing but PyTorch's own kernels")
_POSTPONED = "its check has to wait: for a later call, for a kernel, for memory, or for the end of a capture"
_MOST_UNDONE = 2**20  # bytes that are copied on every call, so that its writes can be undone


class Settings(NamedTuple):
    is_complete: bool  # its frame has no graph break
    handles_errors: bool  # it is called through a function that has an `except`
    cuda_graphs: bool
    strengths: tuple[tuple[int, torch.device], ...]  # the position and device of each float among its inputs
    has_own_casts: bool  # of weights, which a region of autocast around it would keep for other readers
    cast_weights: tuple[int, ...] = ()  # the positions of those whose casts follow its other inputs


def cannot_be_undone(inputs: Sequence[Any], effects: Effects) -> bool:
    return any(
        not has_storage(t) or t.untyped_storage().nbytes() > _MOST_UNDONE for t in (inputs[i] for i in effects.written)
    )


class CompiledGraph:
    def __init__(
        self, graph: GraphModule, inputs: Sequence[Any], effects: Effects, settings: Settings,
        history: History, outcome: Outcome, count_call: Callable[[], None], description: Description | None,
        backward: Backward | None = None,
    ) -> None:  # fmt: skip
        """With a `description`, its code is compiled in the background."""
        self._graph, self._effects, self._settings = graph, effects, settings
        self._history, self._outcome, self._count_call = history, outcome, count_call
        self._backward = backward
        self._aliasing = Aliasing(inputs, effects.written, bool(backward)) if effects.written else None
        self.background, self._lacking_at = None, -1  # the workers' finished jobs when a check last lacked a kernel
        self._codes: list[Code] = []
        if backward is not None:
            with waiting.insisting():
                self._take(backward.compiled(inputs))
        elif description is None:
            with waiting.insisting():
                self._take(compiled_here(graphs.copy_of(graph), inputs))
        else:
            self.background = Background(outcome.name, description, [*map(graphs.example, graph.graph.nodes)])
        reference = backward.reference() if backward else graphs.as_reference(graph)
        self._reference = functools.partial(graphs.run_unwinding, reference)
        self._foreign = graphs.foreign_operators(graph)
        self._can_undo = settings.handles_errors or (
            graphs.may_raise(graph) if effects.written else bool(effects.drawn_on)
        )
        self._sizes = [i for i, x in enumerate(inputs) if not isinstance(x, Tensor)]
        self._aligned, self._overridden = list[int](), overridden()
        self._schedule = Schedule(every_size=computes_with_sizes(graph))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self._count_call()
        if self._settings.strengths:
            inputs = as_tensors(inputs, dict(self._settings.strengths))
        if self._settings.cast_weights:
            inputs = followed_by_casts(inputs, self._settings.cast_weights)
        is_repeated = torch.is_grad_enabled() and checkpoints.is_recomputing()  # then its forward ran this code
        run = self._ready(inputs) if is_repeated else self._choose(inputs)
        undo = self._undoer(inputs) if self._can_undo else None
        try:
            outputs: Sequence[Any] = run(*inputs)
        except Exception as error:
            if checkpoints.is_recomputing():  # a checkpoint ends its recomputation by raising
                raise
            if undo is not None:
                undo()
            elif self._effects.written:
                raise
            failure = None if isinstance(error, torch.OutOfMemoryError) else summary(error)
        else:
            record(self._call)
            return outputs
        raise RunPython(functools.partial(self._after_failure, failure))

    def release(self) -> None:
        """Free the compiled code and its CUDA graphs. Dynamo's caches would keep them, and may still call this."""
        kept = {name: vars(self)[name] for name in ("_history", "_outcome", "_count_call", "_settings")}
        vars(self).clear()
        vars(self).update(kept, **dict.fromkeys(("_choose", "_ready"), lambda inputs: hand_back("its model is gone")))

    def _take(self, code: Code) -> None:
        self._codes.append(code)
        self._compiled = self._run = code.run
        self._call = _FUSED if code.is_fused else UNFUSED

    def _ready(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The compiled code for these inputs. Without it, the call is handed back."""
        if self.background is None:
            return self._run
        try:
            code = self.background.code_for(inputs)
        except Exception as error:
            self._give_up(Cause.COMPILE_FAILED, f"it could not be compiled: {summary(error)}", error)
            hand_back(self._outcome.reason)
        if code is None:
            hand_back(NOT_READY)
        if code not in self._codes:
            self._take(code)
            self._schedule = Schedule(computes_with_sizes(self._graph))
        return code.run

    def _choose(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Returns the compiled code, if that is to run."""
        if self._outcome.state == "eager":
            hand_back(self._outcome.reason)
        if (
            reason := switched_off()
            or running_transform()
            or (self._settings.has_own_casts and is_in_a_region() and UNSHARED)
            or (self._backward and self._backward.uses.unfit(inputs))
            or (self._aliasing and self._aliasing.found_in(inputs) and SHARED)
        ):
            hand_back(reason)
        for i in self._aligned:
            if inputs[i].data_ptr() & 15:  # Inductor would copy it, and PyTorch may sum a copy in another order
                hand_back("an input is not aligned as it was when the graph was compiled")
        if overridden() != self._overridden:
            self._overridden, self._schedule = overridden(), Schedule(computes_with_sizes(self._graph))
        run, sizes = self._ready(inputs), tuple([inputs[i] for i in self._sizes])
        if self._schedule.is_due(sizes):
            is_checked = self._check(run if self.background else self._compiled, inputs, sizes)
            if self._outcome.cause or not (is_checked or self._schedule.is_trusted(sizes)):
                hand_back(self._outcome.reason if self._outcome.cause else _POSTPONED)
        if self._backward and (reason := self._backward.uses.why_stock(inputs)):
            hand_back(reason)
        return run if self.background else self._run

    def _check(self, run: Graph, inputs: Sequence[Any], sizes: tuple[Any, ...]) -> bool:
        """Whether it could be made. Where it takes the real call for its reference, it hands that back."""
        if self._schedule.is_waiting() or any(capturing(t.device) for t in inputs if isinstance(t, Tensor)):
            return False
        if self._lacking_at == workers.finished() and not waiting.thread.waits:
            waiting.note(waiting.WORKER)
            return False
        if not waiting.may_stall():
            return False
        recording, trial = Recording(self._foreign) if self._foreign else None, None
        with contextlib.suppress(torch.OutOfMemoryError):
            trial = Trial(inputs, self._effects, recording)
        if trial is None:
            self._schedule.postpone()
            return False
        if self._settings.is_complete or recording:
            raise RunPython(functools.partial(self._check_against_python, run, trial, recording, sizes))
        return self._judge(run, trial, sizes, lambda traced: traced)

    def _check_against_python(
        self,
        run: Graph,
        trial: Trial,
        recording: Recording | None,
        sizes: tuple[Any, ...],
        python: Python,
        arguments: Any,
    ) -> Any:
        record(CHECKING)
        before, grad_enabled = stock.tensors_in(arguments), torch.is_grad_enabled()
        with recording.recording() if recording else contextlib.nullcontext():
            result = python()
        stored = {key: t for key, t in stock.tensors_in(arguments).items() if key not in before}
        given = set(map(id, trial.inputs))
        returned = {key: t for key, t in stock.tensors_in(result).items() if key in given or key not in before}
        results = list((returned | stored).values())

        def wanted(traced: Found) -> Found:
            left = trial.left_by_the_real_call()
            if self._settings.is_complete:
                return stock.with_stock_results(traced, trial.inputs, results) | left
            return traced | {place: t for place, t in left.items() if place.kind == "operand" and place in traced}

        with torch.set_grad_enabled(grad_enabled):  # the Python may have left it changed
            self._judge(run, trial, sizes, wanted)
        return result

    def _judge(self, run: Graph, trial: Trial, sizes: tuple[Any, ...], wanted: Callable[[Found], Found]) -> bool:
        """Compare, and note the outcome. False if memory was short, or if PyTorch's code stood in for some kernel."""
        finished = workers.finished()
        try:
            with waiting.stall(), waiting.noted() as notes:
                trial, verdict = self._compare(run, trial, wanted)
        except torch.OutOfMemoryError:
            self._schedule.postpone()
            return False
        except _BadInput as failure:
            raise RunPython(functools.partial(self._after_failure, str(failure))) from None
        except Exception as error:
            self._give_up(Cause.RUN_FAILED, f"its compiled code failed: {summary(error)}", error)
            return True
        if verdict.differing:
            where = blame.first_fault(self._graph, verdict.differing[0], trial)
            self._give_up(Cause.DIFFERS, f"its compiled code differs from eager, first in {where}")
            return True
        if notes[0]:
            self._lacking_at = finished if notes[0] == waiting.WORKER else -1
            return False
        waiting.note(waiting.AGAIN)
        if self._outcome.state == "unchecked":
            self._prepare(trial.inputs)
            self._outcome.state = "equal"
        if verdict.unrepeatable:
            reason = f"eager does not repeat its own {verdict.unrepeatable[0].kind}s, and this is as close"
            self._outcome.state, self._outcome.reason = "close", reason
        self._schedule.passed(sizes, on_zeros=_is_on_zeros(trial.inputs, graphs.resident_inputs(self._graph)))
        return True

    def _compare(self, run: Graph, trial: Trial, wanted: Callable[[Found], Found]) -> tuple[Trial, Verdict]:
        """The verdict, and the trial that gave it."""
        try:
            traced = trial.outcome(self._reference)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or self._settings.is_complete or self._foreign:
                raise
            raise _BadInput(summary(error)) from None
        is_first = self._outcome.state == "unchecked"
        if is_first:
            self._effects = self._effects._replace(written=trial.written(traced))
        if self._backward:
            if is_first:
                self._backward.prepare(self._outcome.name, trial, self._effects)
            run = self._backward.on_stand_ins
        verdict = trial.compare(run, self._reference, traced, wanted(traced))
        kept = {*self._effects.written, *graphs.resident_inputs(self._graph)}
        for made_up in untested.revealing_inputs(self._graph, trial.inputs, kept) if is_first else ():
            other = Trial(made_up, self._effects)
            try:
                traced = other.outcome(self._reference)
            except RuntimeError:  # such as a singular matrix
                continue
            if not verdict.differing:
                differing = other.compare(run, self._reference, traced, traced).differing
                trial, verdict = other if differing else trial, verdict._replace(differing=differing)
        return trial, verdict

    def _prepare(self, inputs: Sequence[Any]) -> None:
        """For the calls that follow the first pass."""
        resident = graphs.resident_inputs(self._graph)
        plain = [i for i, t in enumerate(inputs) if type(t) is Tensor and i not in resident]
        self._aligned = [i for i in plain if not inputs[i].data_ptr() & 15]
        if self._settings.cuda_graphs and can_replay(self._graph, inputs, self._effects):
            staying = {*resident, *set(plain) - set(self._aligned)}
            self._run = Replayed(self._compiled, inputs, staying, self._effects)

    def _undoer(self, inputs: Sequence[Any]) -> Callable[[], None]:
        """After an error the Python runs, and must find things as they were."""
        memory, drawn_on = Saved(), [device for device in self._effects.drawn_on if not capturing(device)]
        states = random_states(drawn_on)
        for i in self._effects.written:
            memory.copy(inputs[i])

        def undo() -> None:
            memory.restore()
            set_random_states(states)

        return undo

    def _after_failure(self, failure: str | None, python: Python, arguments: Any) -> Any:
        """Bad input raises eager's own error here. Otherwise the graph is at fault, unless an `except` ran."""
        record(Call("graph", "torch", "its compiled code raised an error"))
        result = python()
        if failure and not self._settings.handles_errors:
            self._give_up(Cause.RUN_FAILED, f"its compiled code failed: {failure}")
        return result

    def _give_up(self, cause: Cause, reason: str, error: Exception | None = None) -> None:
        self._history.give_up(self._outcome, cause, reason, error)


class _BadInput(Exception):
    """The traced graph raised, ahead of the real call."""


def _is_on_zeros(inputs: Sequence[Any], resident: Sequence[int]) -> bool:
    """Whether the largest activation is all zeros, as in a warm-up."""
    given = [t for i, t in enumerate(inputs) if i not in resident and has_storage(t) and t.is_floating_point()]
    return bool(given) and not max(given, key=Tensor.numel).detach().ne(0).any()
