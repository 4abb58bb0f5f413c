"""The nodes that only an unused result depends on. Eager's backward would not reach them.

A compiled node has an edge to every input, so the engine runs them all the same, with None for their gradients.
PyTorch's own pass that on, but a `torch.autograd.Function` is given zeros, and an optimiser would step on its results.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from ...dispatch.edges import Edge, Gradients, nodes_behind


def drop_zeros_behind(edges: Iterable[Edge]) -> None:
    """For the running backward, which has no gradient for these edges."""
    for node in nodes_behind(GradientEdge(*edge) for edge in edges):
        if isinstance(node, BackwardCFunction):
            _drop_zeros_once(node)


def _drop_zeros_once(node: Any) -> None:
    def drop(gradients: Gradients, incoming: Gradients) -> Gradients | None:
        handle.remove()
        return (None,) * len(gradients) if all(g is None for g in incoming) else None

    handle = node.register_hook(drop)
