"""Reading single words of CPython's objects, thousands in one call.

Asking each dict of a model for its version costs more than a small model's whole replay. Where the words lie is found
by trying on objects of our own, so nothing here depends on a release's layout.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_size_t)
_MEMORY = memoryview((ctypes.c_size_t * (sys.maxsize // _WORD)).from_address(0)).cast("B").cast("P")


def reader_of(places: Sequence[int]) -> Callable[[], tuple[int, ...]]:
    """The objects must stay alive for as long as it is called."""
    read = itemgetter(*places, *[place_of(None, 0) + CLASS] * 2)  # so that it gives a tuple
    return lambda: read(_MEMORY)


def place_of(value: Any, word: int) -> int:
    return id(value) // _WORD + word


def _words_of(value: Any) -> list[int]:
    return _MEMORY[place_of(value, 0) : place_of(value, type(value).__basicsize__ // _WORD)].tolist()


def _version_word() -> int | None:
    """One that is new after every change of a dict. CPython has none from 3.14 on."""
    probe, seen = {"key": 0}, []
    for value in (1, 0, 1):
        probe["key"] = value
        seen.append(_words_of(probe))
    return next((i for i, values in enumerate(zip(*seen, strict=True)) if len(set(values)) == len(seen)), None)


def _probe(a: int = 0, *, b: int = 0) -> None:
    pass


CLASS = _words_of(_probe).index(id(type(_probe)))
DICT_VERSION = _version_word()
DICT_LENGTH = _words_of(dict.fromkeys(range(77))).index(77)
FUNCTION = [_words_of(_probe).index(id(part)) for part in (_probe.__code__, _probe.__defaults__, _probe.__kwdefaults__)]
