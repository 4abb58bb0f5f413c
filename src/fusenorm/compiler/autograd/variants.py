"""A graph that has a backward. Each block runs the variant that was compiled for the gradients that it last got."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...runtime.layout import Memory, allocate, layout_of
from ...sites.memory import has_storage
from ..checking.trial import Graph
from ..tracing.checkpoints import Visit, running_region
from ..tracing.gate import RunPython
from .layouts import Layouts
from .uses import Uses
from .watching import watched

_MOST_VARIANTS = 8
_TOO_MANY = f"its gradients have come in more than {_MOST_VARIANTS} layouts"


class Variants:
    def __init__(
        self, inputs: Sequence[Any], uses: Uses, usual: Graph, compile: Callable[[Layouts, Sequence[Any]], Graph]
    ) -> None:
        self._uses, self._compile = uses, compile
        self._kinds = {i: (t.dtype, t.device) for i, t in enumerate(inputs) if has_storage(t)}
        self._plain = [i for i in self._kinds if type(inputs[i]) is Tensor]
        self._variants: dict[Layouts, Graph] = {(): usual}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if (region := running_region()) and region.recomputation is not None:
            visit = region.path[-1]
            return self._variants[visit.layouts](*(self._as_before(visit, inputs) if visit.has_changed else inputs))
        use = self._uses.of(inputs)
        if use.layouts not in self._variants and len(self._variants) > _MOST_VARIANTS:
            use.reason = use.reason or _TOO_MANY
        if (layouts := () if use.reason else use.layouts) not in self._variants:
            self._variants[layouts] = self._compile(layouts, inputs)
        try:
            outputs = self._variants[layouts](*inputs)
        except RunPython as request:
            if not use.reason:
                watcher, read = self._uses.watcher(inputs, is_fit=False), self._uses.only_read(inputs)
                request.handler = functools.partial(watched, watcher, read, request.handler)
            raise
        if region:
            visit = region.path[-1]
            visit.layouts, visit.inputs = layouts, {i: layout_of(inputs[i]) for i in self._plain}
        return outputs

    def _as_before(self, visit: Visit, inputs: Sequence[Any]) -> list[Any]:
        """The guards have failed. An offloader, for one, gives a checkpoint its inputs back with other strides."""
        for i, (dtype, device) in self._kinds.items():
            if (t := inputs[i]).dtype != dtype or t.device != device:
                raise RuntimeError(
                    f"fusenorm: a checkpoint's recomputation has a tensor of shape {tuple(t.shape)} as {t.dtype} on "
                    f"{t.device}, which its forward had as {dtype} on {device}"
                )
        return [_laid_out(x, visit.inputs[i]) if i in visit.inputs else x for i, x in enumerate(inputs)]


def _laid_out(t: Tensor, memory: Memory) -> Tensor:
    if t.shape != memory.shape or layout_of(t) == memory:  # the code itself refuses another shape
        return t
    copy, once = allocate(memory, t.device), tuple(slice(None if stride else 1) for stride in memory.strides)
    copy[once] = t.detach()[once]
    return copy.requires_grad_(t.requires_grad)
