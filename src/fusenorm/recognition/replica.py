"""The search, for a module that Dynamo is tracing.

Dynamo can neither trace the search nor pass it the module. So the search runs outside the graph on a replica: a bare
instance of the same class, built from plain values that Dynamo can guard on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..runtime.cache import remember
from ..runtime.dynamo import constant_object, fixed
from .attributes import OPAQUE, PLAIN, Outside, Reads, tensors_of
from .expressions import run_in_clean_thread, stand_in
from .search import search


class _Outcome(NamedTuple):
    """What one search on a replica tells `traced_search`: attributes to add, the match, or with neither, no match."""

    wanted: tuple[str, ...] = ()  # attributes that `forward` read, and that the replica lacks
    cls: Any = None  # of the candidate that matched
    options: tuple[tuple[str, Any], ...] = ()  # its fields, other than the weight and the bias
    outside: tuple[tuple[Outside, Any], ...] = ()  # the other variables that `forward` read, with their values


_outcomes: dict[tuple[Any, ...], _Outcome] = {}


def traced_search(module: nn.Module, names: tuple[str, str], *given: Any) -> Any:
    """`search`, or None where that raises. `given` is its arguments from `candidates` to `width`.

    The replica starts with no attributes, and gains those that each search asks for. They are read from the module
    here, in traced code, so Dynamo guards on exactly those.
    """
    weight, bias = tensors = tensors_of(module, names)
    kinds = tuple([None if t is None else (fixed(tuple(t.shape)), t.dtype) for t in tensors])
    state: tuple[Any, ...] = ()
    while (outcome := _search_replica(type(module), names, kinds, state, *given)).wanted:
        state += tuple([(name, _own(module, name)) for name in outcome.wanted])
    for place, value in outcome.outside:
        if type(value) in PLAIN and place.setting() != value:  # reading it here makes Dynamo guard on it
            return None
    if outcome.cls is None:
        return None
    return outcome.cls(weight=weight, bias=bias, **{name: fixed(value) for name, value in outcome.options})


def _own(module: nn.Module, name: str) -> tuple[Any, ...] | None:
    """An attribute of the instance: `(value,)` if it is a plain value, `()` if it is not, and None if it is absent."""
    state = vars(module)
    for holder in (state, state["_parameters"], state["_buffers"], state["_modules"]):
        if name in holder:
            value = holder[name]
            plain = all([type(item) in PLAIN for item in (value if isinstance(value, tuple) else (value,))])
            return (fixed(value),) if plain else ()
    return None


@constant_object
def _search_replica(cls: Any, *description: Any) -> _Outcome:
    methods = [value for base in cls.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    known = _outcomes.get(key := (cls, *methods, description))  # some libraries replace a method
    if known is not None and all(place.setting() == value for place, value in known.outside):
        return known
    return remember(_outcomes, key, run_in_clean_thread(partial(_outcome, cls, *description)))


def _outcome(cls: Any, names: tuple[str, str], kinds: Any, state: Any, *given: Any) -> _Outcome:
    """Build the replica, and search."""
    nn.Module.__init__(replica := object.__new__(cls))
    vars(replica).update({name: own[0] if own else object() for name, own in state if own is not None})
    vars(replica).update({name: stand_in(*kind) for name, kind in zip(names, kinds, strict=True) if kind})
    reads: Reads = {}
    (candidates, dtype, shape, width), found = given, None
    with contextlib.suppress(ValueError):
        found = search(replica, names, candidates, dtype, shape, width, reads)
    read = [name for name in reads if isinstance(name, str)]
    places = [place for place in reads if isinstance(place, Outside)]
    places += [Outside(cls, name) for name in read if hasattr(cls, name)]
    outside = tuple((place, place.setting()) for place in places)
    if wanted := set(read) - dict(state).keys():
        return _Outcome(tuple(sorted(wanted)), outside=outside)
    # What a property or `__getattr__` reads cannot be seen, and neither can the inside of an object.
    hidden = any(inspect.isdatadescriptor(getattr(cls, name, None)) or reads[name] is OPAQUE for name in read)
    if found is None or hidden or cls.__getattr__ is not nn.Module.__getattr__:
        return _Outcome(outside=outside)
    options = [field.name for field in dataclasses.fields(found) if field.name not in ("weight", "bias")]
    return _Outcome((), type(found), tuple((name, getattr(found, name)) for name in options), outside)
