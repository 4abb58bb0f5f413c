"""A replacement for a module's `forward`, and the conditions under which it may run."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.trace import Call, record
from .fingerprints import is_known


@dataclass(frozen=True)
class Rewrite:
    """For one upstream class. It runs only while every function that it stands in for has known source.

    Args:
        cls: The class's full name.
        forward: Has the parameter names of the class's `forward`, and of its processor's `__call__`.
        also: The full names of the class's other methods, and of the upstream functions, that it stands in for.
        processor: The full name of the attention processor class that it stands in for.
        ignored: Keyword arguments that upstream drops in silence.
    """

    cls: str
    forward: Callable[..., Any]
    also: tuple[str, ...] = ()
    processor: str | None = None
    ignored: tuple[str, ...] = ()

    @property
    def functions(self) -> tuple[str, ...]:
        return (f"{self.cls}.forward", *self.also, *([f"{self.processor}.__call__"] if self.processor else ()))

    def recognises(self, module: nn.Module) -> bool:
        return True

    def obstacle(self, module: nn.Module) -> str | None:
        """Why it cannot stand in for this module now."""
        if not is_known(type(module).forward, f"{self.cls}.forward"):
            return f"the source of {type(module).__name__}.forward is not one that this fusenorm knows"
        if self.processor and not is_known((cls := type(module.processor)).__call__, f"{self.processor}.__call__"):
            return f"the source of its processor, {cls.__name__}, is not one that this fusenorm knows"
        for name in self.also:
            owner, _, attribute = name.rpartition(".")
            function = getattr(module if owner == self.cls else sys.modules.get(owner), attribute, None)
            if not is_known(getattr(function, "__func__", function), name):
                return f"the source of {attribute} is not one that this fusenorm knows"
        return None

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {name: value for name, value in kwargs.items() if name not in self.ignored}
        if unknown := given.keys() - self._parameters:
            return run_stock(module, f"it was given {min(unknown)}", *args, **kwargs)
        if len(args) > len(self._parameters):
            return run_stock(module, "it was given more arguments than usual", *args, **kwargs)
        if any(isinstance(t, Tensor) and t.dtype == torch.float64 for t in (*args, *given.values())):
            return run_stock(module, "it runs in float64", *args, **kwargs)
        return self.forward(module, *args, **given)

    @cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(list(inspect.signature(self.forward).parameters)[1:])


def run_stock(module: nn.Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own `forward`, and tell `trace` why."""
    record(Call(type(module).__name__, "torch", reason))
    return type(module).forward(module, *args, **kwargs)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
