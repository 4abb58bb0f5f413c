"""A graph that has a backward. Each block runs the variant that was compiled for the gradients that it last got."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..checking import checkpoints
from ..checking.trial import Graph
from ..tracing.gate import RunPython
from .layouts import Layouts
from .uses import Uses
from .watching import watched

_MOST_VARIANTS = 8
_TOO_MANY = f"its gradients have come in more than {_MOST_VARIANTS} layouts"


class Variants:
    def __init__(self, uses: Uses, usual: Graph, compile: Callable[[Layouts, Sequence[Any]], Graph]) -> None:
        self._uses, self._compile = uses, compile
        self._variants: dict[Layouts, Graph] = {(): usual}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        use = self._uses.of(inputs)
        if (layouts := checkpoints.forwards_choice()) is None:
            if use.layouts not in self._variants and len(self._variants) > _MOST_VARIANTS:
                use.reason = use.reason or _TOO_MANY
            checkpoints.note_choice(layouts := () if use.reason else use.layouts)
        if layouts not in self._variants:
            self._variants[layouts] = self._compile(layouts, inputs)
        try:
            return self._variants[layouts](*inputs)
        except RunPython as request:
            if not use.reason and not checkpoints.is_recomputing():
                watcher, read = self._uses.watcher(inputs, is_fit=False), self._uses.only_read(inputs)
                request.handler = functools.partial(watched, watcher, read, request.handler)
            raise
