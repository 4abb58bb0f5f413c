"""The `torch.compile` back end. A graph is compiled when Dynamo hands it over, and checked on its first call."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..runtime.device import capturing
from ..runtime.overrides import overridden
from ..runtime.private import running_transform, switched_off
from ..runtime.trace import Call, record
from .aliasing import SHARED, Aliasing
from .check import TRACED_FUNCTION, Effects, Graph, Reach, Trial
from .cuda_graphs import Replayed

_COMPILED = Call("graph", "kernel")
_UNCHECKED = "it could not be checked"
_HAS_FUNCTION = "fusenorm_has_autograd_function"  # a key of a graph's `meta`


@dataclass
class Outcome:
    """What has become of one graph. `reason` says why it runs eagerly, or what the check could not hold to the bit."""

    name: str
    state: Literal["unchecked", "equal", "eager"] = "unchecked"
    reason: str = ""


@dataclass(eq=False)
class Backend:
    name: str = "a graph"
    strict: bool = False
    cuda_graphs: bool = False
    outcomes: list[Outcome] = field(default_factory=list)
    calls: int = 0  # of its graphs, compiled or not
    _graphs: weakref.WeakSet[_Checked] = field(default_factory=weakref.WeakSet)

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Graph:
        outcome, retracing = Outcome(self.name), tuple[type[Exception], ...]()
        respelled, run = None, None
        try:
            from . import dynamo, inductor  # they import Inductor, which takes seconds

            retracing, written = dynamo.RETRACING, dynamo.written_inputs(graph)
            graph.meta[_HAS_FUNCTION] = dynamo.has_autograd_function(graph)
            if where := dynamo.follow_eager():
                outcome.reason = (
                    f"with fullgraph=True, {where} takes its branch for compilers, which may not be eager's"
                )
                warnings.warn(f"fusenorm: {outcome.reason}", stacklevel=2)
            if not (respelled := dynamo.respelled(graph)):
                dynamo.guard_on_surroundings(graph)
                aliasing = Aliasing(inputs, written, dynamo.has_backward(graph, written)) if written else None
                if aliasing and aliasing.found_in(inputs):  # PyTorch would build these inputs' layout into the code
                    raise ValueError(SHARED)
                with inductor.autograd_settings():
                    compiled = inductor.compiled(dynamo.copy_of(graph), inputs)
                run = _Checked(self, outcome, graph, compiled, written, aliasing)
                self._graphs.add(run)
        except retracing:
            raise
        except Exception as error:
            self.give_up(outcome, f"it could not be compiled: {_first_line(error)}", error)
        self.outcomes.append(outcome)
        if respelled:
            self.give_up(outcome, respelled)
            raise dynamo.SkipFrame(respelled)
        return run or functools.partial(self.eagerly, graph, outcome.reason)

    def eagerly(self, graph: GraphModule, reason: str, /, *inputs: Any) -> Sequence[Any]:
        self.calls += 1
        record(Call("graph", "torch", reason))
        results: Sequence[Any] = graph(*inputs)
        if graph.meta.get(_HAS_FUNCTION):
            for y in results:
                if isinstance(y, Tensor) and y.grad_fn is not None:
                    y.register_hook(self._first_derivative_only)
        return results

    def _first_derivative_only(self, gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(f"fusenorm: {self.name} cannot take create_graph=True, since {TRACED_FUNCTION}")

    def release(self) -> None:
        """Free the compiled code and its CUDA graphs, once nothing can call it. Dynamo's caches would keep them."""
        for graph in self._graphs:
            vars(graph).clear()

    def give_up(self, outcome: Outcome, reason: str, cause: Exception | None = None) -> None:
        if self.strict:
            raise RuntimeError(f"strict: {outcome.name} would run eagerly, since {reason}") from cause
        outcome.state, outcome.reason = "eager", reason
        warnings.warn(f"fusenorm: {outcome.name} runs eagerly, since {reason}", stacklevel=2)


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Graph:
    """What `torch.compile(model, backend="fusenorm")` calls. Its `options` are `strict` and `cuda_graphs`."""
    settings: dict[str, Any] = {"strict": False, "cuda_graphs": mode == "reduce-overhead"}
    if unknown := (options or {}).keys() - settings.keys():
        raise TypeError(f"fusenorm: the back end's options are strict and cuda_graphs, not {min(unknown)}")
    return Backend("a graph", **settings | (options or {}))(graph, inputs)


