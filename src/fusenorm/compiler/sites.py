"""What `compile` installs in place of a module's `forward`. A copy or a pickle of the model is only patched."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from ..patching import slots
from ..patching.attachment import attached
from ..patching.installed import FORMAT, Site, chosen_for
from ..patching.rewrite import run_stock, traced_forward
from ..runtime.trace import listeners

Compiled = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
_GRADIENT = "it needs a gradient, and a rewrite's backward does not have eager's bits"


def install(module: nn.Module, compiled: Compiled | None = None, rewritten: bool = True) -> None:
    """The module runs its rewrite if `rewritten` and no gradient is needed, else `compiled`, or else its own code."""
    if compiled is not None:
        attached(module).compiled = compiled, rewritten
    for slot in slots.holding(module, slots.is_original, slots.is_patched):
        slot.put(ExactSite(module).forward)


class ExactSite(Site):
    def __new__(cls, module: nn.Module, version: int = FORMAT) -> ExactSite:
        return object.__new__(_site_class(type(module).forward))

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """As in `Site`, `self` is the module itself where a library has bound this function anew."""
        module: Any = self.module() if isinstance(self, Site) else self
        if is_dynamo_compiling():  # inside a block, whose graph takes the stock code
            return traced_forward(type(module))(module, *args, **kwargs)
        compiled, rewritten = (self.attachment if self is not module else attached(module)).compiled or (None, True)
        if rewritten and compiled is not None:
            rewritten = (rewrite := chosen_for(module)) is not None and not rewrite.obstacle(module)
        if rewritten and not (torch.is_grad_enabled() and _needs_gradient(module, args, kwargs)):
            return Site.forward(self, *args, **kwargs)
        token = listeners.set((self.attachment.tally, *listeners.get()[1:])) if self is not module else None
        try:
            return run_stock(module, _GRADIENT, *args, **kwargs) if compiled is None else compiled(module, args, kwargs)
        finally:
            if token is not None:
                listeners.reset(token)


@functools.cache
def _site_class(stock: Any) -> type[ExactSite]:
    """Its `forward` shows the stock signature."""
    forward: Any = FunctionType(ExactSite.forward.__code__, globals(), "forward")
    forward.__signature__, forward.__doc__ = inspect.signature(stock), stock.__doc__
    slots.PATCH_FUNCTIONS.add(forward)
    return type("ExactSite", (ExactSite,), {"forward": forward})


def _needs_gradient(module: nn.Module, *arguments: Any) -> bool:
    given = any(isinstance(t, Tensor) and t.requires_grad for t in tree_leaves(arguments))
    return given or any(parameter.requires_grad for parameter in module.parameters())
