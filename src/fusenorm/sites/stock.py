"""Running a module's own `forward`."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..runtime.dynamo import constant, constant_object
from ..runtime.trace import record_fallback


def run_stock(module: nn.Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own `forward`, and tell `trace` why."""
    cls = type(module)
    if is_dynamo_compiling():
        record_fallback(name_of(cls), reason)
        return traced_forward(cls)(module, *args, **kwargs)
    record_fallback(cls.__name__, reason)
    return cls.forward(module, *args, **kwargs)


def traced_stock(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return traced_forward(type(module))(module, *args, **kwargs)


# Dynamo cannot read the attributes of a class that diffusers marks `allow_in_graph`.
name_of = constant(lambda cls: cls.__name__)
traced_forward = constant_object(lambda cls: cls.forward)
