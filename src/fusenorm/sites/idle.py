"""Sites that gain nothing take themselves out, since even asking one costs a small model a few percent."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakSet

from torch import nn

from .attachment import Attachment

_FIRST_RETURN, _GROWTH = 256, 8  # in calls of the lookout


class Idle:
    """For one part of a model. The first of its sites to be called stays, as the lookout for the others.

    It brings them back when it gets another kind of call, and at intervals that grow.
    """

    def __init__(self) -> None:
        self._out, self._lock = WeakSet[Attachment](), threading.Lock()
        self._lookout: int | None = None  # a site goes by its id
        self._kind: Any = None  # of the lookout's latest call
        self._calls, self._return = 0, _FIRST_RETURN
        self._idle_since: dict[int, int] = {}  # in the lookout's calls
        self._has_ended = False

    def saw(self, site: object, kind: Any) -> None:
        """Any call of any site."""
        if self._lookout is None:
            self._lookout = id(site)
        if self._lookout == id(site):
            self._calls += 1
            if self._calls >= self._return or kind != self._kind:
                self._kind, self._return = kind, self._return * (_GROWTH if self._calls >= self._return else 1)
                self._bring_back()

    def end(self) -> None:
        """Once gradients are on. No site may come or go between a checkpoint's forward and its recomputation."""
        if not self._has_ended:
            self._has_ended = True
            self._bring_back()

    def was_busy(self, site: object) -> None:
        self._idle_since.pop(id(site), None)

    def was_idle(self, site: object, module: nn.Module) -> None:
        """It leaves once it has been so for a whole pass."""
        has_passed = self._idle_since.setdefault(id(site), self._calls) < self._calls
        if has_passed and id(site) != self._lookout and (attachment := Attachment.of(module)) is not None:
            with self._lock:
                if not self._has_ended:
                    attachment.take_site_out()
                    self._out.add(attachment)

    def _bring_back(self) -> None:
        with self._lock:
            self._idle_since.clear()
            self._out = WeakSet(attachment for attachment in self._out if not attachment.put_site_back())
