"""A graph that has a backward. Each block runs the variant that was compiled for the gradients that it last got."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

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
        self._kinds = {i: (t.dtype, t.device) for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        self._variants: dict[Layouts, Graph] = {(): usual}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if (region := running_region()) and region.recomputation is not None:
            return self._again(region.path[-1], inputs)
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
            region.path[-1].layouts = layouts
        return outputs

    def _again(self, visit: Visit, inputs: Sequence[Any]) -> Sequence[Any]:
        """Where the guards fail, the code itself checks only sizes and strides."""
        for i, kind in self._kinds.items() if visit.has_changed else ():
            if isinstance(t := inputs[i], Tensor) and (t.dtype, t.device) != kind:
                raise RuntimeError(
                    f"fusenorm: a checkpoint's recomputation has a tensor of shape {tuple(t.shape)} as {t.dtype} on "
                    f"{t.device}, which its forward had as {kind[0]} on {kind[1]}"
                )
        return self._variants[visit.layouts](*inputs)
