"""Which rewrite a module gets: one whose source its class has, or else one for a class that it derives from."""

from __future__ import annotations

import inspect
import weakref
from dataclasses import replace
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..runtime.dynamo import constant_object
from . import families, feed_forwards
from .fingerprints import home_of, is_known, names_of
from .heads import SHARED_ATTENTION
from .leaves import adaln, glu, group_norm, norm, rope, weight_norm
from .rewrite import Rewrite

REWRITES = (*families.REWRITES, *adaln.REWRITES, *glu.REWRITES, group_norm.REWRITE, weight_norm.PARAMETRIZATION)
FUNCTIONS = sorted(
    {weight_norm.HOOK, *feed_forwards.FUNCTIONS, *(name for rewrite in REWRITES for name in rewrite.functions)}
)

# These rely on more of a class than its source shows, so a copy does not get them.
_BY_NAME = {
    rewrite.cls for rewrite in (*families.autoencoders.REWRITES, *families.unet_resnet.REWRITES, group_norm.REWRITE)
}
_PARAMETERS = [set(inspect.signature(r.forward).parameters) for r in REWRITES if r.cls not in _BY_NAME]


def rewrite_of(module: nn.Module) -> Rewrite | None:
    """Where a class has several, the module's attention processor decides."""
    cls: Any = type(module)
    if is_dynamo_compiling():
        return _traced_choice(cls, type(getattr(module, "processor", None)))
    choices = _choices_of(cls)
    return choices.of(type(getattr(module, "processor", None))) if choices.by_processor else choices.default


@constant_object
def _traced_choice(cls: Any, processor: type) -> Rewrite | None:
    choices = _choices_of(cls)
    return choices.of(processor) if choices.by_processor else choices.default


class _Choices:
    """The rewrites for one class, while it has this `forward`. Source is read once for each class, not each module."""

    def __init__(self, cls: Any) -> None:
        self.forward = forward = cls.forward
        self._named = next(filter(None, ([r for r in REWRITES if r.cls == name] for name in _names(cls))), [])
        self._sourced = [] if self._named and self._named[0].cls in _BY_NAME else _with_source_of(cls, self._named)
        self._chosen: dict[type, Rewrite | None] = {}
        self.by_processor = any(rewrite.processor for rewrite in (*self._named, *self._sourced))
        self.default: Rewrite | None = None
        if self._sourced and not self.by_processor:
            self.default = _moved(self._sourced[0], cls, "forward")
        elif self._named:  # if its source is not known, the report says so
            self.default = None if self._named[0].cls == SHARED_ATTENTION else self._named[0]  # most users have none
        elif not self.by_processor:
            self.default = rope.REWRITE if rope.is_called_by(forward) else None
            self.default = self.default or (norm.REWRITE if norm.may_be_norm(cls) else None)

    def of(self, processor: Any) -> Rewrite | None:
        if processor not in self._chosen:
            self._chosen[processor] = self._choose(processor)
        return self._chosen[processor]

    def _choose(self, processor: Any) -> Rewrite | None:
        sources, names = names_of(processor.__call__), _names(processor)
        for rewrite in self._sourced:
            if (name := f"{rewrite.processor}.__call__") in sources and is_known(processor.__call__, name):
                return _moved(rewrite, processor, "__call__")
        return next((rewrite for rewrite in self._named if rewrite.processor in names), self.default)


# A parametrized module has a class of its own, which refers to it.
_choices: weakref.WeakKeyDictionary[type, _Choices] = weakref.WeakKeyDictionary()


def _choices_of(cls: Any) -> _Choices:
    choices = _choices.get(cls)
    if choices is None or choices.forward is not cls.forward:
        choices = _choices[cls] = _Choices(cls)
    return choices


def _with_source_of(cls: Any, first: list[Rewrite]) -> list[Rewrite]:
    """The rewrites of each class that this one is, or is an exact copy of."""
    if not inspect.isfunction(forward := cls.forward):
        return []
    parameters = set(forward.__code__.co_varnames[1 : forward.__code__.co_argcount])
    if not any(parameters <= known for known in _PARAMETERS):
        return []  # which spares most classes the reading of their source
    classes = {name.rpartition(".")[0] for name in names_of(forward) if is_known(forward, name)} - _BY_NAME
    return [r for r in (*first, *REWRITES) if r.cls in classes and (r in first or _has_methods(cls, r))]


def _has_methods(cls: type, rewrite: Rewrite) -> bool:
    parts = [(name, *name.rsplit(".", 1)) for name in rewrite.also]
    return all(is_known(getattr(cls, method, None), name) for name, owner, method in parts if owner == rewrite.cls)


def _moved(rewrite: Rewrite, cls: type, method: str) -> Rewrite:
    """The rewrite, guarding the helpers that this method calls."""
    home = home_of(cls, method).__name__
    return rewrite if home == (rewrite.processor or rewrite.cls).rpartition(".")[0] else replace(rewrite, home=home)


def _names(cls: type) -> list[str]:
    """The full names of the class and its bases. Comparing by name avoids importing diffusers."""
    return [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
