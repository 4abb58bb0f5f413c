"""What each block's backward has been seen to do.

A forward cannot know that, and some backwards need eager's own nodes. So a block runs its stock code until one has been
watched, and for good once it has had one of those.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import waiting
from ...runtime.cache import remember
from ...runtime.private import backward_number, is_batched, is_offloading, version_of
from ..checking.stock import tensors_in
from ..tracing.gate import Handler, Python
from .layouts import Layouts, layout_of, usual_layout
from .wiring import Wiring

UNWATCHED = "its stock code runs until a backward through it has been seen"
_AGAIN = "its gradient is differentiated again, which adds to the gradients of the tensors inside it"
_BATCHED = "it is given batched or sparse gradients"
_NO_RERUN = "its gradient is not laid out as its result is, and its inputs are offloaded or overwritten"
_OTHER_LEAVES = "autocast casts a leaf only once, and it was compiled with other leaves among its inputs"
_CAST_ONCE = "one backward goes through two calls that share a weight, which autocast may have cast once for both"


class Use:
    """Of one block."""

    def __init__(self) -> None:
        self.is_watched, self.reason = False, ""  # for running its stock code for good
        self.layouts: Layouts = ()

    def why_stock(self) -> str:
        if not self.is_watched:
            waiting.note(waiting.AGAIN)
        return self.reason if self.is_watched else UNWATCHED


class _Latest:
    """The backward that is running, and the call through which it first reached each weight that autocast caches."""

    backward, calls = -1, dict[int, "Watcher"]()


class Watcher:
    """Of one call, whether it ran compiled or not."""

    def __init__(self, use: Use, cached: Sequence[int]) -> None:
        self.use, self._cached = use, cached  # the ids of the weights that autocast may have cast for another call

    def saw(self, incoming: Sequence[Tensor | None]) -> bool:
        """Whether a compiled backward can take these gradients."""
        use, use.is_watched = self.use, True
        if self._cached:
            if _Latest.backward != (number := backward_number()):
                _Latest.backward, _Latest.calls = number, {}
            for other in {_Latest.calls.setdefault(weight, self) for weight in self._cached} - {self}:
                use.reason = other.use.reason = _CAST_ONCE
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
    """Of the blocks that share a graph. They are told apart by a weight."""

    def __init__(self, inputs: Sequence[Any], wiring: Wiring) -> None:
        self._weight = next((i for i, t in enumerate(inputs) if isinstance(t, nn.Parameter)), None)
        self._wiring, self._uses = wiring, dict[int, Use]()

    def of(self, inputs: Sequence[Any]) -> Use:
        key = 0 if self._weight is None else id(inputs[self._weight])
        return self._uses.get(key) or remember(self._uses, key, Use())

    def unfit(self, inputs: Sequence[Any]) -> str:
        """Why the code is not for these inputs, if it is not. Dynamo does not tell a leaf from another tensor."""
        return _OTHER_LEAVES if any(inputs[i].is_leaf != was for i, was in self._wiring.leaves.items()) else ""

    def why_stock(self, inputs: Sequence[Any]) -> str:
        return self.of(inputs).why_stock()

    def watcher(self, inputs: Sequence[Any]) -> Watcher:
        return Watcher(self.of(inputs), [id(inputs[i]) for i in self._wiring.cached if inputs[i].is_leaf])


def watched(watcher: Watcher, inputs: Sequence[Any], handler: Handler, python: Python, arguments: Any) -> Any:
    """A `Handler`, once it is given its first three arguments. Results that are freed unused count as watched too."""
    result = handler(python, arguments)
    hook = _Hook(watcher, inputs)
    weakref.finalize(hook, setattr, watcher.use, "is_watched", True).atexit = False
    for y in tensors_in(result).values():
        if y.grad_fn is not None:
            y.grad_fn.register_prehook(functools.partial(hook.show, y.output_nr, y.stride()))
    return result


class _Hook:
    """On the results of a call of the stock code."""

    def __init__(self, watcher: Watcher, inputs: Sequence[Any]) -> None:
        self._watcher, self._has_no_rerun = watcher, is_offloading()
        own = [t for t in inputs if type(t) is Tensor and not t.is_inference() and not watcher.use.is_watched]
        self._inputs = [(t.detach(), version_of(t)) for t in own]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def show(self, number: int, strides: Sequence[int], incoming: Sequence[Tensor | None]) -> None:
        """Compiled code learns of another layout by a `rerun`, so it must not meet one where that would fail."""
        inputs, self._inputs = self._inputs, []
        self._has_no_rerun |= any(version_of(t) != version for t, version in inputs)
        g = incoming[number] if self._watcher.saw(incoming) and self._has_no_rerun else None
        if g is not None and layout_of(g.shape, g.stride()) != usual_layout(g.shape, strides):
            self._watcher.use.reason = _NO_RERUN
