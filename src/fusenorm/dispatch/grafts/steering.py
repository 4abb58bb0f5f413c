"""A backward that runs each graft in the place of its fused node, with every sum in eager's order.

Terms that eager adds at one edge may here arrive at two: a graft's own, and the real one that it stands for. So they
are held back and added by hooks, and the last entry that reads the edge, its emitter, hands on their sum.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from ...runtime.private import backward_number, backward_retains_graph
from ..edges import Edge, Gradients, edges_of
from . import engine
from .numbering import numbering
from .order import Additions, eager_order, is_displaced, place_at, place_first

# The keys in a node's metadata.
GRAFT = "fusenorm.graft"  # of a fused node
TARGET = "fusenorm.target"  # of an entry: the real edge that it stands for
_SIBLINGS = "fusenorm.siblings"  # of an entry: all those of its graft

MOST_IN_VAIN = 32
_unfreed = WeakSet[Any]()  # the entries of each graft that no backward has freed


class Graft(NamedTuple):
    inputs: dict[int, Tensor]  # those with a gradient, behind its entries
    results: dict[int, Tensor]  # by the numbers of the fused node's


class _Running(threading.local):
    """Of this thread's innermost backward. A hook may start another, through the same nodes."""

    steering: Steering | None = None
    started_in: int | None = None  # the number of the backward that was running then, or -1


running = _Running()


@contextlib.contextmanager
def steered_by(steering: Steering | None) -> Iterator[None]:
    """For the backward that is started within. That is final, even if other code's wrapper passes it to ours again."""
    before = running.steering, running.started_in
    running.steering, running.started_in = steering, backward_number()
    try:
        yield
    finally:
        running.steering, running.started_in = before


def steer_backwards(entries: Set[Any]) -> None:
    """Looking for grafts takes a walk through the graph. So it ends some backwards after the last was freed."""
    global _in_vain
    _in_vain, siblings = 0, WeakSet(entries)
    for entry in entries:
        entry.metadata[_SIBLINGS] = siblings
    _unfreed.update(entries)
    _interception.begin()


def note_freed(entry: Any) -> None:
    _unfreed.difference_update(entry.metadata.get(_SIBLINGS, ()))


def _backward(run: engine.Run, roots: Sequence[Any], gradients: Gradients, *args: Any, **kwargs: Any) -> Any:
    """What `run` gives for these arguments."""
    if running.started_in == backward_number():
        return run(roots, gradients, *args, **kwargs)
    if not (steering := _steering_for(roots, gradients)):
        with steered_by(None):
            return run(roots, gradients, *args, **kwargs)
    handovers = [*steering.handovers.values()]
    call = functools.partial(run, (*roots, *handovers), (*gradients, *map(Tensor.detach, handovers)), *args, **kwargs)
    device = next(g.device for g in (*handovers, *gradients) if g is not None)
    with steering.hooked(edges_of(args[2])):
        return _on_one_thread(device, steered_by(steering)(call))


def _steering_for(roots: Sequence[Any], gradients: Gradients) -> Steering | None:
    global _in_vain
    if _in_vain >= MOST_IN_VAIN:
        return None
    steering = Steering({edge: g for root, g in zip(roots, gradients, strict=True) for edge in edges_of([root])})
    if steering.is_needed():
        _in_vain = 0
        return steering if steering.find_order() else None
    _in_vain += not _unfreed
    if _in_vain >= MOST_IN_VAIN:
        _interception.end()
    return None


_interception, _in_vain = engine.Interception(_backward), 0


def handed_over(fused: Any, incoming: Gradients) -> bool:
    """A fused node asks it first. If so, its graft gets these gradients, and its own results are dropped."""
    if (steering := running.steering) is None or fused not in steering.handovers:
        return False
    steering.incoming[fused] = incoming
    return True


