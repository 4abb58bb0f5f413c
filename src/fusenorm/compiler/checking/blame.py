"""Naming the first operation at fault in a graph that differs from eager."""

from __future__ import annotations

import contextlib

from torch import Tensor
from torch.fx import GraphModule, Node

from ...runtime import waiting
from .. import inductor
from ..tracing.graphs import as_reference, copy_of, example, inputs_of, name_of_input, stack_of
from .trial import Place, Trial


def first_fault(graph: GraphModule, place: Place, trial: Trial) -> str:
    """`place` is the first that differs. A call that waits compiles the graph again, to get every value."""
    if place.kind == "gradient":
        return f"the gradient of {name_of_input(inputs_of(graph)[place.number])}"
    if place.kind == "generator":
        return "the random numbers that it draws"
    if place.kind == "operand":
        return "what it gives to another library's operator"
    if place.kind == "alias":
        return f"the memory that {_described(graph.graph.output_node().args[0][place.number])} shares"  # type: ignore[index,arg-type]
    with contextlib.suppress(Exception):  # all the values may not fit in memory
        if not waiting.thread.waits:
            raise waiting.Postponed
        opened = copy_of(graph)
        steps = [n for n in opened.graph.nodes if n.op.startswith("call") and isinstance(example(n), Tensor)]
        opened.graph.output_node().args = (tuple(steps),)
        opened.recompile()
        traced = trial.outcome(reference := as_reference(opened))
        verdict = trial.compare(inductor.compiled(copy_of(opened), trial.inputs), reference, traced, traced)
        return _described(steps[min(found.number for found in verdict.differing if found.kind == "output")])
    if place.kind == "input":
        return f"what it writes to {name_of_input(inputs_of(graph)[place.number])}"
    return f"{_described(graph.graph.output_node().args[0][place.number])}, or in what leads to it"  # type: ignore[index,arg-type]


def _described(node: Node) -> str:
    lines = stack_of(node)
    name = getattr(node.target, "__name__", node.target)
    return f"{name} at {lines[-1]}" if lines else str(name)
