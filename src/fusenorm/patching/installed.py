"""What `patch` installs: in place of a module's `forward`, and on the hook of the older weight norm.

A pickle of a patched model holds `Site(module, FORMAT).forward` and `HookSite(hook, FORMAT).compute_weight`. So those
names, this module's path and those arguments must stay. Everything else is looked up on each call, so a model that is
loaded beside another diffusers is checked against that one.
"""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from threading import get_ident
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..runtime.trace import Call, Tally, listeners, record_fallback
from . import slots
from .attachment import Attachment, attached
from .deferred.scope import OPEN
from .leaves import gated_mlp, weight_norm
from .registry import rewrite_of
from .rewrite import SMALL, Rewrite, run_stock, traced_forward

FORMAT = 1


def chosen_for(module: nn.Module) -> Rewrite | None:
    """The module's rewrite: the registry's, or else the one that is matched by bytecode. It must not be scripted."""
    return rewrite_of(module) or gated_mlp.rewrite_of(module)


class Site(slots.Patch):
    """A patched module. It is held weakly, so that `del model` frees the weights at once, as it does without a patch.

    What is installed is the bound method `forward`. For any other callable, a `functools.partial` too, Dynamo guards
    on its identity, and `compile_repeated_blocks` would compile every block anew.
    """

    def __new__(cls, module: nn.Module, version: int = FORMAT) -> Site:
        return super().__new__(_site_class(type(module).__name__, type(module).forward))

    def __init__(self, module: nn.Module, version: int = FORMAT) -> None:
        self.module, self.version = weakref.ref(module), version
        self.attachment = attached(module)
        self.attachment.rewrite, self.attachment.tally.undone = chosen_for(module), False

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.module(), self.version)

    def serves(self, module: nn.Module) -> bool:
        return self.module() is module

    def __del__(self) -> None:
        """Only the module's `forward` holds a site. So if the module is still there, that has been overwritten."""
        if (module := self.module()) is not None and Attachment.of(module) and not slots.runs_a_patch(module):
            self.attachment.tally.undone = True
            warnings.warn(
                f"fusenorm: the patched forward of a {type(module).__name__} was removed or replaced, so it is no "
                "longer fused. Call fusenorm.patch after the code that does this.",
                stacklevel=2,
            )

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Every patched call comes through here, so it is written for speed.

        `self` is the module itself where a library has bound this function anew, as accelerate does for autocast.
        """
        rebound = not isinstance(self, Site)
        module = self if rebound else self.module()
        if module is None:
            raise ReferenceError("the module of this patched forward no longer exists")
        if is_dynamo_compiling():
            if (rewrite := rewrite_of(module)) is None or rewrite.leaf:  # which the compiler fuses with its neighbours
                return traced_forward(type(module))(module, *args, **kwargs)
            return _run(module, rewrite, FORMAT if rebound else self.version, args, kwargs)
        if OPEN and (thread := get_ident()) in OPEN:
            if OPEN[thread] is None or (rewrite := rewrite_of(module)) is None:
                return type(module).forward(module, *args, **kwargs)
            return rewrite.run_in_scope(module, args, kwargs)
        if (attachment := Attachment.of(module) if rebound else self.attachment) is None:
            return type(module).forward(module, *args, **kwargs)  # it has been unpatched

        # Stock code is right whatever has changed, so a small call needs no guard.
        heard, rewrite = listeners.get(), attachment.rewrite
        x = args[0] if args else next(iter(kwargs.values()), None)
        if rewrite is not None and rewrite.is_small is not None and type(x) is Tensor and rewrite.is_small(module, x):
            attachment.tally[SMALL] += 1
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

        token = listeners.set((attachment.tally, *heard[1:]))
        try:
            return _run(module, chosen_for(module), FORMAT if rebound else self.version, args, kwargs)
        finally:
            listeners.reset(token)


def _run(module: nn.Module, rewrite: Rewrite | None, version: int, args: tuple[Any, ...], kwargs: Any) -> Any:
    if version > FORMAT:
        return run_stock(module, "a newer fusenorm patched it", *args, **kwargs)
    if rewrite is None:
        return run_stock(module, "this fusenorm has no rewrite for it, or for its processor", *args, **kwargs)
    if reason := rewrite.obstacle(module):
        return run_stock(module, reason, *args, **kwargs)
    return rewrite.run(module, args, kwargs)


@functools.cache
def _site_class(name: str, stock: Any) -> type[Site]:
    """Dynamo limits the graphs of each code object, so each class of module gets a `forward` of its own.

    It shows the stock signature. `__wrapped__` would too, but libraries that unwrap it would then drop the patch.
    """
    forward: Any = FunctionType(Site.forward.__code__.replace(co_name=f"forward_of_{name}"), globals(), "forward")
    forward.__signature__, forward.__doc__ = inspect.signature(stock), stock.__doc__
    slots.PATCH_FUNCTIONS.add(forward)
    return type("Site", (Site,), {"forward": forward})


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
