"""Running code that Dynamo cannot trace: once, while it traces, with the result as a constant of the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Published:
    """Holds the results of `constant_object`."""


_published = _Published()


def constant(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo, which takes seconds.

    Dynamo guards only what the traced caller reads. So the arguments must hold all that differs between two callers,
    as classes, functions and `fixed` values. The result may be a string, a bool, None, or a tuple of plain values.
    """

    def _fusenorm_constant(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return function(*args, **kwargs)  # Dynamo stores the result in the user's globals, under this function's name

    _fusenorm_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return _fusenorm_constant


def constant_object(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`constant` for a result of any type. It is stored for ever on a global object, which traced code can read."""

    @constant
    def publish(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> str:
        result = function(*args, **kwargs)
        setattr(_published, name := f"at_{id(result)}", result)
        return name

    def read(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        return getattr(_published, publish(*args, **kwargs))

    return read


def autocasts(device: str) -> bool:
    """Whether autocast is on for this type of device. Dynamo guards on that itself."""
    if is_dynamo_compiling():
        return _autocasts(device) is True  # Dynamo in 2.11 fails to take the `type` of a constant's result
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


_autocasts = constant(autocasts)


def fixed(value: Any) -> Any:
    """A value, or nested tuples of them, with each symbolic number specialised to its present value."""
    if isinstance(value, tuple):
        return tuple([fixed(item) for item in value])
    if isinstance(value, (torch.SymInt, torch.SymFloat)) or (is_dynamo_compiling() and type(value) in (int, float)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value
