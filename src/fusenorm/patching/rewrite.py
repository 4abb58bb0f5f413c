"""What a model family is written with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..norm import Norm
from ..runtime.trace import Call, record
from .fingerprints import is_known
from .slots import is_unwatched

FP32_LAYER_NORM = "diffusers.models.normalization.FP32LayerNorm.forward"


@dataclass(frozen=True)
class Rewrite:
    """A replacement for the `forward` of one upstream class."""

    cls: str  # its full name
    forward: Callable[..., Any]
    also: tuple[str, ...] = ()  # the full names of other upstream functions that it stands in for
    obstacle: Callable[[Any], str | None] = lambda module: None  # why it cannot run on a module as that is now

    @property
    def functions(self) -> tuple[str, ...]:
        return (f"{self.cls}.forward", *self.also)


def run_stock(module: nn.Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own `forward`, and tell `trace` why."""
    record(Call(type(module).__name__, "torch", reason))
    return type(module).forward(module, *args, **kwargs)


def bypass(module: nn.Module, x: Tensor) -> Norm | None:
    """The `Norm` to fuse in place of calling the module on x, or None if it has to be called."""
    cls = type(module)
    if not is_unwatched(module):
        reason = "it has hooks, or its forward was replaced"
    elif is_known(cls.forward, FP32_LAYER_NORM) and isinstance(module, nn.LayerNorm):
        return Norm("layer", module.weight, module.bias, module.eps, upcast=True)
    elif cls is not nn.RMSNorm or cls.forward.__globals__.get("__name__") != cls.__module__:
        reason = "it is not a norm that this rewrite knows"
    elif torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        reason = "autocast may change the dtype of its result"
    else:
        return Norm.from_module(module, x.dtype)
    if cls is not nn.Identity:
        record(Call(cls.__name__, "torch", reason))
    return None
