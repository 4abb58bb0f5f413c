"""The bound on caches whose keys follow a user's shapes, and so could grow without end."""

from __future__ import annotations

from typing import TypeVar

MOST_ENTRIES = 4096

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def remember(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    """Store the value and return it. A full cache is emptied first, so that a lookup is a plain `dict.get`."""
    if len(cache) >= MOST_ENTRIES:
        cache.clear()
    cache[key] = value
    return value
