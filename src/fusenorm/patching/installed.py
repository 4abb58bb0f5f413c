"""The way that a rewrite offers to a site, and what `patch` installs on the hook of the older weight norm.

A pickle of a patched model holds `Site(module, FORMAT).forward` and `HookSite(hook, FORMAT).compute_weight`. So those
names, this module's path and those arguments must stay. Everything else is looked up on each call, so a model that is
loaded beside another diffusers is checked against that one.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from ..dispatch.operands import needs_gradient
from ..runtime.private import checkpointing
from ..runtime.trace import Tally, counted_in, listeners, record_fallback
from ..sites import site as sites
from ..sites import slots
from ..sites.choosing import Fastest, Group, wants_gradient
from ..sites.idle import Idle
from ..sites.site import Stored
from ..sites.stock import run_stock, traced_stock
from ..sites.way import STOCK, Declined, inner
from .deferred.scope import OPEN
from .leaves import gated_mlp, weight_norm
from .registry import rewrite_of
from .rewrite import Rewrite

FORMAT = 1
NEEDS_GRADIENT = "it needs a gradient. fusenorm.compile fuses such a call, with eager's bits in its backward too"
HOOKED = "gradients are on, and a hook inside it may bring in a tensor that needs one"


def chosen_for(module: nn.Module) -> Rewrite | None:
    """The module's rewrite: the registry's, or else the one that is matched by bytecode. It must not be scripted."""
    return rewrite_of(module) or gated_mlp.rewrite_of(module)


def Site(module: nn.Module, version: int = FORMAT, group: Group | None = None, idle: Idle | None = None) -> sites.Site:
    """A site that chooses between the module's rewrite and its stock code, alone or with the others of a group."""
    if version > FORMAT:
        return sites.Site(module, [_of_a_newer_release], Stored(Site, version))
    group = group or Group(type(module).__name__, [])
    times_gradients = (rewrite := rewrite_of(module)) is not None and rewrite.has_exact_backward
    return sites.Site(module, [Fastest(group, {"rewrite": rewritten}, idle, times_gradients)], STORED, _traced)


STORED = Stored(Site, FORMAT)


def rewritten(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    """The way of a module's rewrite. Every patched call comes through here, so it is written for speed."""
    if OPEN and get_ident() in OPEN:
        if (rewrite := rewrite_of(module)) is None:
            return type(module).forward(module, *args, **kwargs)
        return rewrite.run_in_scope(module, args, kwargs)
    if (rewrite := chosen_for(module)) is None:
        return Declined("this fusenorm has no rewrite for it, or for its processor")
    if reason := rewrite.obstacle(module):
        return Declined(reason)
    if is_grad_enabled() and (reason := _gradient_obstacle(rewrite, module, args, kwargs)):
        return Declined(reason)
    token = listeners.set((tally, *listeners.get()[1:]))
    try:
        return rewrite.run(module, args, kwargs)
    finally:
        listeners.reset(token)


def _gradient_obstacle(
    rewrite: Rewrite, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    """Both passes of a checkpoint must take the same way, which timing would not see to."""
    if rewrite.has_exact_backward and not checkpointing():
        return None
    if wants_gradient(module, args, kwargs):
        return NEEDS_GRADIENT
    return HOOKED if slots.watches_a_part(module) or any(map(slots.pre_hooks, slots.descendants(module))) else None


def _of_a_newer_release(*call: Any) -> Declined:
    return Declined("a newer fusenorm patched it")


def _traced(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (rewrite := rewrite_of(module)) is None or rewrite.leaf:  # which the compiler fuses with its neighbours
        return traced_stock(module, args, kwargs)
    tensors = [t for t in tree_leaves((args, kwargs, [*module.parameters()])) if isinstance(t, torch.Tensor)]
    if reason := NEEDS_GRADIENT if needs_gradient(*tensors) else rewrite.obstacle(module):
        return run_stock(module, reason, *args, **kwargs)
    return rewrite.run(module, args, kwargs)


class WeightNormHook(nn.Module):
    """A hook's own code, as a module that a `Fastest` can time. The tensor tells it the kind of call."""

    def forward(self, v: torch.Tensor, hook: Any, module: nn.Module) -> Any:
        return type(hook).compute_weight(hook, module)


_HOOKS_OWN = WeightNormHook()


class HookSite(slots.Patch):
    """A patched hook of `torch.nn.utils.weight_norm`. Its `compute_weight` stays on the hook while that gains."""

    def __init__(self, hook: Any, version: int = FORMAT, group: Group | None = None) -> None:
        self.hook, self.version, self.tally = hook, version, Tally()
        self._group = group or Group(type(_HOOKS_OWN).__name__, [])
        self._fastest = Fastest(self._group, {"rewrite": _fused_weight})

    def __reduce__(self) -> tuple[Any, ...]:
        return HookSite, (self.hook, self.version)

    def compute_weight(self, module: nn.Module) -> Any:
        hook = self.hook
        if is_dynamo_compiling() or self.version > FORMAT or inner.rule is STOCK or checkpointing():
            return type(hook).compute_weight(hook, module)
        v = getattr(module, f"{hook.name}_v")
        weight = self._fastest(_HOOKS_OWN, (v.detach(), hook, module), {}, self.tally)
        if self._group.gains_nothing():
            vars(hook).pop("compute_weight", None)
        return weight


def _fused_weight(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    return counted_in(tally, _hooks_weight, *args[1:])


def _hooks_weight(hook: Any, module: nn.Module) -> Any:
    if reason := weight_norm.hook_obstacle(hook):
        record_fallback(type(hook).__name__, reason)
        return type(hook).compute_weight(hook, module)
    return weight_norm.hooked_weight(hook, module)
