"""What `patch` installs: in place of a module's `forward`, and on the hook of the older weight norm.

A pickle of a patched model holds `Site(module, FORMAT).forward` and `HookSite(hook, FORMAT).compute_weight`. So those
names, this module's path and those arguments must stay. Everything else is looked up on each call, so a model that is
loaded beside another diffusers is checked against that one.
"""

from __future__ import annotations

import functools
import weakref
from threading import get_ident
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .deferred.scope import OPEN
from .leaves import weight_norm
from .registry import rewrite_of
from .rewrite import run_stock
from .slots import Patch

FORMAT = 1


class Site(Patch):
    """A patched module. It is held weakly, so that `del model` frees the weights at once, as it does without a patch.

    What is installed is the bound method `forward`. For any other callable, a `functools.partial` too, Dynamo guards
    on its identity, and `compile_repeated_blocks` would compile every block anew.
    """

    def __new__(cls, module: nn.Module, version: int = FORMAT) -> Site:
        return super().__new__(_site_class(type(module).__name__))

    def __init__(self, module: nn.Module, version: int = FORMAT) -> None:
        self.module, self.version = weakref.ref(module), version

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.module(), self.version)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError("the module of this patched forward no longer exists")
        if not is_dynamo_compiling() and OPEN and get_ident() in OPEN:
            if OPEN[get_ident()] is None or (rewrite := rewrite_of(module)) is None:
                return type(module).forward(module, *args, **kwargs)
            return rewrite.run_in_scope(module, args, kwargs)
        if self.version > FORMAT:
            return run_stock(module, "a newer fusenorm patched it", *args, **kwargs)
        if (rewrite := rewrite_of(module)) is None:
            return run_stock(module, "this fusenorm has no rewrite for it, or for its processor", *args, **kwargs)
        if reason := rewrite.obstacle(module):
            return run_stock(module, reason, *args, **kwargs)
        return rewrite.run(module, args, kwargs)


@functools.cache
def _site_class(name: str) -> type[Site]:
    """Dynamo limits the graphs of each code object, so each class of module gets a `forward` of its own."""
    code = Site.forward.__code__.replace(co_name=f"forward_of_{name}")
    return type("Site", (Site,), {"forward": FunctionType(code, globals(), "forward")})


class HookSite(Patch):
    """A patched hook of `torch.nn.utils.weight_norm`. Its `compute_weight` is installed on the hook."""

    def __init__(self, hook: Any, version: int = FORMAT) -> None:
        self.hook, self.version = hook, version

    def __reduce__(self) -> tuple[Any, ...]:
        return HookSite, (self.hook, self.version)

    def compute_weight(self, module: nn.Module) -> Any:
        if self.version > FORMAT or weight_norm.hook_obstacle(self.hook):
            return type(self.hook).compute_weight(self.hook, module)
        return weight_norm.hooked_weight(self.hook, module)
