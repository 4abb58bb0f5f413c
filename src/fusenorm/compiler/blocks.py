"""Calling blocks through Dynamo. Those of one class whose weights have the same shapes share their compiled code."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..patching.rewrite import run_stock
from ..patching.slots import is_plain, watches_a_part
from ..runtime.private import running_transform, switched_off
from ..runtime.trace import Call, record
from . import dynamo
from .backend import Backend, Outcome

_GRAPHS_PER_LAYER = 6  # a prompt into a new cache or a used one, and a token, each at its first length and then at any
_UNWATCHED = nn.Identity()  # only a global hook can watch it
_numbers = itertools.count()


class CompiledBlocks:
    def __init__(self, backend: Backend) -> None:
        self.backend, self._limit = backend, dynamo.recompile_limit()
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._codes: list[CodeType] = []
        weakref.finalize(self, _release, backend, self._codes).atexit = False

    def add(self, block: nn.Module) -> None:
        """A layer that finds its cache by its own number needs graphs of its own. Inductor's work is still shared."""
        if any(isinstance(vars(module).get("layer_idx"), int) for module in block.modules()):
            self._limit += _GRAPHS_PER_LAYER

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reason := switched_off() or running_transform() or _obstacle(block, (*args, *kwargs.values())):
            return run_stock(block, reason, *args, **kwargs)
        forward, calls = type(block).forward, self.backend.calls
        if (compiled := self._compiled.get(forward)) is None:
            self._codes.append((entry := _entry(forward, self.backend.name)).__code__)
            compiled = torch.compile(entry, backend=self.backend)
            compiled = self._compiled[forward] = dynamo.block_caller(compiled, self._limit, self.backend.strict)
        result = compiled(block, *args, **kwargs)
        if self.backend.calls == calls:
            self._ran_no_graph()
        return result

    def _ran_no_graph(self) -> None:
        """Warn once, unless the back end has said why already."""
        outcomes, name, reason = self.backend.outcomes, self.backend.name, "Dynamo could not trace it"
        if len(outcomes) >= self._limit:
            reason = f"Dynamo has reached its limit of {self._limit} graphs, which is its recompile_limit setting"
        elif outcomes and outcomes[-1].state == "eager":
            reason = outcomes[-1].reason
        if all(outcome.reason != reason for outcome in outcomes):
            self.backend.give_up(outcome := Outcome(f"a kind of call of {name}"), reason)
            outcomes.append(outcome)
        record(Call(name, "torch", reason))


def _obstacle(block: nn.Module, arguments: Iterable[Any]) -> str | None:
    if torch.compiler.is_exporting():
        return "it is being exported"
    if not is_plain(_UNWATCHED):
        return "a hook watches every module"
    if any(isinstance(t, Tensor) and t.is_nested for t in arguments):
        return "it was given a nested tensor"
    if torch.is_grad_enabled() and watches_a_part(block):
        return "a hook inside it may want the gradient of a tensor, which a compiled backward does not pass through"
    return None


def _entry(forward: Callable[..., Any], name: str) -> FunctionType:
    """Dynamo keeps graphs, their limit and what it has learnt of sizes for each code object, so this makes one."""

    def entry(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(block, *args, **kwargs)

    code = entry.__code__.replace(co_name=f"{name}_{next(_numbers)}")
    return FunctionType(code, globals(), code.co_name, None, entry.__closure__)


def _release(backend: Backend, codes: list[CodeType]) -> None:
    backend.release()
    for code in codes:
        dynamo.forget(code)
