"""The numbers that make a backward run in a given order, and leave those that are under way in theirs.

A hook may start one backward inside another. The engine keeps the ready nodes of both in one heap, which goes wrong if
two of them change places while they wait.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...runtime.private import backward_number
from ..edges import nodes_behind
from . import engine
from .order import Place, own_number, turns

_Numbers = Mapping[Any, Place]  # of a backward's nodes. Leaves keep theirs, the highest, since they decide no sum


def numbering(order: Sequence[Any]) -> list[Any] | None:
    """The nodes to renumber, the highest first. None if a backward that is under way cannot be left in its order."""
    own = {node: (-i, 0) for i, node in enumerate(order) if node.next_functions}
    if backward_number() < 0:
        return [*own]
    running = [_as_numbered(nodes_behind(roots)) for roots in engine.running_roots()]
    if any(map(engine.is_in_running_backward, set(own).difference(*running))):  # C++ has started it
        return None
    backwards: list[_Numbers] = [own]
    for backward in backwards:  # it grows by those that share a node with one in it
        backwards += [other for other in running if other.keys() & backward.keys()]
        running = [other for other in running if not other.keys() & backward.keys()]
    return _merged(backwards)


def _as_numbered(nodes: Iterable[Any]) -> _Numbers:
    return {node: (engine.number_of(node), 0) for node in nodes if node.next_functions}


def _merged(backwards: Sequence[_Numbers]) -> list[Any] | None:
    """Only the order of two nodes that are ready together counts."""
    sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for numbers in backwards:
        following = {node: [each for each, _ in node.next_functions if each in numbers] for node in numbers}
        for node, runner_up in turns(following, numbers):
            own_number(node)  # while it still has it
            sorter.add(node)
            if runner_up is not None:
                sorter.add(runner_up, node)
    try:
        return [*sorter.static_order()]
    except graphlib.CycleError:
        return None
