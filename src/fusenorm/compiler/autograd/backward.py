"""The code of a graph that has a backward, for one set of layouts of its incoming gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...runtime.layout import span
from ...runtime.private import checkpointing
from ...sites.memory import has_storage
from ..building import Code, compiled_on_fakes
from ..checking.trial import Trial
from ..shared_casts import with_casts
from ..tracing import graphs
from ..tracing.graphs import Effects
from .backward_node import earlier_nodes, node_of
from .layouts import Layouts, expect
from .rerun import KeptCall, Rerun
from .terms import divert, split
from .uses import Uses, Watcher
from .wiring import Wiring

_ALIGNMENT = 16  # bytes


class Backward:
    def __init__(self, graph: GraphModule, effects: Effects, wiring: Wiring, uses: Uses, layouts: Layouts) -> None:
        self._effects, self._terms, self._layouts = effects, wiring.terms, layouts
        self._cast_weights, self._last_step = wiring.cast_weights, wiring.last_step
        self._graph = self._last_step.without(graph) if self._last_step else graph
        self.uses, self._repeated = uses, [i for i, count in wiring.terms.items() for _ in range(count)]
        # The positions of those that the code saves for its backward, and that eager does not.
        self._exposed_inputs, self._exposed_outputs = list[int](), list[int]()

    def compiled(self, inputs: Sequence[Any]) -> Code:
        fakes = graphs.fakes_for(self._graph, inputs, self._effects.written)
        with graphs.on_fakes(self._graph):
            fakes = with_casts(fakes, self._cast_weights)  # the graph's steps stay: autocast leaves a cast as it is
            places = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device, requires_grad=True)
                      for t in map(fakes.__getitem__, self._repeated)]  # fmt: skip
        graph = self._extended(graphs.copy_of(self._graph), self._terms, self._layouts)
        code = compiled_on_fakes(graph, [*fakes, *places], graphs.fake_mode_of(self._graph), _CALLED)
        self._compiled = code.run
        return code._replace(run=self._run)

    def reference(self) -> GraphModule:
        """Eager's nodes, which get their gradients in these layouts."""
        module = self._extended(graphs.as_reference(self._graph), {}, self._layouts)
        if self._last_step:
            self._last_step.put_back(module)
        return module

    def prepare(self, name: str, trial: Trial, effects: Effects) -> None:
        """Before its first call. The trial has found all its `effects`."""
        self._effects, stock = effects, graphs.as_reference(self._graph)
        if not graphs.checkpoints_in(self._graph):  # or eager too would read its inputs again in the backward
            ours = trial.saved_by(lambda *given: self._compiled(*self._all(given)))
            eagers = trial.saved_by(functools.partial(graphs.run_unwinding, stock))
            self._exposed_inputs = sorted(ours.inputs - eagers.inputs - {*effects.written})
            self._exposed_outputs = sorted(ours.outputs - eagers.outputs)
        inputs = self._all(trial.inputs)
        for i in self._exposed_inputs:  # its copy is no weight
            inputs[i] = inputs[i].detach().requires_grad_(inputs[i].requires_grad)
        origins = [*range(len(trial.inputs)), *self._repeated]
        self._rerun = Rerun(name, stock, inputs, effects, origins, self._cast_weights, self._exposed_inputs)

    def on_stand_ins(self, *inputs: Any) -> Sequence[Any]:
        """A check's gradients say nothing about the block's use."""
        return self._call(inputs, None)

    def _run(self, *inputs: Any) -> Sequence[Any]:
        outputs = self._call(inputs, watcher := self.uses.watcher(inputs, is_fit=True))
        watcher.look_for_hooks([y for y in outputs if isinstance(y, Tensor) and y.grad_fn is not None])
        return outputs

    def _call(self, given: Sequence[Any], watcher: Watcher | None) -> Sequence[Any]:
        """The user may write to a tensor that eager does not save. So if the code saves it, it gets a copy."""
        inputs, saves = self._all(given), not checkpointing()
        for i in self._exposed_inputs if saves else ():
            inputs[i] = _copy(inputs[i])
        kept = KeptCall(self._rerun, given, inputs, watcher, self._layouts)
        earlier = earlier_nodes(inputs, self._rerun.saved)
        outputs = list(self._compiled(*inputs))
        node, sources = node_of(outputs, earlier)
        if sources:
            kept.watch(node, sources, outputs)
        for i in self._exposed_outputs if saves else ():
            outputs[i] = _copy(outputs[i])
        return self._last_step.after(outputs) if self._last_step else outputs

    def _all(self, inputs: Sequence[Any]) -> list[Any]:
        given = with_casts(inputs, self._cast_weights)
        return given + [given[i] for i in self._repeated]

    def _extended(self, module: GraphModule, terms: dict[int, int], layouts: Layouts) -> GraphModule:
        """With an input for each term, and with the calls that prepare its backward."""
        graph, inputs, splits = module.graph, graphs.inputs_of(module), []
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            places = {i: [graph.placeholder(f"term_{i}_{n}") for n in range(count)] for i, count in terms.items()}
            for i, own in places.items():
                splits.append(x := graph.call_function(split, (inputs[i], *own)))
                inputs[i].replace_all_uses_with(x, functools.partial(operator.is_not, x))
        if splits or layouts:
            with graph.inserting_before(end := graph.output_node()):
                outputs: Any = end.args[0]
                plain = [(tuple(source), tuple(layout)) for source, layout in layouts]
                done = graph.call_function(finish, (outputs, splits, plain))
                end.args = (tuple(graph.call_function(operator.getitem, (done, i)) for i in range(len(outputs))),)
        module.recompile()
        return module


def finish(outputs: Sequence[Any], splits: Sequence[Tensor], layouts: Layouts) -> Sequence[Any]:
    divert(outputs, splits)
    expect(layouts, outputs)
    return outputs


_CALLED = split, finish


class _Copy(torch.autograd.Function):
    """With the same strides and alignment. Its gradient passes as it is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        if not has_storage(x) or not x.numel() or (x.is_contiguous() and not x.data_ptr() % _ALIGNMENT):
            return x.clone()
        skipped = x.data_ptr() % _ALIGNMENT // x.itemsize
        memory = x.new_empty(skipped + (length := span(x.shape, x.stride())))
        memory[skipped:] = x.as_strided((length,), (1,))
        return x.new_empty(0).set_(memory.untyped_storage(), skipped, x.shape, x.stride())

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


_copy: Callable[[Tensor], Tensor] = _Copy.apply
