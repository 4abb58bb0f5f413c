"""Watching the backward of a call that ran its stock code, for what a compiled one could not do."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.edges import Gradients
from ...eager.equality import checksum, same_bits
from ...runtime.device import capturing
from ...runtime.private import checkpointing, version_of
from ...sites.memory import has_storage
from ..checking.stock import tensors_in
from ..tracing.gate import Handler, Python
from .uses import OVERWRITTEN, UPDATED, Watcher


def watched(watcher: Watcher, inputs: Sequence[Any], handler: Handler, python: Python, arguments: Any) -> Any:
    """A `Handler`, once it is given its first three arguments. Results that are freed unused count as watched too."""
    hook = _Hook(watcher, () if watcher.use.is_watched else inputs)
    result = handler(python, arguments)
    weakref.finalize(hook, setattr, watcher.use, "is_watched", True).atexit = False
    hook.watch([y for y in tensors_in(result).values() if y.grad_fn is not None])
    return result


class _Hook:
    """A compiled call serves an unusual backward by a `rerun`. So a block whose inputs do not last stays stock."""

    def __init__(self, watcher: Watcher, inputs: Sequence[Any]) -> None:
        self._watcher = watcher
        own = [t for t in inputs if isinstance(t, Tensor) and not t.is_inference()]
        self._weights = [(t, version_of(t), _sum_of(t)) for t in own if isinstance(t, nn.Parameter)]
        activations = [] if checkpointing() else [t for t in own if type(t) is Tensor]
        self._activations = [(t.detach(), version_of(t)) for t in activations]

    def watch(self, results: Sequence[Any]) -> None:
        self._watcher.look_for_hooks(results)
        for y in results:
            y.grad_fn.register_prehook(self._show)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _show(self, incoming: Gradients) -> None:
        use, activations, self._activations = self._watcher.use, self._activations, []
        self._watcher.finds_hooks()
        self._watcher.saw(incoming)
        if any(version_of(t) != version or _differs(_sum_of(t), before) for t, version, before in self._weights):
            use.reason = UPDATED
        elif any(version_of(t) != version for t, version in activations):
            use.reason = use.reason or OVERWRITTEN


def _sum_of(weight: Tensor) -> Tensor | None:
    """None for a quantised weight, for a sharded one while it is freed, and in a capture, which cannot read a value."""
    is_trainable = weight.is_floating_point() and weight.itemsize > 1
    return checksum(weight) if is_trainable and has_storage(weight) and not capturing(weight.device) else None


def _differs(now: Tensor | None, before: Tensor | None) -> bool:
    return now is not None and before is not None and now.device == before.device and not same_bits(now, before)
