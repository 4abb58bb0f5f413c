"""Leaving out the gradients that eager leaves out.

A compiled backward takes zeros for an output that the loss does not use. Eager gives None to the inputs that lead only
to such an output, and an optimizer then skips them, where with zeros it would apply its weight decay.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Reach = dict[int, frozenset[int]]  # for each output that needs a gradient, the positions of the inputs behind it


def reach_of(outputs: Sequence[Any], leaves: Mapping[int, Tensor]) -> Reach:
    """From the autograd graph of an eager run. `leaves` are its inputs, by position."""
    roots = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad}
    if not (roots and leaves and torch.is_grad_enabled()):
        return {}
    positions = {get_gradient_edge(leaf).node: i for i, leaf in leaves.items()}

    def behind(y: Tensor) -> frozenset[int]:
        seen, waiting = set(), list[Any]([get_gradient_edge(y).node])
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return frozenset(positions[node] for node in seen if node in positions)

    return {i: behind(y) for i, y in roots.items()}


def drop_unreached(reach: Reach, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Hook the backward of one compiled call."""
    node: Any = outputs[min(reach)].grad_fn
    if node is None or any(outputs[i].grad_fn is not node for i in reach):  # views are made outside the compiled call
        return
    positions: dict[tuple[Any, int], set[int]] = {}
    for i in frozenset[int]().union(*reach.values()):
        edge = get_gradient_edge(inputs[i])
        positions.setdefault((edge.node, edge.output_nr), set()).add(i)
    sources = [positions.get(edge) for edge in node.next_functions]
    by_slot = {outputs[i].output_nr: behind for i, behind in reach.items()}

    def hook(gradients: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        used = frozenset().union(*(behind for slot, behind in by_slot.items() if incoming[slot] is not None))
        return tuple(None if own and not own & used else g for g, own in zip(gradients, sources, strict=True))

    node.register_hook(hook)
