"""The nodes that eager would add to autograd's graph, found by running the traced graph on fakes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ...dispatch.autograd import grad_dtype_of, new_leaf
from ..inductor import base_of
from ..tracing import graphs
from .edges import edge_of, is_differentiable, nodes_behind

_MOST_TERMS = 32  # of one gradient. All are in memory at once


class Wiring(NamedTuple):
    terms: dict[int, int]  # by the position of each input whose gradient has several, how many
    cached: list[int]  # the positions of the inputs that autocast casts once for all of its region, if they are leaves
    cast_often: list[int]  # those of them that several steps read so. Compiled code casts for each
    obstacle: str | None  # why one node cannot stand for these


def wiring_of(graph: GraphModule, inputs: Sequence[Any], written: Sequence[int], is_complete: bool) -> Wiring:
    """`is_complete` is False for a graph that ends at a graph break."""
    fakes = fakes_for(graph, inputs, written)
    try:
        with graphs.on_fakes(graph), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
            edges = {i: edge_of(t) for i, t in enumerate(fakes) if is_differentiable(t) and i not in written}
            outputs = [y for y in graphs.as_reference(graph)(*fakes) if is_differentiable(y)]
            results = [y for y in outputs if edge_of(y) not in edges.values()]
            nodes = nodes_behind([*results, *(fakes[i] for i in written)])
            obstacle = _obstacle_among(results, is_complete)
    except Exception:  # it takes a gradient, say. The check still compares the order of the terms
        return Wiring({}, [], [], None)
    counts = Counter(edge for node in nodes for edge in node.next_functions)
    casts = [node for node in nodes if node.name() == "ToCopyBackward0"]
    readers = Counter(cast.next_functions[0] for cast in casts for _ in range(counts[cast, 0]))
    cached = [i for i in edges if readers[edges[i]] and _may_be_cast_once(inputs[i])]
    cast_often = [i for i in cached if readers[edges[i]] > 1]
    if any(isinstance(inputs[i], nn.Parameter) for i in cast_often):
        obstacle = "it reads a weight twice under autocast, which adds the two gradients in 16 bits"
    viewed = {id(base_of(y)) for y in outputs}  # behind `terms.split`, such a result could not be written to
    whole = {i for i in edges if id(base_of(fakes[i])) in viewed}
    terms = {i: counts[e] for i, e in edges.items() if counts[e] > 1 and i not in whole and graphs.is_plain(inputs[i])}
    if max(terms.values(), default=0) > _MOST_TERMS:
        obstacle = f"it reads an input more than {_MOST_TERMS} times, and each term of its gradient would be kept"
    return Wiring(terms, cached, cast_often, obstacle)


def fakes_for(graph: GraphModule, inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """New ones for its inputs, since tracing wrote to Dynamo's own. Only a weight is a leaf."""
    fakes = list(map(graphs.example, graphs.inputs_of(graph)))
    with graphs.on_fakes(graph), torch.enable_grad():
        for i, real in enumerate(inputs):
            if isinstance(real, Tensor):
                fakes[i] = leaf = new_leaf(fakes[i], grad_dtype_of(real)) if real.requires_grad else fakes[i].detach()
                if real.requires_grad and not isinstance(real, nn.Parameter):
                    fakes[i] = leaf.clone() if i in written else torch.ops.aten.alias(leaf)
    return fakes


def _may_be_cast_once(t: Tensor) -> bool:
    kind = t.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and torch.is_autocast_cache_enabled() and t.dtype == torch.float32


def _obstacle_among(results: Sequence[Tensor], is_complete: bool) -> str | None:
    behind = {edge_of(y): nodes_behind([y]) for y in results}
    read = {edge for nodes in behind.values() for node in nodes for edge in node.next_functions}
    if read & behind.keys():
        return "it also uses one of its results itself, whose gradient would lack that part"
    saving = [{node for node in nodes if _saves(node)} for nodes in behind.values()]
    if is_complete and any(saving) and any(a.isdisjoint(b) for a, b in itertools.combinations(saving, 2)):
        return "two of its results are independent, so each may have a backward of its own"
    return None


def _saves(node: Any) -> bool:
    """Whether it has tensors that a backward frees, so that a second one through it fails."""
    return any(name.startswith("_raw_saved_") for name in dir(type(node)))
