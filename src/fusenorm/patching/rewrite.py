"""A replacement for a module's `forward`, and the conditions under which it may run."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..runtime.cache import remember
from ..runtime.dynamo import constant
from ..sites import slots
from ..sites.stock import name_of, run_stock
from .fingerprints import is_known


@dataclass(frozen=True)
class Rewrite:
    """For one upstream class. It runs only while every function that it stands in for has known source.

    Args:
        cls: The class's full name.
        forward: Has the parameter names of the class's `forward`, and of its processor's `__call__`.
        also: The full names of the class's other methods, and of the upstream functions, that it stands in for.
        leaf: It is a small module that any model may have. Under `torch.compile`, it is left to the compiler.
        when: For the report of a leaf, the condition under which it runs a kernel, if that is not nearly always.
        covers_parts: It fuses the work of its submodules too.
        has_exact_backward: Its gradients have eager's bits. No other rewrite takes a call that needs one.
        processor: The full name of the attention processor class that it stands in for.
        ignored: Keyword arguments that upstream drops in silence.
        home: For a copy of the class, the Python module in which it finds the helpers that upstream has beside it.
    """

    cls: str
    forward: Callable[..., Any]
    also: tuple[str, ...] = ()
    processor: str | None = None
    ignored: tuple[str, ...] = ()
    home: str | None = field(default=None, kw_only=True)
    _parameters: frozenset[str] = field(init=False)
    _methods: tuple[str, str] = field(init=False)  # the full names of `forward` and of the processor's `__call__`
    _helpers: tuple[tuple[str, str | None, str], ...] = field(init=False)  # `also`, as (name, module, attribute)
    leaf: bool = field(default=False, kw_only=True)
    when: str = field(default="", kw_only=True)
    covers_parts: bool = field(default=False, kw_only=True)
    has_exact_backward: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_parameters", frozenset(list(inspect.signature(self.forward).parameters)[1:]))
        object.__setattr__(self, "_methods", (f"{self.cls}.forward", f"{self.processor}.__call__"))
        parts = [(name, *name.rsplit(".", 1)) for name in self.also]
        moved = {self.cls: None} | ({(self.processor or self.cls).rpartition(".")[0]: self.home} if self.home else {})
        helpers = [(name, moved.get(owner, owner), attribute) for name, owner, attribute in parts]
        object.__setattr__(self, "_helpers", tuple(helpers))

    @property
    def functions(self) -> tuple[str, ...]:
        return (self._methods[0], *self.also, *(self._methods[1:] if self.processor else ()))

    def recognises(self, module: nn.Module) -> bool:
        return True

    def condition(self, module: nn.Module) -> str:
        return self.when

    def obstacle(self, module: nn.Module) -> str | None:
        """Why it cannot replace this module's `forward` now, or None if it can."""
        method, helper = (knows_method, _knows_function) if is_dynamo_compiling() else (_knows_method, _knows)
        if not method(type(module), "forward", self._methods[0]):
            return f"the source of {name_of(type(module))}.forward is not one that this fusenorm knows"
        if self.processor and not method(cls := type(module.processor), "__call__", self._methods[1]):
            return f"the source of its processor, {name_of(cls)}, is not one that this fusenorm knows"
        for name, owner, attribute in self._helpers:
            function = getattr(module if owner is None else sys.modules.get(owner), attribute, None)
            function = function.__func__ if isinstance(function, MethodType) else function
            if not (isinstance(function, FunctionType) and helper(function, name)):
                return f"the source of {attribute} is not one that this fusenorm knows"
        return None

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = kwargs
        if kwargs and [name for name in kwargs if name not in self._parameters]:
            given = {name: value for name, value in kwargs.items() if name not in self.ignored}
            if unknown := [name for name in given if name not in self._parameters]:
                return run_stock(module, f"it was given {min(unknown)}", *args, **kwargs)
        if len(args) > len(self._parameters):
            return run_stock(module, "it was given more arguments than usual", *args, **kwargs)
        for t in (*args, *given.values()):
            if t is not None and isinstance(t, Tensor) and t.dtype == torch.float64:
                return run_stock(module, "it runs in float64", *args, **kwargs)
        return self.forward(module, *args, **given)

    def run_in_scope(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside a scope of `deferred`, which fuses the stock code's own calls."""
        return type(module).forward(module, *args, **kwargs)


@dataclass(frozen=True)
class OptionalRewrite(Rewrite):
    """For a class that many models use, each in its own way. A module that it cannot serve is not recognised.

    So that module pays for no guard, and does not make `strict=True` raise.

    Args:
        unfit: Why the module's settings are not those that `forward` was written for, or None.
    """

    unfit: Callable[[Any], str | None] = field(default=lambda module: None, kw_only=True)

    def recognises(self, module: nn.Module) -> bool:
        return slots.is_reachable(module) and not self.obstacle(module) and not self.unfit(module)


_verdicts: dict[tuple[Any, str], tuple[Any, bool]] = {}  # for a function and a name: its code, and `is_known`


def _knows(function: Any, name: str) -> bool:
    """`is_known`, asked again if a reloading tool has replaced the code inside the function."""
    code, verdict = getattr(function, "__code__", None), _verdicts.get((function, name))
    if verdict is None or verdict[0] is not code:
        verdict = remember(_verdicts, (function, name), (code, is_known.__wrapped__(function, name)))
    return verdict[1]


def _knows_method(cls: type, attribute: str, name: str) -> bool:
    return _knows(getattr(cls, attribute), name)


# Dynamo cannot trace a fingerprint.
_knows_function, knows_method = constant(_knows), constant(_knows_method)
