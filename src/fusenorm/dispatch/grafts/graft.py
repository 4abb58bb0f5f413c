"""Running a fused node's call again, eagerly, for the terms of its inputs' gradients."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.private import backward_retains_graph
from ..autograd import grad_dtype_of, new_leaf
from ..edges import Edge, edge_of, nodes_behind
from . import order, steering

_UNSTEERED = "in this one step, a second derivative may differ in its last bits: a running backward has its nodes too"


def eager_terms(
    fused: Any, function: Callable[..., dict[int, Tensor]], inputs: Sequence[Any], edges: Mapping[int, Edge],
    room: Mapping[int, int], incoming: Mapping[int, Tensor],
) -> dict[int, list[Tensor]]:  # fmt: skip
    """For the node's backward to return at once. Under `create_graph`, the run stays as its graft.

    `function(*inputs)` gives the node's results by their numbers, as `incoming` has their gradients. `room` has how
    many terms the node can return for each input that has a gradient, and `edges` has its edge to that input.
    """
    again, wanted = torch.is_grad_enabled(), {i: inputs[i] for i in room}
    if not (again and (graft := fused.metadata.get(steering.GRAFT))):  # a hook's backward may have made it meanwhile
        with torch.enable_grad():
            own = {i: _as_input(t, edges[i]) if again else new_leaf(t, grad_dtype_of(t)) for i, t in wanted.items()}
            results = function(*map(own.get, range(len(inputs)), inputs))
        graft = steering.Graft(own, {i: y for i, y in results.items() if y.requires_grad})
    own, results = graft
    positions = {edge_of(t): i for i, t in own.items()}
    nodes = nodes_behind(results.values(), ends={node for node, _ in positions})
    given = {i: g for i, g in incoming.items() if i in results}
    terms = _Terms(positions, room, {edge_of(results[i]): g for i, g in given.items()})
    with steering.steered_by(None), contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.register_hook(functools.partial(terms.take, node)))
        if given:
            torch.autograd.grad(
                [results[i] for i in given], [*own.values()], [*given.values()], create_graph=again, allow_unused=True
            )
    if again:
        fused.metadata[steering.GRAFT] = graft
        order.place_with(fused, nodes)
        terms.place_their_additions()
        steering.steer_backwards({node for node, _ in positions})
    return {i: [term for term, _ in each] for i, each in terms.found.items()}


def _as_input(t: Tensor, target: Edge) -> Tensor:
    """Its entry waits for all of the target's terms, since a cast that a checkpoint made anew does not lead there."""
    own = _entered(t, target)
    order.place_just_ahead_of(target[0], own.grad_fn)
    return own


class _Terms:
    """Takes the terms of the inputs' gradients from a backward, before it adds them."""

    def __init__(self, positions: Mapping[Edge, int], room: Mapping[int, int], roots: Mapping[Edge, Tensor]) -> None:
        self._positions, self._room, self._additions = positions, room, order.Additions(roots)
        self.found = {i: list[tuple[Tensor, order.Place]]() for i in room}  # each with its addition's place in eager

    def take(self, node: Any, terms: Sequence[Any], _: Any) -> tuple[Any, ...]:
        positions = [*map(self._positions.get, node.next_functions)]
        left = tuple(term if i is None else None for i, term in zip(positions, terms, strict=True))
        for i, term, place in zip(positions, terms, self._additions.places(node, left), strict=True):
            if i is not None and term is not None and self._room[i]:
                own = self.found[i]
                own.append((own.pop()[0] + term if len(own) == self._room[i] else term, place))
        return left

    def place_their_additions(self) -> None:
        """A term may be a tensor that others add too. So it gets an entry, by which its own addition is known."""
        places = {}
        for own in self.found.values():
            for n, (term, place) in enumerate(own):
                if term.requires_grad:
                    term = _entered(term, edge_of(term))
                    own[n], places[term.grad_fn] = (term, place), place
        order.place_additions(places)


def _entered(t: Tensor, target: Edge) -> Tensor:
    """The tensor behind an entry. Any node between that and the target only passes its gradient on."""
    entry: Any = (result := _enter(t)).grad_fn
    entry.metadata[steering.TARGET] = target[0].metadata.get(steering.TARGET, target)  # behind any other entry
    order.place_first(entry)
    if (edge := entry.next_functions[0]) != target:
        order.place_first(edge[0])
    return result


class _Entry(torch.autograd.Function):
    """An input as a graft reads it. The first derivative ends here, even if one input was computed from another."""

    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return t.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None) -> Any:
        if not backward_retains_graph():
            steering.note_freed(ctx)
        if steered := steering.running.steering:
            return steering.added(incoming, steered.emitted(ctx))
        warnings.warn(f"fusenorm: {_UNSTEERED}", stacklevel=1)
        return incoming


_enter: Callable[[Tensor], Tensor] = _Entry.apply
