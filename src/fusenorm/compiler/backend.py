"""The `torch.compile` back end. Importing this file imports Dynamo, which takes seconds."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import SkipFrame
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule

from ..runtime import waiting
from ..runtime.autocast import is_in_a_region
from ..runtime.private import saving_hooks
from ..runtime.trace import Call, record
from ..sites.choosing import NOT_READY
from ..sites.outcomes import Cause, GraphBreak, History, Outcome, summary
from ..sites.slots import moves_weights_inside, watches_a_part
from ..sites.way import inner
from . import import_failure

if TYPE_CHECKING:
    from .autograd.layouts import Layouts
    from .graph import CompiledGraph, Settings
    from .shared_casts import Readers
    from .tracing.gate import Handler
    from .tracing.graphs import Effects

_UNREPEATABLE = "a second derivative would need a copy of a large tensor that it writes to, or that inference mode made"


class Backend:
    """It compiles the graphs of one kind of block, and is told what became of the frames that have none."""

    def __init__(self, name: str = "a graph", strict: bool = False, cuda_graphs: bool = False) -> None:
        self.name, self.cuda_graphs, self.history = name, cuda_graphs, History(strict)
        self.calls = 0  # of its frames, compiled or not
        self.limit: int | None = None
        self.retraces = 0  # frames whose graph it had compiled already
        self.is_behind = False  # its last call's tracing was put off. Asking Dynamo again costs a millisecond
        self.has_met_an_obstacle = False  # so its blocks are searched for one on every call, and not only when traced
        self.entries: list[CodeType] = []
        self._graphs = weakref.WeakSet["CompiledGraph"]()
        self._known: dict[Any, CompiledGraph] = {}  # those that any frame with the same description can use

    @property
    def outcomes(self) -> list[Outcome]:
        return self.history.outcomes

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if (frame := scope.current_frame()) is None:
            raise TypeError("fusenorm: give the back end to torch.compile itself, and not to a function that calls it")
        if frame.refusal:
            return graph
        frame.has_graph = True
        return self._or_eager(functools.partial(self._compiled, graph, list(inputs), frame))

    def _or_eager(self, compile: Callable[[Outcome], Callable[..., Any]]) -> Callable[..., Any]:
        outcome = Outcome(self.name)
        # A checkpoint around the call would count what steps on fakes save.
        hiding = saved_tensors_hooks(Tensor.detach, lambda t: t) if saving_hooks() else contextlib.nullcontext()
        try:
            with hiding:
                return compile(outcome)
        except scope.RETRACING:
            raise
        except Exception as error:
            self.history.give_up(outcome, Cause.COMPILE_FAILED, f"it could not be compiled: {summary(error)}", error)
        self.outcomes.append(outcome)
        return functools.partial(self._hand_back, outcome.reason)

    def broke(self, where: str, reason: str) -> None:
        self.history.breaks.append(GraphBreak(self.name, where, reason))

    def failed(self, error: Exception, by_bad_input: bool) -> None:
        """The frame's Python runs. If its input is bad, that raises eager's own error."""
        if not by_bad_input:
            self.leave_eager(self.name, Cause.UNTRACEABLE, f"Dynamo could not trace it: {summary(error)}", error)

    def idle(self, python: Callable[[], Any], arguments: Any) -> Any:
        """The `Handler` of a frame with no tensor's work, which has nothing to gain from a translation."""
        self._count_call()
        return python()

    def put_off(self) -> None:
        """The frame's Python runs, and a later call traces it."""
        self._count_call()
        self.is_behind = True
        record(Call("graph", "torch", NOT_READY))

    def declines(self, code: CodeType, variables: dict[str, Any]) -> bool:
        """Before a frame is traced. If so, its Python runs."""
        if reason := code in self.entries and obstacle_inside(variables["block"]):
            self._count_call()
            self.has_met_an_obstacle = True
            record(Call("graph", "torch", reason))
        return bool(reason)

    def refused(self, reason: str) -> Handler:
        self.leave_eager(self.name, Cause.REFUSED, reason)
        return self.stock(reason)

    def stock(self, reason: str) -> Handler:
        return functools.partial(self._run_python, reason)

    def leave_eager(self, name: str, cause: Cause, reason: str, error: Exception | None = None) -> None:
        self.history.give_up(outcome := Outcome(name), cause, reason, error)
        self.outcomes.append(outcome)

    def release(self) -> None:
        for graph in self._graphs:
            graph.release()
        self._known.clear()

    def _compiled(self, graph: GraphModule, inputs: list[Any], frame: Any, outcome: Outcome) -> Callable[..., Any]:
        from . import shared_casts, strengths  # these import Inductor, which takes seconds
        from .checking.aliasing import SHARED, Aliasing
        from .graph import Settings, cannot_be_undone
        from .tracing import graphs
        from .tracing.guards import guard_on_grad_dtypes
        from .tracing.refusals import handling_function

        if not scope.are_floats_fixed() and not strengths.are_only_factors(graph, frame.trace.nodes):
            scope.retrace_with_fixed_floats()
        if self.entries and not inner.is_in_step and (line := graphs.communication(graph)):
            frame.refusal = f"it communicates with other ranks, which may not check it on the same call, at {line}"
            return graph
        floats = tuple(strengths.make_tensors(graph, inputs).items())
        effects, handler = graphs.effects_of(graph), handling_function(frame.trace)
        if handler and cannot_be_undone(inputs, effects):
            frame.refusal = f"an `except` could not be given back the large tensor that it writes to, at {handler}"
            return graph
        if has_backward := graphs.has_backward(graph, effects.written):
            guard_on_grad_dtypes(graph, inputs)
        graph, readers = (
            shared_casts.kept_casts(graph, inputs, effects.written) if frame.may_keep_casts else (graph, {})
        )
        if readers is None and is_in_a_region():
            frame.refusal = shared_casts.UNSHARED
            return graph
        has_own_casts, readers = readers is None, readers or {}
        settings = Settings(frame.is_complete, bool(handler), self.cuda_graphs, floats, has_own_casts)
        if effects.written and Aliasing(inputs, effects.written, has_backward).found_in(inputs):
            raise ValueError(SHARED)  # PyTorch would build their layout into the code
        if has_backward:
            return self._with_a_backward(graph, inputs, frame, outcome, effects, settings, readers)
        if readers:
            shared_casts.add_inputs(graph, inputs, readers)
        return self._without_a_backward(graph, inputs, outcome, effects, settings._replace(cast_weights=(*readers,)))

    def _without_a_backward(
        self, graph: GraphModule, inputs: list[Any], outcome: Outcome, effects: Effects, settings: Settings
    ) -> Callable[..., Any]:
        from .background import has_room_for_workers, say_compiled_in_place
        from .description import Indescribable, described
        from .graph import CompiledGraph
        from .tracing import graphs

        description, key, waits = None, None, waiting.thread.waits
        if self.entries:
            try:
                description = described(graphs.copy_of(graph))
                key = description.key(), settings
            except Indescribable as why:
                if not waits:
                    say_compiled_in_place(self.name, str(why))
        if key in self._known:
            self.retraces += 1
            return self._known[key]
        sent = None if waits else description
        if sent and not has_room_for_workers(graphs.devices_of(graph)):
            sent = None
            say_compiled_in_place(self.name, "it would take memory that this GPU is short of")
        run = CompiledGraph(graph, inputs, effects, settings, self.history, outcome, self._count_call, sent)
        self._graphs.add(run)
        self.outcomes.append(outcome)
        if description and (sent or not description.symbols):  # or else it relies on this frame's guards on sizes
            self._known[key] = run
        return run

    def _with_a_backward(
        self, graph: GraphModule, inputs: list[Any], frame: Any, outcome: Outcome, effects: Effects, settings: Settings,
        cast_readers: Readers,
    ) -> Callable[..., Any]:  # fmt: skip
        from .autograd.backward import Backward
        from .autograd.uses import Uses
        from .autograd.variants import Variants
        from .autograd.wiring import wiring_of
        from .graph import CompiledGraph, cannot_be_undone
        from .strengths import as_tensors

        wiring = wiring_of(graph, inputs, effects, settings.is_complete, cast_readers)
        if obstacle := wiring.obstacle or (_UNREPEATABLE if cannot_be_undone(inputs, effects) else None):
            frame.refusal = obstacle
            return graph
        uses = Uses(inputs, wiring, effects)

        def compiled(layouts: Layouts, given: Sequence[Any], own: Outcome) -> CompiledGraph:
            backward = Backward(graph, effects, wiring, uses, layouts)
            run = CompiledGraph(graph, given, effects, settings, self.history, own, self._count_call, None, backward)
            self._graphs.add(run)
            self.outcomes.append(own)
            return run

        def variant(layouts: Layouts, given: Sequence[Any]) -> Callable[..., Any]:
            given = as_tensors(given, dict(settings.strengths))
            return self._or_eager(functools.partial(compiled, layouts, given))

        return Variants(inputs, uses, compiled((), inputs, outcome), variant)

    def _count_call(self) -> None:
        self.calls += 1

    def _run_python(self, reason: str, python: Callable[[], Any], arguments: Any) -> Any:
        self._count_call()
        return gate.run_python(reason, python, arguments)

    def _hand_back(self, reason: str, *inputs: Any) -> None:
        self._count_call()
        gate.hand_back(reason)


