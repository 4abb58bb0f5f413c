"""The order in which eager's nodes would run. A graft's were made later than those, so their numbers mislead."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..edges import Edge
from . import engine

Place = tuple[float, int]  # it compares as the number of eager's node would

_NUMBER, _PLACE, _ADDITION = "fusenorm.number", "fusenorm.place", "fusenorm.addition"  # in a node's metadata


def own_number(node: Any) -> int:
    """It is kept, since a steered backward renumbers the node while it runs."""
    return int(node.metadata.setdefault(_NUMBER, engine.number_of(node)))


def place_of(node: Any) -> Place:
    number, term = own_number(node), node.next_functions[1][0] if node.name() == "AddBackward0" else None
    place: Place = node.metadata.get(_PLACE, (number, 0))
    numbers, as_addition = term.metadata.get(_ADDITION, ((), place)) if term else ((), place)
    return as_addition if number in numbers else place


def is_displaced(node: Any) -> bool:
    return place_of(node) != (engine.number_of(node), 0)


def place_first(node: Any) -> None:
    """For one that eager does not have, and which must delay nothing."""
    place_at((math.inf, -own_number(node)), node)


def place_just_ahead_of(other: Any, node: Any) -> None:
    place_at((place_of(other)[0], own_number(node)), node)


def place_with(fused: Any, nodes: Iterable[Any]) -> None:
    for node in nodes:
        place_at((own_number(fused), own_number(node)), node)


def place_at(place: Place, node: Any) -> None:
    node.metadata[_PLACE] = place


class Additions:
    """The engine adds a node's terms edge by edge, after its hooks. Under `create_graph` each addition is a node."""

    def __init__(self, roots: Mapping[Edge, Tensor | None]) -> None:
        # For each edge that has a term: whether the sum so far has a graph.
        self._has_graph = {edge: g.requires_grad for edge, g in roots.items() if g is not None}
        self._count = itertools.count()

    def places(self, node: Any, left: Sequence[Tensor | None]) -> list[Place]:
        """Where each edge's addition would come, if a hook had not taken its term. `left` is what the hook returns."""
        number, places = engine.next_number(), []
        for edge, term in zip(node.next_functions, left, strict=True):
            places.append((number - 0.5, next(self._count)))
            if term is not None:
                has_graph = self._has_graph.get(edge, False) or term.requires_grad
                number += has_graph and edge in self._has_graph
                self._has_graph[edge] = has_graph
        return places


def place_additions(places: Mapping[Any, Place]) -> None:
    """A fused node is about to return its terms, so their additions are the next nodes that this thread makes.

    Eager would have made each as soon as its term was ready. `places` has that, by the term's own node.
    """
    first, terms = engine.next_number(), [(node.metadata, place) for node, place in places.items()]

    @engine.after_running_node
    def note() -> None:
        for metadata, place in terms:  # a term that nothing wanted is gone, with its node
            metadata[_ADDITION] = range(first, engine.next_number()), place


def eager_order(following: Mapping[Any, Sequence[Any]]) -> list[Any]:
    """`following` has the nodes that wait for each.

    Sorting would not do, since a GPU's thread numbers the nodes that it makes by itself.
    """
    return [node for node, _ in turns(following, {node: place_of(node) for node in following})]


def turns(following: Mapping[Any, Sequence[Any]], places: Mapping[Any, Place]) -> Iterator[tuple[Any, Any]]:
    """Each node as the engine would run it, with the best of the others that are ready then, or None."""
    nodes = [*following]
    keys = {node: (-places[node][0], -places[node][1], i) for i, node in enumerate(nodes)}
    waits = Counter(each for node in nodes for each in following[node])
    ready = sorted(keys[node] for node in nodes if not waits[node])
    while ready:
        node = nodes[heapq.heappop(ready)[-1]]
        yield node, nodes[ready[0][-1]] if ready else None
        for each in following[node]:
            waits[each] -= 1
            if not waits[each]:
                heapq.heappush(ready, keys[each])
