"""Which tensors each step of a traced graph hands to ATen. Autocast's casts show there, and not in the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .graphs import as_reference


class Reads(Interpreter):
    """One run on these fakes. It keeps every tensor, so that their ids stay their own."""

    def __init__(self, graph: GraphModule, fakes: Sequence[Any]) -> None:
        super().__init__(reference := as_reference(graph), garbage_collect_values=False)
        self._steps, self._noting = dict(zip(reference.graph.nodes, graph.graph.nodes, strict=True)), _Noting()
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t), self._noting:
            self.run(*fakes)

    def run_node(self, n: Node) -> Any:
        self._noting.step = self._steps[n]
        return super().run_node(n)

    def readers_of(self, t: Tensor) -> set[Node]:
        return {step for step, *_ in self._noting.calls[id(t)]}

    def made_of(self, t: Tensor) -> list[Tensor]:
        """The results of the operators that were given it."""
        return [y for *_, y in self._noting.calls[id(t)] if isinstance(y, Tensor) and y is not t]

    def writes_to(self, t: Tensor) -> bool:
        """Also if the write leaves its version as it was, as an assignment to `.data` does."""
        operators = [operator for _, operator, *_ in self._noting.calls[id(t)] if isinstance(operator, OpOverload)]
        return any(operator._schema.is_mutable for operator in operators)

    def giving(self, t: Tensor) -> list[Node]:
        """The steps whose result is this very tensor."""
        return [step for twin, step in self._steps.items() if self.env[twin] is t]


class _Noting(TorchDispatchMode):
    supports_higher_order_operators = True
    step: Node

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls = defaultdict[int, list[tuple[Node, Any, Any, Any]]](list)  # by the id of each operand

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "namespace", None) != "prim":  # those ask a fake for its device or layout
            for t in tree_leaves((args, kwargs)):
                self.calls[id(t)].append((self.step, func, t, result))
        return result