def obstacle_inside(block: nn.Module) -> str | None:
    """Finding one takes a walk through the block. A new one fails Dynamo's guards, so it is met when tracing."""
    if moves_weights_inside(block):
        return "offloading or layerwise casting wraps its layers, which would end a graph at each"
    if torch.is_grad_enabled() and watches_a_part(block):
        return "a hook inside it may want the gradient of a tensor, which a compiled backward does not pass through"
    return None


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fusenorm")` calls. Its `options` are `strict` and `cuda_graphs`."""
    if _FAILURE:
        _of_options(mode, options).leave_eager("a graph", Cause.UNTRACEABLE, _FAILURE)
        raise SkipFrame(_FAILURE)
    frame = scope.current_frame()
    return (frame.owner if frame else Backend())(graph, inputs)


def _of_options(mode: str | None = None, options: dict[str, Any] | None = None) -> Backend:
    settings: dict[str, Any] = {"strict": False, "cuda_graphs": mode == "reduce-overhead"}
    if unknown := (options or {}).keys() - settings.keys():
        raise TypeError(f"fusenorm: the back end's options are strict and cuda_graphs, not {min(unknown)}")
    return Backend("a graph", **settings | (options or {}))


def _owner_of(given: Any, named: dict[str, Any]) -> Backend | None:
    if given is backend:
        return _of_options(named.get("mode"), named.get("options"))
    return given if isinstance(given, Backend) else None


if not (_FAILURE := import_failure()):
    from .tracing import gate, scope

    scope.serve(_owner_of)
