"""Walking autograd's graph, and running it."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..runtime.autocast import autocast_to

Edge = tuple[Any, int]  # as `next_functions` has it: a node, and the number of its result
Gradients = Sequence[Tensor | None]


def edge_of(t: Tensor | GradientEdge) -> Edge:
    node, number, *_ = t if isinstance(t, GradientEdge) else get_gradient_edge(t)
    return node, number


def edges_of(values: Iterable[Any]) -> list[Edge]:
    """Of those that have one."""
    return [edge_of(each) for each in values if is_differentiable(each) or isinstance(each, GradientEdge)]


def is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


@contextlib.contextmanager
def outside_autocast(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Where a user's backward runs."""
    with contextlib.ExitStack() as stack:
        for kind in {t.device.type for t in tensors} - {"meta"}:
            stack.enter_context(autocast_to(kind, None))
        yield


def nodes_behind(results: Iterable[Any], ends: Container[Any] = ()) -> set[Any]:
    """Those that a backward from these results may run, ahead of the `ends`."""
    seen, waiting = set(), [node for node, _ in edges_of(results)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node not in ends:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
