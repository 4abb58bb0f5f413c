"""The order in which eager's nodes would run. A graft's were made later than those, so their numbers mislead."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..edges import Edge
from . import engine

Place = tuple[float, int]  # it compares as the number of eager's node would

AT_ONCE = math.inf, 0  # for a node that eager does not have, and which must delay nothing
_PLACE, _ADDITION = "fusenorm.place", "fusenorm.addition"  # in a node's metadata


def place_of(node: Any) -> Place:
    """It is kept, since a steered backward renumbers the node while it runs."""
    place: Place = node.metadata.setdefault(_PLACE, (engine.number_of(node), 0))
    return place


def place_with(fused: Any, nodes: Iterable[Any]) -> None:
    for node in nodes:
        place_at((place_of(fused)[0], engine.number_of(node)), node)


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


def place_additions(places: Mapping[Any, Place], count: int) -> None:
    """A fused node is about to return `count` terms, so their additions are the next nodes that this thread makes.

    Eager would have made each as soon as its term was ready. `places` has that, by the term's own node.
    """
    numbers = range(first := engine.next_number(), first + count)
    for node, place in places.items():
        node.metadata[_ADDITION] = numbers, place


def eager_order(following: Mapping[Any, Sequence[Any]], first: Iterable[Any]) -> list[Any]:
    """`following` has the nodes that wait for each. Those of `first` run as soon as they are ready.

    Sorting would not do, since a GPU's thread numbers the nodes that it makes by itself.
    """
    nodes, order = [*following], []
    places = {node: _place_as_addition(node) for node in nodes} | dict.fromkeys(first, AT_ONCE)
    keys = {node: (-places[node][0], -places[node][1], i) for i, node in enumerate(nodes)}
    waits = Counter(each for node in nodes for each in following[node])
    ready = sorted(keys[node] for node in nodes if not waits[node])
    while ready:
        order.append(node := nodes[heapq.heappop(ready)[-1]])
        for each in following[node]:
            waits[each] -= 1
            if not waits[each]:
                heapq.heappush(ready, keys[each])
    return order


def _place_as_addition(node: Any) -> Place:
    place, term = place_of(node), node.next_functions[1][0] if node.name() == "AddBackward0" else None
    numbers, eagers = term.metadata.get(_ADDITION, ((), place)) if term else ((), place)
    return eagers if place[0] in numbers else place