class _Checked:
    def __init__(
        self,
        owner: Backend,
        outcome: Outcome,
        graph: GraphModule,
        compiled: Graph,
        written: list[int],
        aliasing: Aliasing | None,
    ) -> None:
        self._owner, self._outcome, self._graph, self._written = owner, outcome, graph, written
        self._run = self._compiled = compiled
        self._aligned, self._aliasing, self._overridden = list[int](), aliasing, overridden()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        eagerly = self._owner.eagerly
        if self._outcome.state == "equal" and overridden() != self._overridden:
            self._outcome.state = "unchecked"
        if reason := (
            switched_off()
            or running_transform()
            or (self._aliasing and self._aliasing.found_in(inputs) and SHARED)
            or (self._outcome.state != "equal" and self._check(inputs))
        ):
            results = eagerly(self._graph, reason, *inputs)  # bad input raises eager's own error here
            if self._outcome.state == "unchecked" and reason.startswith(_UNCHECKED):
                self._owner.give_up(self._outcome, reason)
            return results
        for i in self._aligned:
            if inputs[i].data_ptr() & 15:  # Inductor would copy it, and PyTorch may sum a copy in another order
                return eagerly(self._graph, "an input is not aligned as it was when the graph was compiled", *inputs)
        record(_COMPILED)
        self._owner.calls += 1
        return self._run(*inputs)

    def _check(self, inputs: Sequence[Any]) -> str:
        """Why this call must run eagerly, or "" once the graph has passed."""
        from . import blame, dynamo, inductor, untested

        outcome, graph = self._outcome, self._graph
        if outcome.state == "eager":
            return outcome.reason
        if any(capturing(t.device) for t in inputs if isinstance(t, Tensor)):
            return "a graph cannot be checked inside a CUDA graph capture"
        trial = Trial(inputs, self._written, dynamo.devices_of(graph))
        try:
            want = trial.outcome(graph)
        except Exception as error:
            return f"{_UNCHECKED}: {_first_line(error)}"
        try:
            run = self._compiled
            if dynamo.has_backward(graph, self._written):
                self._run = run = self._with_eagers_autograd(inputs, trial.effects(want), trial.reach)
            verdict = trial.compare(run, graph, want)
            for made_up in untested.revealing_inputs(graph, inputs, {*self._written, *dynamo.resident_inputs(graph)}):
                other = Trial(made_up, self._written, dynamo.devices_of(graph))
                try:
                    want = other.outcome(graph)
                except RuntimeError:  # such as a singular matrix
                    continue
                if not verdict.differing:
                    trial, verdict = other, verdict._replace(differing=other.compare(run, graph, want).differing)
        except Exception as error:
            self._owner.give_up(outcome, f"its compiled code failed: {_first_line(error)}", error)
            return outcome.reason
        del want
        if verdict.differing:
            where = blame.first_fault(graph, verdict.differing[0], trial, lambda g: inductor.compiled(g, inputs))
            self._owner.give_up(outcome, f"its compiled code differs from eager, first in {where}")
            return outcome.reason
        resident = dynamo.resident_inputs(graph)
        plain = [i for i, t in enumerate(inputs) if type(t) is Tensor and i not in resident]
        self._aligned = [i for i in plain if not inputs[i].data_ptr() & 15]
        if self._owner.cuda_graphs and _can_replay(graph, inputs, dynamo.example):
            self._run = Replayed(self._compiled, inputs, {*resident, *set(plain) - set(self._aligned)}, self._written)
        if verdict.unrepeatable:
            outcome.reason = f"eager does not repeat its own {verdict.unrepeatable[0].kind}s, and this is as close"
        outcome.state, self._overridden = "equal", overridden()
        return ""

    def _with_eagers_autograd(self, inputs: Sequence[Any], effects: Effects, reach: Reach) -> Graph:
        from .backward_node import Hooked
        from .second_derivative import TwiceDifferentiable
        from .unused import Unreached

        preparers: list[Any] = [TwiceDifferentiable(self._outcome.name, self._graph, inputs, effects).keep]
        if len(set(reach.values())) > 1:
            preparers.append(functools.partial(Unreached, reach))
        return Hooked(self._compiled, inputs, effects.written, preparers)


def _can_replay(graph: GraphModule, inputs: Sequence[Any], example: Callable[[Any], Any]) -> bool:
    """All its work is on one GPU, autograd records none of it, and each result can be copied without a change."""
    tensors = [t for node in graph.graph.nodes if isinstance(t := example(node), Tensor)]
    outputs = [t for node in graph.graph.output_node().all_input_nodes if isinstance(t := example(node), Tensor)]
    given = [t for node in graph.graph.nodes if node.op == "placeholder" and isinstance(t := example(node), Tensor)]
    storages = [id(t.untyped_storage()) for t in outputs]
    return (
        bool(given)
        and {t.device for t in tensors} == {given[0].device}
        and given[0].is_cuda
        and all(type(t) in (Tensor, torch.nn.Parameter) for t in inputs if isinstance(t, Tensor))
        and not any(t.requires_grad for t in outputs)
        and len(set(storages) - {id(t.untyped_storage()) for t in given}) == len(outputs)
    )


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
