"""Naming the first operation at fault in a graph that differs from eager."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable

from torch import Tensor
from torch.fx import GraphModule, Node

from .check import Graph, Place, Trial
from .dynamo import copy_of, example, inputs_of, name_of_input


def first_fault(graph: GraphModule, place: Place, trial: Trial, compile: Callable[[GraphModule], Graph]) -> str:
    """`place` is the first that differs. The graph is compiled once more, with every value among its outputs."""
    if place.kind == "gradient":
        return f"the gradient of {name_of_input(inputs_of(graph)[place.number])}"
    if place.kind == "generator":
        return "the random numbers that it draws"
    with contextlib.suppress(Exception):  # all the values may not fit in memory
        opened = copy_of(graph)
        steps = [n for n in opened.graph.nodes if n.op.startswith("call") and isinstance(example(n), Tensor)]
        opened.graph.output_node().args = (tuple(steps),)
        opened.recompile()
        verdict = trial.compare(compile(copy_of(opened)), opened, trial.outcome(opened))
        return _described(steps[min(found.number for found in verdict.differing if found.kind == "output")])
    if place.kind == "input":
        return f"what it writes to {name_of_input(inputs_of(graph)[place.number])}"
    return f"{_described(graph.graph.output_node().args[0][place.number])}, or in what leads to it"  # type: ignore[index,arg-type]


def _described(node: Node) -> str:
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    name = getattr(node.target, "__name__", node.target)
    return f"{name} at {':'.join(lines[-1])}" if lines else str(name)
