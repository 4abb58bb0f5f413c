"""A last step that saves its result, as `tanh` and ReLU do, runs after the compiled node and not inside it.

A second derivative has a term for such a result. Only with eager's own node does that reach the tensor that the caller
holds, and may hook or want the gradient of.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from ...dispatch.edges import edge_of, is_differentiable
from ..tracing import graphs


class LastStep:
    """Of a graph whose last node gives the output with this number, from one tensor that nothing else reads."""

    def __init__(self, node: Node, number: int) -> None:
        self._node, self._number = node, number

    def after(self, outputs: Sequence[Any]) -> list[Any]:
        """The graph's outputs, given those of the graph `without` it."""
        return [self.run(y) if i == self._number else y for i, y in enumerate(outputs)]

    def run(self, x: Tensor) -> Any:
        node: Any = self._node
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: x)
        return (getattr(type(x), node.target) if node.op == "call_method" else node.target)(*args, **kwargs)

    def without(self, module: GraphModule) -> GraphModule:
        graph = copy.deepcopy(module.graph)
        last = graph.output_node().prev
        last.replace_all_uses_with(last.all_input_nodes[0])
        graph.erase_node(last)
        return GraphModule(module, graph)

    def put_back(self, module: GraphModule) -> None:
        end: Any = module.graph.output_node()
        with module.graph.inserting_before(end):
            last = module.graph.node_copy(self._node, lambda _: end.args[0][self._number])
        end.args = (tuple(last if i == self._number else y for i, y in enumerate(end.args[0])),)
        module.recompile()


def saving_last_step(graph: GraphModule) -> LastStep | None:
    """Call it `on_fakes`."""
    end: Any = graph.graph.output_node()
    last, operands = end.prev, end.prev.all_input_nodes
    if last.op not in ("call_function", "call_method") or end.args[0].count(last) != 1 or len(operands) != 1:
        return None
    if (
        operands[0].op == "placeholder"
        or len(operands[0].users) > 1
        or not is_differentiable(x := graphs.example(operands[0]))
    ):
        return None
    step = LastStep(last, end.args[0].index(last))
    return step if is_saved_by_its_node(step.run(x.detach().requires_grad_().clone())) else None


def is_saved_by_its_node(y: Any) -> bool:
    node = getattr(y, "grad_fn", None)
    saved = tree_leaves([getattr(node, name) for name in saved_names(node)])
    return any(is_differentiable(t) and edge_of(t) == edge_of(y) for t in saved)


def saved_names(node: Any) -> list[str]:
    """Of its tensors that a backward frees, so that a second one through it fails."""
    return [name.removeprefix("_raw") for name in dir(type(node)) if name.startswith("_raw_saved_")]