class Steering:
    """Of one backward."""

    def __init__(self, roots: Mapping[Edge, Tensor | None]) -> None:
        self.handovers: dict[Any, Tensor] = {}  # further roots, by fused node
        self.incoming: dict[Any, Gradients] = {}  # by fused node, until its handover runs
        self._following: dict[Any, list[Any]] = {}  # the nodes that wait for each
        self._real: dict[Edge, Edge] = {}  # for each entry's own edge, its target
        self._emitters: dict[Edge, Any] = {}  # by real edge, until they have run
        self._sums: dict[Edge, Tensor] = {}  # by real edge
        self._numbering: list[Any] | None = None
        self._additions, waiting = Additions(roots), [node for node, _ in roots]
        while waiting:
            if (node := waiting.pop()) not in self._following:
                waiting += self._visit(node)

    def is_needed(self) -> bool:
        """For a graft, or for nodes that the backward around this one has renumbered."""
        return any(map(is_displaced, self._following))

    def find_order(self) -> bool:
        """False if eager's would change the order of a backward that is under way."""
        order = eager_order(self._following)
        self._emitters = {node.metadata[TARGET]: node for node in order if TARGET in node.metadata}  # the last entry
        self._numbering = numbering(order)
        return self._numbering is not None

    @contextlib.contextmanager
    def hooked(self, asked_for: Sequence[Edge]) -> Iterator[None]:
        assert self._numbering is not None
        self._let_pass(asked_for)
        with engine.running_in(self._numbering), contextlib.ExitStack() as stack:
            for node in self._following:
                stack.enter_context(node.register_hook(functools.partial(self._after, node)))
            yield

    def emitted(self, entry: Any) -> Tensor | None:
        """The sum for its target, if this one hands it on."""
        if self._emitters.get(edge := entry.metadata[TARGET]) is not entry:
            return None
        del self._emitters[edge]
        return self._sums.pop(edge, None)

    def for_graft(self, fused: Any) -> Gradients:
        incoming, results = self.incoming.pop(fused), fused.metadata[GRAFT].results
        if not backward_retains_graph():
            del fused.metadata[GRAFT]
        return [incoming[i] for i in results]

    def _visit(self, node: Any) -> list[Any]:
        self._following[node] = following = [each for each, _ in node.next_functions if each is not None]
        if TARGET in node.metadata:
            self._real[node, 0] = node.metadata[TARGET]
        if (graft := node.metadata.get(GRAFT)) and graft.results:
            with torch.enable_grad():
                self.handovers[node] = handover = _hand_over(node, *graft.results.values())
            place_first(handover.grad_fn)
            following.append(handover.grad_fn)
        return following

    def _let_pass(self, asked_for: Sequence[Edge]) -> None:
        """The user may hold an entry's result. Its terms arrive there if they are asked for, or have none to meet."""
        edges = Counter([*(edge for node in self._following for edge in node.next_functions), *self._real.values()])
        alone = [own for own, real in self._real.items() if edges[real] == 2 and real in own[0].next_functions]
        for edge in (*asked_for, *alone):
            self._real.pop(edge, None)

    def _after(self, node: Any, terms: Gradients, _: Gradients) -> Gradients:
        if running.steering is not self:
            return terms
        left: list[Tensor | None] = [None] * len(terms) if node in self.handovers else [*terms]
        additions = {}
        for i, own in enumerate(node.next_functions):
            if (edge := self._real.get(own, own)) in self._emitters and (term := left[i]) is not None:
                self._sums[edge] = total = added(self._sums.get(edge), term)
                left[i] = None
                if total is not term and total.grad_fn is not None:
                    additions[i] = total.grad_fn
        places = self._additions.places(node, left)
        for i, addition in additions.items():
            place_at(places[i], addition)
        return tuple(left)


def added(so_far: Any, term: Any) -> Any:
    return term if so_far is None else so_far if term is None else so_far + term


class _Handover(torch.autograd.Function):
    """Its backward gives a graft's results the gradients that the fused node got."""

    @staticmethod
    def forward(ctx: Any, fused: Any, *results: Tensor) -> Tensor:
        ctx.fused = fused
        return results[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        assert running.steering
        return None, *running.steering.for_graft(ctx.fused)


_hand_over: Callable[..., Tensor] = _Handover.apply


def _on_one_thread(device: torch.device, call: Callable[[], Any]) -> Any:
    """With two, a handover could run ahead of its fused node. It is the device's, which numbers any new nodes."""
    found, anchor = [], torch.empty(0, device=device, requires_grad=True)

    def inside(_: Tensor) -> None:
        with torch.autograd.set_multithreading_enabled(False):
            found.append(call())

    anchor.register_hook(inside)
    torch.autograd.grad(anchor, anchor, anchor.detach())
    return found.pop()
