"""Calling blocks through Dynamo. Those of one class whose weights have the same shapes share their compiled code."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.selfcheck import verdicts_of
from ..recognition.blocks import is_cache, numbers_its_cache
from ..runtime import waiting
from ..runtime.private import running_transform, switched_off, under_dispatch_mode
from ..runtime.trace import Call, Tally, counted_in, record, record_fallback
from ..sites.choosing import NOT_READY, wants_gradient
from ..sites.outcomes import Cause
from ..sites.slots import checkpoints_itself, inside_its_checkpoint, is_plain
from ..sites.way import STOCK, Declined, inner_sites
from .backend import Backend, obstacle_inside
from .parallel_build import devices_among, usual_checks
from .tracing import scope
from .tracing.checkpoints import STOCK_FORWARD, Visit, running_region

_GRAPHS_PER_LAYER = 6  # a prompt into a new cache or a used one, and a token, each at its first length and then at any
_UNWATCHED = nn.Identity()  # only a global hook can watch it
_MOST_RETRACES = 8
# In an order in which none brings in much more than its share.
_INDUCTOR = (
    "codegen.common", "codecache", "ir", "decomposition", "scheduler", "codegen.triton", "select_algorithm",
    "codegen.cpp", "lowering", "compile_fx",
)  # fmt: skip
_IMPORTS = "networkx", "torch._functorch.aot_autograd", *(f"torch._inductor.{name}" for name in _INDUCTOR)
_numbers = itertools.count()
_first_steps: list[Callable[[], object]] = [
    *(functools.partial(importlib.import_module, name) for name in (*_IMPORTS, f"{__package__}.graph")),
    *scope.FIRST_STEPS,
]


class CompiledBlocks:
    """A `Way`."""

    def __init__(self, backend: Backend, least_limit: int = 0) -> None:
        self.backend, backend.limit = backend, max(scope.recompile_limit(), least_limit)
        self._name = f"{backend.name}_{next(_numbers)}"
        self._compiled: dict[Any, Callable[..., Any]] = {}
        weakref.finalize(self, _release, backend).atexit = False

    def add(self, block: nn.Module) -> None:
        """A layer that finds its cache by its own number needs graphs of its own. Inductor's work is still shared."""
        if self.backend.limit and any(map(numbers_its_cache, block.modules())):
            self.backend.limit += _GRAPHS_PER_LAYER

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        if checkpoints_itself(block):
            return inside_its_checkpoint(block, args, kwargs, functools.partial(self._or_stock, block, tally))
        return self._call(type(block).forward, block, args, kwargs, tally)

    def _or_stock(self, block: nn.Module, tally: Tally, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(result := self._call(forward, block, args, kwargs, tally)) is not Declined:
            return result
        counted_in(tally, record_fallback, self.backend.name, result.reason)
        return forward(block, *args, **kwargs)

    def _call(self, forward: Any, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        if (region := running_region()) is None:
            return self._ask_dynamo(forward, block, args, kwargs, tally)
        visit = region.enter(id(block))
        try:
            call = self._ask_dynamo if region.recomputation is None else functools.partial(self._again, visit)
            return call(forward, block, args, kwargs, tally)
        finally:
            region.path.pop()

    def _again(self, visit: Visit, forward: Any, block: nn.Module, args: Any, kwargs: Any, tally: Tally) -> Any:
        """A recomputation goes straight to its forward's gate, unless it needs Dynamo for what follows a break."""
        if not visit.inner:
            return Declined(STOCK_FORWARD)
        entry = visit.inner[0]
        is_entry = entry.gate is not None and entry.gate.own.co_name == self._name
        if is_entry and (entry.gate.translation.is_complete or not entry.is_translated):
            call = functools.partial(entry.gate.visit, globals(), (block, args, kwargs), (CellType(forward),), False)
        elif reason := _obstacle(block, ()):
            return Declined(reason)
        else:
            call = functools.partial(self._entry_of(forward), block, *args, **kwargs)
        with _inner_sites_of(block, args, kwargs):
            return counted_in(tally, call)

    def _ask_dynamo(self, forward: Any, block: nn.Module, args: Any, kwargs: Any, tally: Tally) -> Any:
        if reason := switched_off() or running_transform() or _obstacle(block, (*args, *kwargs.values())):
            return Declined(reason)
        is_guarded = self._compiled and not (self.backend.has_met_an_obstacle or self.backend.history.breaks)
        if not is_guarded and (reason := obstacle_inside(block)):
            return Declined(reason)
        if (_first_steps and not _is_warm(args)) or (self.backend.is_behind and not waiting.may_stall()):
            return Declined(NOT_READY)
        if self.backend.retraces >= _MOST_RETRACES:
            self._drop_frames()
        calls, self.backend.is_behind = self.backend.calls, False
        with _inner_sites_of(block, args, kwargs):
            result = counted_in(tally, self._entry_of(forward), block, *args, **kwargs)
        if self.backend.calls == calls:
            counted_in(tally, self._ran_no_graph)
        return result

    def _entry_of(self, forward: Any) -> Callable[..., Any]:
        if (compiled := self._compiled.get(forward)) is None:
            self.backend.entries.append((entry := _entry(forward, self._name)).__code__)
            compiled = self._compiled[forward] = torch.compile(entry, backend=self.backend)
        return compiled

    def _drop_frames(self) -> None:
        """Each new LoRA leaves one behind, whose guards every call would try. The compiled code stays."""
        self._compiled.clear()
        while self.backend.entries:
            scope.forget(self.backend.entries.pop())
        self.backend.retraces = -len(self.backend.outcomes)  # as the ones in use will now be traced again

    def _ran_no_graph(self) -> None:
        """Warn once, unless the back end has said why already."""
        backend, cause, reason = self.backend, Cause.UNTRACEABLE, "Dynamo could not trace it"
        if backend.limit and len(backend.outcomes) >= backend.limit:
            cause = Cause.LIMIT
            reason = f"Dynamo has reached its limit of {backend.limit} graphs, which is its recompile_limit setting"
        elif backend.outcomes and backend.outcomes[-1].cause is cause:
            reason = backend.outcomes[-1].reason
        elif breaks := backend.history.breaks:
            reason += f": {breaks[-1].reason}, at {breaks[-1].where}"
        if all(outcome.reason != reason for outcome in backend.outcomes):
            backend.leave_eager(f"a kind of call of {backend.name}", cause, reason)
        record(Call(backend.name, "torch", reason))


def _inner_sites_of(block: nn.Module, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    """Where its stock code is watched, its parts must not be compiled in their turn."""
    is_watched = torch.is_grad_enabled() and wants_gradient(block, args, kwargs)
    return inner_sites(STOCK) if is_watched else contextlib.nullcontext()


def _is_warm(args: tuple[Any, ...]) -> bool:
    """What a process's first trace would do in one long stall is done in short ones."""
    if waiting.thread.waits:
        _first_steps.clear()
    elif waiting.may_stall():  # the workers need the verdicts of these checks, and can build their kernels meanwhile
        with waiting.stall(), contextlib.suppress(waiting.Postponed):
            verdicts_of(usual_checks(devices_among(args)))
    while _first_steps and waiting.may_stall():
        with waiting.stall(), contextlib.suppress(Exception):  # the trace itself reports what is wrong
            _first_steps.pop(0)()
    return not _first_steps


def _obstacle(block: nn.Module, arguments: Sequence[Any]) -> str | None:
    if torch.compiler.is_exporting():
        return "it is being exported"
    if under_dispatch_mode():  # Dynamo would leave the code to Python for good
        return "a dispatch mode is active"
    if not is_plain(_UNWATCHED):
        return "a hook watches every module"
    if any(is_cache(argument.__class__) for argument in arguments):
        return "it was given a cache, so only its parts are compiled. To train, pass use_cache=False"
    if any(isinstance(t, Tensor) and t.is_nested for t in arguments):
        return "it was given a nested tensor"
    return None


def _entry(forward: Callable[..., Any], name: str) -> FunctionType:
    """Dynamo keeps graphs, their limit and what it has learnt of sizes for each code object, so this makes one."""

    def entry(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(block, *args, **kwargs)

    code = entry.__code__.replace(co_name=name)
    return FunctionType(code, globals(), code.co_name, None, entry.__closure__)


def _release(backend: Backend) -> None:
    backend.release()
    for code in backend.entries:
        scope.forget(code)
