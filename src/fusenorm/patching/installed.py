"""The way that a rewrite offers to a site, and what `patch` installs on the hook of the older weight norm.

A pickle of a patched model holds `Site(module, FORMAT).forward` and `HookSite(hook, FORMAT).compute_weight`. So those
names, this module's path and those arguments must stay. Everything else is looked up on each call, so a model that is
loaded beside another diffusers is checked against that one.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from ..dispatch.operands import needs_gradient
from ..runtime.trace import Call, Tally, listeners, record_fallback
from ..sites import site as sites
from ..sites import slots
from ..sites.site import Stored
from ..sites.stock import run_stock, traced_stock
from ..sites.way import Declined
from .deferred.scope import OPEN
from .leaves import gated_mlp, weight_norm
from .registry import rewrite_of
from .rewrite import SMALL, Rewrite

FORMAT = 1


def chosen_for(module: nn.Module) -> Rewrite | None:
    """The module's rewrite: the registry's, or else the one that is matched by bytecode. It must not be scripted."""
    return rewrite_of(module) or gated_mlp.rewrite_of(module)


def Site(module: nn.Module, version: int = FORMAT) -> sites.Site:
    """A site whose one way is the module's rewrite."""
    if version > FORMAT:
        return sites.Site(module, [_of_a_newer_release], Stored(Site, version))
    return sites.Site(module, [Rewritten(module).run], STORED, _traced)


STORED = Stored(Site, FORMAT)


class Rewritten:
    """The way of a module's rewrite. The one that it has now is asked only about small calls."""

    def __init__(self, module: nn.Module) -> None:
        self._first = chosen_for(module)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        """Every patched call comes through here, so it is written for speed."""
        if OPEN and (thread := get_ident()) in OPEN:
            if OPEN[thread] is None or (rewrite := rewrite_of(module)) is None:
                return type(module).forward(module, *args, **kwargs)
            return rewrite.run_in_scope(module, args, kwargs)

        # Stock code is right whatever has changed, so a small call needs no guard.
        heard, rewrite = listeners.get(), self._first
        x = args[0] if args else next(iter(kwargs.values()), None)
        if rewrite is not None and rewrite.is_small is not None and type(x) is Tensor and rewrite.is_small(module, x):
            tally[SMALL] += 1
            for calls in heard[1:] if heard and rewrite.traces_small else ():
                calls.append(Call(type(module).__name__, "torch", SMALL))
            if rewrite.small_forward is not None and len(args) == 1 and not kwargs:
                return rewrite.small_forward(module, x)
            if not rewrite.covers_parts:
                return type(module).forward(module, *args, **kwargs)
            OPEN[thread := get_ident()] = None
            try:
                return type(module).forward(module, *args, **kwargs)
            finally:
                del OPEN[thread]

        if (rewrite := chosen_for(module)) is None:
            return Declined("this fusenorm has no rewrite for it, or for its processor")
        if reason := rewrite.obstacle(module):
            return Declined(reason)
        token = listeners.set((tally, *heard[1:]))
        try:
            return rewrite.run(module, args, kwargs)
        finally:
            listeners.reset(token)

    def run_without_gradients(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally
    ) -> Any:
        if torch.is_grad_enabled() and needs_gradient(*_tensors_in((args, kwargs)), *module.parameters()):
            return Declined("it needs a gradient, and a rewrite's backward does not have eager's bits")
        return self.run(module, args, kwargs, tally)


def _tensors_in(arguments: Any) -> list[Tensor]:
    return [t for t in tree_leaves(arguments) if isinstance(t, Tensor)]


def _of_a_newer_release(*call: Any) -> Declined:
    return Declined("a newer fusenorm patched it")


def _traced(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (rewrite := rewrite_of(module)) is None or rewrite.leaf:  # which the compiler fuses with its neighbours
        return traced_stock(module, args, kwargs)
    if reason := rewrite.obstacle(module):
        return run_stock(module, reason, *args, **kwargs)
    return rewrite.run(module, args, kwargs)


class HookSite(slots.Patch):
    """A patched hook of `torch.nn.utils.weight_norm`. Its `compute_weight` is installed on the hook."""

    def __init__(self, hook: Any, version: int = FORMAT) -> None:
        self.hook, self.version, self.tally = hook, version, Tally()

    def __reduce__(self) -> tuple[Any, ...]:
        return HookSite, (self.hook, self.version)

    def compute_weight(self, module: nn.Module) -> Any:
        if is_dynamo_compiling() or self.version > FORMAT:
            return type(self.hook).compute_weight(self.hook, module)
        token = listeners.set((self.tally, *listeners.get()[1:]))
        try:
            if reason := weight_norm.hook_obstacle(self.hook):
                record_fallback(type(self.hook).__name__, reason)
                return type(self.hook).compute_weight(self.hook, module)
            return weight_norm.hooked_weight(self.hook, module)
        finally:
            listeners.reset(token)
