"""The nodes that eager would add to autograd's graph, found by running the traced graph on fakes."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ...dispatch.autograd import grad_dtype_of, new_leaf
from ..inductor import base_of
from ..tracing import graphs
from .edges import edge_of, is_differentiable, nodes_behind
from .shared_casts import casts_of, may_be_cast_once

_MOST_TERMS = 32  # of one gradient. All are in memory at once
_UNSHARED = "autocast casts a weight of its once for all readers, and it also reads that weight in another way"


class Wiring(NamedTuple):
    terms: dict[int, int]  # by the position of each input whose gradient has several, how many
    cast_weights: list[int]  # the positions of the weights that it reads through autocast's shared cast, and only so
    cast_others: list[int]  # those of the other inputs that autocast would cast once, if they were leaves
    obstacle: str | None  # why one node cannot stand for these


def wiring_of(graph: GraphModule, inputs: Sequence[Any], written: Sequence[int], is_complete: bool) -> Wiring:
    """`is_complete` is False for a graph that ends at a graph break."""
    fakes, reference = fakes_for(graph, inputs, written), graphs.as_reference(graph)
    try:
        with graphs.on_fakes(graph), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
            edges = {i: edge_of(t) for i, t in enumerate(fakes) if is_differentiable(t) and i not in written}
            outputs = [y for y in reference(*fakes) if is_differentiable(y)]
            results = [y for y in outputs if edge_of(y) not in edges.values()]
            nodes = nodes_behind([*results, *(fakes[i] for i in written)])
            counts = Counter(edge for node in nodes for edge in node.next_functions)
            casts = {node.next_functions[0]: node for node in nodes if node.name() == "ToCopyBackward0"}
            cast = {i: casts[edge] for i, edge in edges.items() if edge in casts}
            weights = [i for i in cast if fakes[i].is_leaf]
            shared = [i for i in weights if counts[edges[i]] == 1 and _is_read_only_as(cast[i], graph, fakes, i)]
            shared = [i for i in shared if fakes[i].device == fakes[shared[0]].device]
            obstacle = _obstacle_among(results, is_complete)
            if others := {edges[i] for i in weights if i not in shared}:
                kept = nodes & nodes_behind(reference(*fakes))  # a second run has no other cast in common with it
                obstacle = _UNSHARED if any(others & {*node.next_functions} for node in kept) else obstacle
    except Exception:  # it takes a gradient, say. The check still compares the order of the terms
        return Wiring({}, [], [], None)
    edges |= {i: (cast[i], 0) for i in shared}
    viewed = {id(base_of(y)) for y in outputs}  # behind `terms.split`, such a result could not be written to
    whole = {i for i in edges if id(base_of(fakes[i])) in viewed}
    terms = {i: counts[e] for i, e in edges.items() if counts[e] > 1 and i not in whole and graphs.is_plain(inputs[i])}
    if max(terms.values(), default=0) > _MOST_TERMS:
        obstacle = f"it reads an input more than {_MOST_TERMS} times, and each term of its gradient would be kept"
    return Wiring(terms, shared, [i for i in cast if i not in weights and may_be_cast_once(inputs[i])], obstacle)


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


def _is_read_only_as(cast: Any, graph: GraphModule, fakes: Sequence[Any], i: int) -> bool:
    """Whether this node is autocast's shared cast of a weight, and no step reads the weight without a gradient."""
    results = [tree_leaves(graphs.example(reader)) for reader in graphs.inputs_of(graph)[i].users]
    if may_be_cast_once(fakes[i]) and all(any(map(is_differentiable, own)) for own in results):
        with contextlib.suppress(RuntimeError):  # the graph's own autocast has cached another dtype
            return casts_of([fakes[i]])[0].grad_fn is cast
    return False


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
