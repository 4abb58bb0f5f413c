"""The nodes that only an unused result depends on. Eager's backward would not reach them.

A compiled node has an edge to every input, so the engine runs them all the same, with None for their gradients.
PyTorch's own pass that on, but a custom function is given zeros. An optimiser would step on its results, and on what a
reentrant checkpoint adds to its weights by itself. A leaf's hooks are called with the None.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from ...dispatch.edges import Edge, Gradients, nodes_behind
from ...dispatch.grafts.steering import TARGET
from .user_hooks import guard_hooks_once

_BACKWARD_METHODS = "apply", "apply_boxed"  # the engine looks one of them up on the node of a function in Python


def pass_over_behind(edges: Iterable[Edge]) -> None:
    """For the running backward, which has no gradient for these edges. Nodes that get one otherwise run as usual."""
    for node in nodes_behind(GradientEdge(*edge) for edge in edges):
        if TARGET in node.metadata:  # a graft's entry, which hands on a sum that it is not given
            continue
        if isinstance(node, BackwardCFunction):
            _skip_once(node)
        elif node.next_functions:
            _drop_zeros_once(node)
        elif hasattr(node, "variable"):
            guard_hooks_once(node.variable)


def _is_unreached(incoming: Gradients) -> bool:
    return all(g is None for g in incoming)


def _skip_once(node: Any) -> None:
    attributes, count = weakref.proxy(node), len(node.needs_input_grad)  # the node owns its hooks

    def look(incoming: Gradients) -> None:
        handle.remove()
        if _is_unreached(incoming):
            attributes.__dict__.update(dict.fromkeys(_BACKWARD_METHODS, nothing))

    def nothing(*zeros: Any) -> Gradients:
        for name in _BACKWARD_METHODS:
            delattr(attributes, name)
        return (None,) * count

    handle = node.register_prehook(look)


def _drop_zeros_once(node: Any) -> None:
    """A function in C++ cannot be skipped."""

    def drop(gradients: Gradients, incoming: Gradients) -> Gradients | None:
        handle.remove()
        return (None,) * len(gradients) if _is_unreached(incoming) else None

    handle = node.register_hook(drop)
