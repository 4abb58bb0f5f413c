"""Calling blocks through Dynamo. Those of one class whose weights have the same shapes share their compiled code."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..patching.rewrite import run_stock
from ..patching.slots import is_plain
from ..runtime.private import switched_off
from ..runtime.trace import Call, record
from . import dynamo
from .backend import Backend, Outcome

_GRAPHS_PER_LAYER = 4  # a prompt and a new token, each at its first length and then at any
_UNWATCHED = nn.Identity()  # only a global hook can watch it
_numbers = itertools.count()


class CompiledBlocks:
    def __init__(self, backend: Backend) -> None:
        self.backend, self._limit, self._at_limit = backend, dynamo.recompile_limit(), False
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def add(self, block: nn.Module) -> None:
        """A layer that finds its cache by its own number needs graphs of its own. Inductor's work is still shared."""
        if any(isinstance(vars(module).get("layer_idx"), int) for module in block.modules()):
            self._limit += _GRAPHS_PER_LAYER

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reason := switched_off() or (not is_plain(_UNWATCHED) and "a hook watches every module"):
            return run_stock(block, reason, *args, **kwargs)
        forward = type(block).forward
        if (compiled := self._compiled.get(forward)) is None:
            compiled = self._compiled[forward] = torch.compile(self._entry(forward), backend=self.backend)
        with dynamo.tracing_a_block(self._limit, self.backend.strict):
            return compiled(block, *args, **kwargs)

    def _entry(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Dynamo keeps graphs, their limit and what it has learnt of sizes for each code object, so this makes one."""
        not_traced = torch.compiler.disable(self._not_traced)

        def entry(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                not_traced()
            return forward(block, *args, **kwargs)

        code = entry.__code__.replace(co_name=f"{self.backend.name}_{next(_numbers)}")
        return FunctionType(code, globals(), code.co_name, None, entry.__closure__)

    def _not_traced(self) -> None:
        reason = "Dynamo has not traced it"
        if len(self.backend.outcomes) >= self._limit:
            reason = f"Dynamo has reached its limit of {self._limit} graphs, which is its recompile_limit setting"
            if not self._at_limit:
                self.backend.give_up(outcome := Outcome(f"each new kind of call of {self.backend.name}"), reason)
                self.backend.outcomes.append(outcome)
                self._at_limit = True
        record(Call(self.backend.name, "torch", reason))
