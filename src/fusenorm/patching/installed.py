"""What stands in a patched module's `forward`.

A pickle of a patched model holds `Site(module, FORMAT).forward`. So those names, this module's path and those two
arguments must stay. Everything else is looked up on each call, so a model that is loaded beside another diffusers is
checked against that one.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from .families import REWRITES
from .fingerprints import is_known
from .rewrite import Rewrite, run_stock

FORMAT = 1
_BY_CLASS = {rewrite.cls: rewrite for rewrite in REWRITES}


class Site:
    """A patched module. It is held weakly, so that `del model` frees the weights at once, as it does without a patch.

    What is installed is the bound method `forward`. For any other callable, a `functools.partial` too, Dynamo guards
    on its identity, and `compile_repeated_blocks` would compile every block anew.
    """

    def __init__(self, module: nn.Module, version: int = FORMAT) -> None:
        self.module, self.version = weakref.ref(module), version
        self.stock = type(module).forward  # Dynamo cannot look this up on a class that diffusers allows in graphs

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.module(), self.version)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError("the module of this patched forward no longer exists")
        if torch.compiler.is_compiling():
            return self.stock(module, *args, **kwargs)
        rewrite = rewrite_of(module)
        if rewrite is None or self.version > FORMAT:
            return run_stock(module, "a newer fusenorm patched it", *args, **kwargs)
        if reason := why_not(rewrite, module):
            return run_stock(module, reason, *args, **kwargs)
        return rewrite.forward(module, *args, **kwargs)


def is_patched_forward(module: nn.Module, forward: Any) -> bool:
    return isinstance(getattr(forward, "__self__", None), Site)


def rewrite_of(module: nn.Module) -> Rewrite | None:
    """The rewrite for the module's class or one of its bases. Comparing names imports nothing."""
    for base in type(module).__mro__:
        if rewrite := _BY_CLASS.get(f"{base.__module__}.{base.__qualname__}"):
            return rewrite
    return None


def why_not(rewrite: Rewrite, module: nn.Module) -> str | None:
    """Why the rewrite cannot stand in for this module now."""
    if not is_known(type(module).forward, f"{rewrite.cls}.forward"):
        return f"the source of {type(module).__name__}.forward is not one that this fusenorm knows"
    return rewrite.obstacle(module)
