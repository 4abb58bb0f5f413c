"""Values that no list holds, such as a closure's, as sequences that can be watched like one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import chain
from types import CellType
from typing import Any

from .calls import refill

_ABSENT = object()


class Fields:
    def __init__(self, read: Callable[[], Sequence[Any]], write: Callable[[list[Any]], None]) -> None:
        self._read, self.write = read, write

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __getitem__(self, i: int) -> Any:
        return self._read()[i]


class Borrowed:
    """A container that is fetched from its owner at each use, since it takes no weak reference."""

    def __init__(self, owner: Any, key: Any) -> None:
        self._owner, self._key = owner, key

    def get(self) -> Any:
        return _item(self._owner, self._key)

    def __getitem__(self, key: Any) -> Any:
        return _item(self, key)


def _item(owner: Any, key: Any) -> Any:
    container = owner.get() if type(owner) is Borrowed else owner
    if isinstance(container, dict) and key not in container:  # a `defaultdict` would add it
        raise KeyError(key)
    return container[key]


def of_a_container(borrowed: Borrowed) -> Fields:
    """Its class, and then its items, or its keys and values by turns."""

    def read() -> list[Any]:
        container = borrowed.get()
        return [
            type(container),
            *(chain.from_iterable(container.items()) if isinstance(container, dict) else container),
        ]

    def write(items: list[Any]) -> None:
        if not isinstance(container := borrowed.get(), (tuple, frozenset)):
            refill(container, zip(items[1::2], items[2::2], strict=True) if isinstance(container, dict) else items[1:])

    return Fields(read, write)


def of_cells(cells: Sequence[CellType]) -> Fields:
    def read() -> list[Any]:
        try:
            return [cell.cell_contents for cell in cells]
        except ValueError:  # a variable that has no value yet
            return [cell.cell_contents if cell != CellType() else _ABSENT for cell in cells]

    def write(items: list[Any]) -> None:
        for cell, item in zip(cells, items, strict=True):
            if item is not _ABSENT:
                cell.cell_contents = item

    return Fields(read, write)


def of_slots(value: Any, slots: Sequence[str]) -> Fields:
    def write(items: list[Any]) -> None:
        for name, item in zip(slots, items, strict=True):
            object.__setattr__(value, name, item)

    return Fields(lambda: [getattr(value, name, None) for name in slots], write)


def of_a_variable(variable: ContextVar[Any]) -> Fields:
    """Nothing is written back, since an extra run has a context of its own."""
    return Fields(lambda: (variable.get(_ABSENT),), lambda items: None)


def of_a_thread(local: threading.local) -> Fields:
    def write(items: list[Any]) -> None:
        refill(vars(local), zip(items[::2], items[1::2], strict=True))

    return Fields(lambda: [*chain.from_iterable(vars(local).items())], write)
