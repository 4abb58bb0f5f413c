"""The function that stands in a patched module's `forward`.

Pickles of patched models hold `functools.partial(patched_forward, FORMAT, module, stock)`. So that name, this
module's path and those three arguments must stay. Everything else is looked up on each call, so a model that is
loaded beside another diffusers is checked against that one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .families import REWRITES
from .fingerprints import is_known
from .rewrite import Rewrite, run_stock
from .slots import original_of

FORMAT = 1
_BY_CLASS = {rewrite.cls: rewrite for rewrite in REWRITES}


def patched_forward(version: int, module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return stock(*args, **kwargs)  # Dynamo cannot look `forward` up on a class that diffusers allows in the graph
    rewrite = rewrite_of(module)
    if rewrite is None or version > FORMAT:
        return run_stock(module, "a newer fusenorm patched it", *args, **kwargs)
    if reason := why_not(rewrite, module):
        return run_stock(module, reason, *args, **kwargs)
    return rewrite.forward(module, *args, **kwargs)


def patched_forward_of(module: nn.Module) -> Callable[..., Any]:
    return functools.partial(patched_forward, FORMAT, module, original_of(module))


def is_patched_forward(module: nn.Module, forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is patched_forward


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
