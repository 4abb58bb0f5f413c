"""Attributes that last for one call."""

from __future__ import annotations

from typing import Any

_ABSENT = object()


class Overlay:
    """They go into an object's `__dict__`. A module's `state_dict` is unchanged."""

    def __init__(self) -> None:
        self._hidden: list[tuple[dict[str, Any], str, Any]] = []

    def put(self, owner: object, **attributes: Any) -> None:
        state = vars(owner)
        self._hidden += [(state, name, state.get(name, _ABSENT)) for name in attributes]
        state.update(attributes)

    def undo(self) -> None:
        while self._hidden:
            state, name, value = self._hidden.pop()
            if value is _ABSENT:
                state.pop(name, None)
            else:
                state[name] = value

    def __enter__(self) -> Overlay:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()
