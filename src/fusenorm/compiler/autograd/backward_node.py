"""Finding the one node that a compiled call adds to autograd's graph, for hooks that make it behave as eager does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..inductor import base_of


class Source(NamedTuple):
    """Which tensor of an eager run stands for one result of the compiled node."""

    number: int  # among the graph's outputs
    is_base: bool = False  # the node gives the tensor that this one is a view of


Sources = dict[int, Source]  # by the number of the node's result


def earlier_nodes(inputs: Sequence[Any], activations: Sequence[int]) -> list[Any]:
    """Take them before the call."""
    return [t.grad_fn for i in activations for t in (inputs[i], base_of(inputs[i]))]


def node_of(outputs: Sequence[Any], earlier: list[Any]) -> tuple[Any, Sources]:
    own, sources = None, Sources()
    for node, result, source in _candidates(outputs):
        if isinstance(node, BackwardCFunction) and node not in earlier:
            own = node
            sources.setdefault(result, source)
    return own, sources


def _candidates(outputs: Sequence[Any]) -> Iterator[tuple[Any, int, Source]]:
    """Each node that may be the compiled one, with the number of its result and what that stands for.

    PyTorch makes views of the node's results.
    """
    differentiable = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad}
    for i, y in differentiable.items():
        yield y.grad_fn, y.output_nr, Source(i)
    for i, y in differentiable.items():
        if (base := base_of(y)) is not y:
            yield base.grad_fn, base.output_nr, Source(i, is_base=True)
