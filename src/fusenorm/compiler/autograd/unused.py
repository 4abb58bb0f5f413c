"""Leaving out the gradients that eager leaves out.

A compiled backward takes zeros for a result that the loss does not use. Eager gives None to the inputs that lead only
to such a result, and an optimizer then skips them, where with zeros it would apply its weight decay.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checking.trial import Reach
from .backward_node import Sources


class Unreached:
    """Drops them from the backward of one compiled call, which is about to be made."""

    def __init__(self, reach: Reach, inputs: Sequence[Any]) -> None:
        reached = frozenset[int]().union(*reach.values())
        self._reach, self._places = reach, {i: [_place_of(inputs[i])] for i in reached}  # now, as a write moves them

    def copied(self, positions: Sequence[int], inputs: Sequence[Any]) -> None:
        """The call gets copies of these."""
        for i in self._places.keys() & positions:
            self._places[i].append(_place_of(inputs[i]))

    def watch(self, node: Any, sources: Sources) -> None:
        self._behind = {result: self._reach.get(source.number) for result, source in sources.items()}
        self._edges = node.next_functions
        node.register_hook(self._after_backward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_backward(self, gradients: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...] | None:
        behind = [self._behind.get(result) for result, g in enumerate(incoming) if g is not None]
        if None in behind or len(behind) == len(self._behind):
            return None
        used = [place for own in behind for i in own or () for place in self._places[i]]
        unused = {place for own in self._places.values() for place in own}.difference(used)
        return tuple(None if _place_at(*e) in unused else g for g, e in zip(gradients, self._edges, strict=True))


def _place_of(t: Tensor) -> Any:
    """Where its gradient goes. Autograd's node for a leaf keeps it alive, and would take microseconds to look up."""
    return id(t) if t.is_leaf else (t.grad_fn, t.output_nr)


def _place_at(node: Any, result: int) -> Any:
    return id(node.variable) if type(node).__name__ == "AccumulateGrad" else (node, result)
