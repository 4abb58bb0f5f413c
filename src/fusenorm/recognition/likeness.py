"""The search, for a module that Dynamo is tracing."""

from __future__ import annotations

import contextlib
import inspect
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import nn

from ..expressions import apart, stand_in
from ..norm import Norm
from ..tracing import constant_object, fixed
from .attributes import OPAQUE, PLAIN, Reads, tensors_of
from .search import search


class _Outcome(NamedTuple):
    """Of a search on a likeness of a module."""

    wanted: tuple[str, ...] = ()  # attributes that the likeness still lacks
    cls: type[Norm] | None = None
    options: tuple[Any, ...] = ()


def traced_search(module: nn.Module, names: tuple[str, str], *given: Any) -> Norm | None:
    """Dynamo can neither trace the search nor hand it the module, so the search gets a likeness.

    That grows by each attribute that the search asks for. Dynamo sees those being read here, and guards on them.
    """
    weight, bias = tensors = tensors_of(module, names)
    kinds = tuple([None if t is None else (fixed(tuple(t.shape)), t.dtype) for t in tensors])
    state: tuple[Any, ...] = ()
    while (outcome := _search_likeness(type(module), names, kinds, state, *given)).wanted:
        state += tuple([(name, _own(module, name)) for name in outcome.wanted])
    if outcome.cls is None:
        return None
    kind, eps, upcast, unit_offset = outcome.options
    return outcome.cls(kind, weight, bias, fixed(eps), upcast, unit_offset)


def _own(module: nn.Module, name: str) -> tuple[Any, ...] | None:
    """An attribute of the instance: (its value) if that is plain, () if it is not, and None if there is none."""
    state = vars(module)
    for holder in (state, state["_parameters"], state["_buffers"], state["_modules"]):
        if name in holder:
            value = holder[name]
            plain = all([type(item) in PLAIN for item in (value if isinstance(value, tuple) else (value,))])
            return (fixed(value),) if plain else ()
    return None


@constant_object
def _search_likeness(cls: Any, *description: Any) -> _Outcome:
    methods = [value for base in cls.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    return apart(partial(_outcome, cls, tuple(methods), *description))


@lru_cache(maxsize=1024)
def _outcome(cls: Any, methods: Any, names: tuple[str, str], kinds: Any, state: Any, *given: Any) -> _Outcome:
    """`methods` is in the key because some libraries replace one."""
    nn.Module.__init__(likeness := object.__new__(cls))
    vars(likeness).update({name: own[0] if own else object() for name, own in state if own is not None})
    vars(likeness).update({name: stand_in(*kind) for name, kind in zip(names, kinds, strict=True) if kind})
    reads: Reads = {}
    (dtype, shape, width), norm = given, None
    with contextlib.suppress(ValueError):
        norm = search(likeness, names, dtype, shape, width, reads)
    if wanted := reads.keys() - dict(state).keys():
        return _Outcome(tuple(sorted(wanted)))
    # What a property or `__getattr__` reads cannot be seen, and neither can the inside of an object.
    hidden = any(inspect.isdatadescriptor(getattr(cls, name, None)) or reads[name] is OPAQUE for name in reads)
    if norm is None or hidden or cls.__getattr__ is not nn.Module.__getattr__:
        return _Outcome()
    return _Outcome((), type(norm), (norm.kind, norm.eps, norm.upcast, norm.unit_offset))
