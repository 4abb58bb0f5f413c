"""Which rewrite a module gets."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..runtime.dynamo import constant_object
from . import families
from .heads import SHARED_ATTENTION
from .leaves import adaln, glu, group_norm, norm, rope, weight_norm
from .rewrite import Rewrite

REWRITES = (*families.REWRITES, *adaln.REWRITES, *glu.REWRITES, group_norm.REWRITE, weight_norm.PARAMETRIZATION)
FUNCTIONS = sorted({weight_norm.HOOK, *(name for rewrite in REWRITES for name in rewrite.functions)})


def rewrite_of(module: nn.Module) -> Rewrite | None:
    """Where a class has several, the module's attention processor decides."""
    cls: Any = type(module)
    if is_dynamo_compiling():
        return _traced_choice(cls, type(getattr(module, "processor", None)))
    rewrites = _rewrites_of(cls, cls.forward)
    if not rewrites or rewrites[0].processor is None:
        return rewrites[0] if rewrites else None
    processor: Any = type(getattr(module, "processor", None))
    return _choice(cls, cls.forward, processor)


@constant_object
def _traced_choice(cls: Any, processor: type) -> Rewrite | None:
    return _choice(cls, cls.forward, processor) if _rewrites_of(cls, cls.forward) else None


@functools.lru_cache(maxsize=1024)
def _choice(cls: type, forward: Any, processor: Any) -> Rewrite | None:
    rewrites, processors = _rewrites_of(cls, forward), _names(processor)
    default = None if rewrites[0].cls == SHARED_ATTENTION else rewrites[0]  # most models that use it have no rewrite
    return next((rewrite for rewrite in rewrites if rewrite.processor in processors), default)


@functools.lru_cache(maxsize=1024)
def _rewrites_of(cls: type, forward: Any) -> list[Rewrite]:
    for name in _names(cls):
        if found := [rewrite for rewrite in REWRITES if rewrite.cls == name]:
            return found
    return [rope.REWRITE] if rope.is_called_by(forward) else [norm.REWRITE] if norm.may_be_norm(cls) else []


@functools.lru_cache(maxsize=1024)
def _names(cls: type) -> list[str]:
    """The full names of the class and its bases. Comparing by name avoids importing diffusers."""
    return [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
