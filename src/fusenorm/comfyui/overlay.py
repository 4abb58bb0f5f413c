"""Attributes that last for one call."""

from __future__ import annotations

from typing import Any

from torch import nn

_ABSENT = object()


class Overlay:
    """They go into a module's `__dict__`, where they hide a method or a parameter. Its `state_dict` is unchanged."""

    def __init__(self) -> None:
        self._hidden: list[tuple[dict[str, Any], str, Any]] = []

    def put(self, module: nn.Module, **attributes: Any) -> None:
        state = vars(module)
        self._hidden += [(state, name, state.get(name, _ABSENT)) for name in attributes]
        state.update(attributes)

    def __enter__(self) -> Overlay:
        return self

    def __exit__(self, *error: object) -> None:
        while self._hidden:
            state, name, value = self._hidden.pop()
            if value is _ABSENT:
                state.pop(name, None)
            else:
                state[name] = value
