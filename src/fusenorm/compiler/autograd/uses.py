"""What each block's backward has been seen to do.

A forward cannot know that, and some backwards need eager's own nodes. So a block runs its stock code until one has been
watched, and for good once it has had one of those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.edges import is_differentiable
from ...runtime import waiting
from ...runtime.cache import remember
from ...runtime.device import capturing
from ...runtime.private import checkpointing, is_batched, is_offloading
from ...sites.buckets import ddp_records_an_order
from ...sites.pacing import running
from ..tracing.graphs import Effects
from .layouts import Layouts
from .user_hooks import HookPlaces, has_a_hooked_leaf
from .wiring import WRITTEN_AGAIN, Wiring

UNWATCHED = "its stock code runs until a backward through it has been seen"
OVERWRITTEN = "an input of its is written to ahead of a backward, which may need to run it again"
UPDATED = "a weight of its is written to ahead of a backward, which need not read that weight in eager"
_AGAIN = "its gradient is differentiated again, which adds to the gradients of the tensors inside it"
_BATCHED = "it is given batched or sparse gradients"
_CAST_LEAF = "it is given a leaf that autocast casts once for all readers, whose gradients are then added in 16 bits"
_OFFLOADED = (
    "it runs under saved_tensors_hooks, where its inputs cannot be kept for a backward that needs eager's nodes"
)
_CAPTURED = "it draws random numbers inside a CUDA graph capture, so it could not run again with the same ones"
HOOKED = "the gradient of one of its weights or results has a hook, which eager calls before the others are complete"
_BUCKETS = "DDP lays out its buckets in the order of this step's gradients"
_PARTLY_READ = "only some of its results depend on one of its inputs, which a backward of the others must not visit"
_MOST_CHANGES = 7
_CHANGING = "the layout of its gradient keeps changing"


class Use:
    """Of one block."""

    def __init__(self) -> None:
        self.is_watched, self.reason = False, ""  # for running its stock code for good
        self.layouts: Layouts = ()
        self.turn = 0  # of the weight whose node the next step searches for hooks
        self._changes = 0

    def got(self, layouts: Layouts) -> None:
        """Each change costs a `rerun`, so a block that is called in several places may be better off stock."""
        self._changes, self.layouts = self._changes + (layouts != self.layouts), layouts
        if self._changes > _MOST_CHANGES:
            self.reason = self.reason or _CHANGING

    def why_stock(self) -> str:
        if not self.is_watched:
            waiting.note(waiting.AGAIN)
        return self.reason if self.is_watched else UNWATCHED


class Watcher:
    """Of one call, whether it ran compiled or not."""

    def __init__(self, use: Use, trained: Sequence[Tensor] = (), has_hooks: bool = False) -> None:
        """`has_hooks` is about those weights. Hooks that a forward can see keep only that call stock."""
        self.use, self._turn = use, use.turn
        self._trained, self._unhooked = trained, () if has_hooks else trained
        self._places: HookPlaces | None = None

    def look_for_hooks(self, results: Sequence[Tensor]) -> None:
        """Once the call has run. To search every weight's node would slow each step, so later ones take turns."""
        weights = self._trained
        if weights and self.use.is_watched:
            weights = [weights[self._turn % len(weights)]]
        self._places = HookPlaces(weights, results)

    def finds_hooks(self) -> bool:
        """In the call's backward, those that its forward could not see."""
        self.use.turn = self._turn + 1
        if is_found := has_a_hooked_leaf(self._unhooked) or (self._places is not None and self._places.have_hooks()):
            self.use.reason = HOOKED
        return is_found

    def saw(self, incoming: Sequence[Tensor | None]) -> bool:
        """Whether a compiled backward can take these gradients."""
        use, use.is_watched = self.use, True
        if torch.is_grad_enabled():
            use.reason = _AGAIN
        elif not all(g is None or is_plain_gradient(g) for g in incoming):
            use.reason = _BATCHED
        else:
            return True
        return False


def is_plain_gradient(g: Tensor) -> bool:
    return g.layout == torch.strided and not is_batched(g)


class Uses:
    """Of the blocks that share a graph. They are told apart by a weight.

    A block has another use where other inputs of its model need a gradient. That is how a gradient penalty starts.
    """

    def __init__(self, inputs: Sequence[Any], wiring: Wiring, effects: Effects) -> None:
        self._weight = next((i for i, t in enumerate(inputs) if isinstance(t, nn.Parameter)), None)
        self._differentiable = [i for i, t in enumerate(inputs) if is_differentiable(t)]
        self._trained = [i for i in self._differentiable if isinstance(inputs[i], nn.Parameter)]
        self._wiring, self._effects, self._uses = wiring, effects, dict[Any, Use]()

    def of(self, inputs: Sequence[Any]) -> Use:
        key = 0 if self._weight is None else id(inputs[self._weight]), running.inputs
        return self._uses.get(key) or remember(self._uses, key, Use())

    def unfit(self, inputs: Sequence[Any]) -> str:
        """Why the code is not for this call, if it is not. Dynamo guards on none of this."""
        if is_offloading():
            return _OFFLOADED
        if any(map(capturing, self._effects.drawn_on)):
            return _CAPTURED
        if has_a_hooked_leaf([inputs[i] for i in self._differentiable]):
            return HOOKED
        if ddp_records_an_order(inputs):
            return _BUCKETS
        if self._effects.written and checkpointing():
            return WRITTEN_AGAIN
        if not all([inputs[i].is_leaf for i in self._wiring.partly_read]):
            return _PARTLY_READ
        return _CAST_LEAF if any(inputs[i].is_leaf for i in self._wiring.cast_others) else ""

    def only_read(self, inputs: Sequence[Any]) -> list[Any]:
        return [x for i, x in enumerate(inputs) if i not in self._effects.written]

    def why_stock(self, inputs: Sequence[Any]) -> str:
        return self.of(inputs).why_stock()

    def watcher(self, inputs: Sequence[Any], is_fit: bool) -> Watcher:
        """A fit call has no hooks on its weights."""
        weights = [inputs[i] for i in self._trained]
        return Watcher(self.of(inputs), weights, not is_fit and has_a_hooked_leaf(weights))
