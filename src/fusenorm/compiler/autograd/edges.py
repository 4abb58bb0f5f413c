"""Walking autograd's graph, and running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ...runtime.autocast import autocast_to


def edge_of(t: Tensor) -> tuple[Any, int]:
    """As `next_functions` has it."""
    node, number, *_ = get_gradient_edge(t)
    return node, number


def is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


@contextlib.contextmanager
def outside_autocast(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Where a user's backward runs."""
    with contextlib.ExitStack() as stack:
        for kind in {t.device.type for t in tensors} - {"meta"}:
            stack.enter_context(autocast_to(kind, None))
        yield


def nodes_behind(results: Iterable[Any]) -> set[Any]:
    """Those that a backward from these results may run."""
    seen, waiting = set(), [edge_of(y)[0] for y in results if is_differentiable(y)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
