"""The nodes that eager would add to autograd's graph, found by running the traced graph on fakes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from ...dispatch.edges import Edge, edge_of, is_differentiable, nodes_behind
from ..inductor import base_of
from ..shared_casts import UNSHARED, Readers, are_only_readers, may_be_cast_once, with_casts
from ..tracing import graphs
from .last_step import LastStep, is_saved_by_its_node, saved_names, saving_last_step

_MOST_TERMS = 32  # of one gradient. All are in memory at once
_REENTRANT = "it has a reentrant checkpoint, whose own backward adds to the gradients of the weights inside it"
_FUNCTION = "it calls a torch.autograd.Function, whose backward Dynamo traces for first derivatives only"
_HOOK = "it registers a hook on a gradient, which Dynamo traces with the values that it would read now"
WRITTEN_AGAIN = "it writes to a buffer inside a checkpoint, whose second pass may or may not reach that write"
_DRAWN_AGAIN = "it has a checkpoint whose second pass draws new random numbers"
_WRITTEN = "it writes to an input that has a gradient, whose layout decides the order of eager's sums"


class Wiring(NamedTuple):
    terms: dict[int, int]  # by the position of each input whose gradient has several, how many
    cast_weights: list[int]  # the positions of the weights that it reads through autocast's shared cast, and only so
    cast_others: list[int]  # those of the other inputs that autocast would cast once, if they were leaves
    obstacle: str | None  # why one node cannot stand for these
    last_step: LastStep | None = None  # that keeps its own node
    partly_read: Sequence[int] = ()  # the positions of the inputs that some results depend on, and others do not


def wiring_of(
    graph: GraphModule, inputs: Sequence[Any], effects: graphs.Effects, is_complete: bool, cast_readers: Readers
) -> Wiring:
    """`is_complete` is False for a graph that ends at a graph break."""
    if obstacle := _obstacle_in(graph, effects, cast_readers):
        return Wiring({}, [], [], obstacle)
    fakes, shared = graphs.fakes_for(graph, inputs, effects.written), [*cast_readers]
    try:
        with graphs.on_fakes(graph):
            fakes, last_step = with_casts(fakes, shared), saving_last_step(graph)
            reference = graphs.as_reference(last_step.without(graph) if last_step else graph)
            edges = {i: edge_of(t) for i, t in enumerate(fakes) if is_differentiable(t)}
            outputs = [y for y in reference(*fakes) if is_differentiable(y)]
            results = [y for y in outputs if edge_of(y) not in edges.values()]
            behind = {edge_of(y): nodes_behind([y]) for y in results}
            nodes = {node for own in behind.values() for node in own}
            counts = Counter(edge for node in nodes for edge in node.next_functions)
            cast = {node.next_functions[0] for node in nodes if node.name() == "ToCopyBackward0"}
            obstacle = _obstacle_among(results, behind, is_complete)
    except Exception:  # it takes a gradient, say. The check still compares the order of the terms
        return Wiring({}, [], [], None)
    viewed = {id(base_of(y)) for y in outputs}  # behind `terms.split`, such a result could not be written to
    whole = {i for i in edges if id(base_of(fakes[i])) in viewed}
    terms = {i: counts[e] for i, e in edges.items() if counts[e] > 1 and i not in whole and graphs.is_plain(inputs[i])}
    if max(terms.values(), default=0) > _MOST_TERMS:
        obstacle = f"it reads an input more than {_MOST_TERMS} times, and each term of its gradient would be kept"
    others = [i for i, edge in edges.items() if edge in cast and not isinstance(inputs[i], nn.Parameter)]
    partly_read = [i for i, (node, _) in edges.items() if len({node in own for own in behind.values()}) > 1]
    return Wiring(terms, shared, [i for i in others if may_be_cast_once(inputs[i])], obstacle, last_step, partly_read)


def _obstacle_in(graph: GraphModule, effects: graphs.Effects, cast_readers: Readers) -> str | None:
    """One that shows without running the graph."""
    checkpoints = graphs.checkpoints_in(graph)
    if any(node.kwargs.get("use_reentrant") is not False for node in checkpoints):
        return _REENTRANT
    if graphs.has_autograd_function(graph):
        return _FUNCTION
    if graphs.has_gradient_hook(graph):
        return _HOOK
    if effects.written and checkpoints:
        return WRITTEN_AGAIN
    if effects.drawn_on and not all(node.kwargs.get("preserve_rng_state", True) for node in checkpoints):
        return _DRAWN_AGAIN
    if any(graphs.example(graphs.inputs_of(graph)[i]).requires_grad for i in effects.written):
        return _WRITTEN
    return None if are_only_readers(graph, cast_readers) else UNSHARED


def _obstacle_among(results: Sequence[Tensor], behind: dict[Edge, set[Any]], is_complete: bool) -> str | None:
    read = {edge for nodes in behind.values() for node in nodes for edge in node.next_functions}
    if read & behind.keys():
        return "it also uses one of its results itself, whose gradient would lack that part"
    if any(is_saved_by_its_node(t) for y in results for t in (y, base_of(y))):
        return "a step ahead of its last saves one of its results, which would miss that term of a second derivative"
    saving = [{node for node in nodes if saved_names(node)} for nodes in behind.values()]
    if is_complete and any(saving) and any(a.isdisjoint(b) for a, b in itertools.combinations(saving, 2)):
        return "two of its results are independent, so each may have a backward of its own"
    return None
