"""Watching the backward of a call that ran its stock code, for what a compiled one could not do."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.private import checkpointing, is_offloading, version_of
from ..checking.stock import tensors_in
from ..tracing.gate import Handler, Python
from .layouts import layout_of, usual_layout
from .uses import Watcher

_NO_RERUN = "its inputs are offloaded or overwritten, and a result gets no gradient, or one in another layout"
_UPDATED = "a weight of its is written to ahead of a backward, which need not read that weight in eager"

Gradients = Sequence[Tensor | None]


def watched(watcher: Watcher, inputs: Sequence[Any], handler: Handler, python: Python, arguments: Any) -> Any:
    """A `Handler`, once it is given its first three arguments. Results that are freed unused count as watched too."""
    hook = _Hook(watcher, () if watcher.use.is_watched else inputs)
    result = handler(python, arguments)
    weakref.finalize(hook, setattr, watcher.use, "is_watched", True).atexit = False
    for y in tensors_in(result).values():
        if y.grad_fn is not None:
            hook.attach(y)
    return result


class _Hook:
    """A compiled call learns of an unusual gradient by a `rerun`. So it must not get one where that would fail."""

    def __init__(self, watcher: Watcher, inputs: Sequence[Any]) -> None:
        self._watcher, self._has_no_rerun = watcher, is_offloading()
        own = [t for t in inputs if isinstance(t, Tensor) and not t.is_inference()]
        self._weights = [(t, version_of(t)) for t in own if isinstance(t, nn.Parameter)]
        activations = [] if checkpointing() else [t for t in own if type(t) is Tensor]
        self._activations = [(t.detach(), version_of(t)) for t in activations]
        self._unusual: set[object] = set()  # the results that have not yet had a gradient in their own layout

    def attach(self, y: Tensor) -> None:
        assert y.grad_fn
        self._unusual.add(token := object())
        y.grad_fn.register_prehook(functools.partial(self._show, token, y.output_nr, y.stride()))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _show(self, token: object, number: int, strides: Sequence[int], incoming: Gradients) -> None:
        use, activations, self._activations = self._watcher.use, self._activations, []
        self._has_no_rerun |= any(version_of(t) != version for t, version in activations)
        g = incoming[number] if self._watcher.saw(incoming) else None
        if g is not None and layout_of(g.shape, g.stride()) == usual_layout(g.shape, strides):
            self._unusual.discard(token)
        if any(version_of(t) != version for t, version in self._weights):
            use.reason = _UPDATED
        elif self._has_no_rerun and use.reason in ("", _NO_RERUN):
            use.reason = _NO_RERUN if self._unusual else ""
