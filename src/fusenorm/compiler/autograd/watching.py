"""Watching the backward of a call that ran its stock code, for what a compiled one could not do."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...eager.equality import same_bits
from ...runtime.private import checkpointing, is_offloading, version_of
from ..checking.stock import tensors_in
from ..tracing.gate import Handler, Python
from .edges import nodes_behind
from .layouts import layout_of, usual_layout
from .uses import CAST_ONCE, Use, Watcher, is_plain_gradient

_NO_RERUN = "its inputs are offloaded or overwritten, and a result gets no gradient, or one in another layout"
_UPDATED = "a weight of its is written to ahead of a backward, which need not read that weight in eager"

Gradients = Sequence[Tensor | None]


def watched(watcher: Watcher, inputs: Sequence[Any], handler: Handler, python: Python, arguments: Any) -> Any:
    """A `Handler`, once it is given its first three arguments. Results that are freed unused count as watched too."""
    is_first = not watcher.use.is_watched
    earlier = {t.grad_fn for t in tensors_in(arguments).values()} if is_first and watcher.cached else None
    hook = _Hook(watcher, inputs if is_first else ())
    result = handler(python, arguments)
    weakref.finalize(hook, setattr, watcher.use, "is_watched", True).atexit = False
    results = [y for y in tensors_in(result).values() if y.grad_fn is not None]
    for y in results:
        hook.attach(y)
    if earlier is not None:
        _watch_casts(watcher, nodes_behind(results, earlier))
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


def _watch_casts(watcher: Watcher, nodes: set[Any]) -> None:
    """Autocast's cast of a weight gets more than the terms of these nodes if other code has read it too."""
    casts = [node for node in nodes if node.name() == "ToCopyBackward0"]
    cached = {cast for cast in casts if id(getattr(cast.next_functions[0][0], "variable", None)) in watcher.cached}
    terms = defaultdict[Any, list[Tensor]](list)
    for node in nodes:
        if own := {i: terms[cast] for i, (cast, _) in enumerate(node.next_functions) if cast in cached}:
            node.register_hook(functools.partial(_note, own))
    for cast in cached:
        # The cast may outlive this call in autocast's cache, so its hook goes once it has run.
        handles: list[Any] = []
        handles.append(cast.register_prehook(functools.partial(_compare, watcher.use, terms[cast], handles)))


def _note(terms: dict[int, list[Tensor]], gradients: Gradients, _: Gradients) -> None:
    for i, own in terms.items():
        if (g := gradients[i]) is not None and is_plain_gradient(g):
            own.append(g.detach())


def _compare(use: Use, terms: list[Tensor], handles: list[Any], incoming: Gradients) -> None:
    if (
        terms
        and (whole := incoming[0]) is not None
        and not same_bits(functools.reduce(torch.add, terms), whole.detach())
    ):
        use.reason = use.reason or CAST_ONCE
    terms.clear()
    handles.pop().remove()
