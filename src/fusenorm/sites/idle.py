"""Sites that gain nothing take themselves out, since even asking one costs a small model a few percent."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import nn

from ..runtime import waiting
from . import slots
from .attachment import Attachment
from .passes import Passes

_BUSY = sys.maxsize
FIRST_RETURN, GROWTH = 256, 8  # in calls of the lookout
CALM, NAP = 16, 31  # likewise


class Idle:
    """For one part of a model. The first of its sites to be called stays, as the lookout for the others.

    A site is out for the kinds of the lookout's calls under which it has been idle. It comes back for any other, and at
    intervals that grow.
    """

    def __init__(self) -> None:
        self._have_left, self._lock = WeakKeyDictionary[Attachment, int](), threading.Lock()
        self._lookout: int | None = None  # a site goes by its module's id
        self._kind: Any = None  # of the lookout's latest call
        self._calls, self._return = 0, FIRST_RETURN
        self._stirred_at = 0  # when a kind last came that the lookout was not known to be idle on
        self._calm_kinds: set[Any] = set()  # each has come long after that, as the steps after a prompt do
        self._parts_left: set[Any] = set()  # kinds for which the sites inside the lookout are out
        self._napping: Callable[[], Attachment | None] = lambda: None  # the lookout's
        self._idle_since: dict[tuple[Any, int], int] = {}  # for such a kind and a site, in the lookout's calls
        self._passes = defaultdict[Any, Passes](Passes)
        self.passes = Passes()  # of that latest kind

    def saw(self, module: nn.Module, kind: Any) -> bool:
        """Whether its site is the lookout, which must then report every call."""
        if self._lookout is None:
            self._lookout = id(module)
        if self._lookout != id(module):
            return False
        self._calls += attachment.calls_since_counted() if (attachment := self._napping()) else 1
        if self.passes.is_open:
            self.passes.end()
        if self._calls >= self._return:
            self._return, self._kind, self._idle_since = self._return * GROWTH, None, {}
            self._calm_kinds = set()
        if kind != self._kind:
            self._kind, self.passes = kind, self._passes[kind]
            self._stirred_at = self._stirred_at if self._is_idle(id(module)) else self._calls
            self._move_sites()
        if self.passes.is_open:
            self.passes.begin()
        return True

    def nap(self, lookout: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], with_its_parts: bool) -> int:
        """Let an idle lookout skip some calls like this one, if more are likely to follow. Returns how many.

        Its path is long and runs once in a pass, so the host has none of it cached. `with_its_parts` says that the
        sites inside it are asked nothing on such a call, so they leave.
        """
        if self._calls >= self._stirred_at + CALM:
            self._calm_kinds.add(self._kind)
        if self._kind not in self._calm_kinds or (attachment := Attachment.of(lookout)) is None:
            return 0
        if with_its_parts and self._kind not in self._parts_left:
            self._parts_left.add(self._kind)
            for part in filter(Attachment.of, slots.descendants(lookout)):
                self._idle_since[self._kind, id(part)] = self._calls
                self._take_out(part)
        self._napping = ref(attachment)
        return attachment.nap(NAP, args, kwargs)

    def fuses(self, winner: Hashable, saving: float) -> bool | None:
        """As `Passes.fuses`, for a call with a doubtful winner. A new one may make an idle site worth its place."""
        if self.passes.enter(winner, saving):
            known = self._idle_since.copy().items()
            self._idle_since = {(kind, site): at for (kind, site), at in known if kind != self._kind or at == _BUSY}
            self._move_sites()
            if lookout := self._napping():
                lookout.naps = 0
        return self.passes.fuses

    def was_busy(self, module: nn.Module) -> None:
        """It stays until the next return, since the lookout's kind may not tell this call from its idle ones."""
        self._idle_since[self._kind, id(module)] = _BUSY

    def was_idle(self, module: nn.Module) -> None:
        """Its site leaves once it has been so for a whole pass. Only then do the sites inside it begin their trials."""
        now = self._calls + (lookout.napped if (lookout := self._napping()) else 0)
        is_new = (key := (self._kind, id(module))) not in self._idle_since
        passes = now - self._idle_since.setdefault(key, now)
        if id(module) == self._lookout:
            return
        if (is_new or passes == 1) and any(map(Attachment.of, slots.descendants(module))):
            waiting.note(waiting.TIMED)
        if passes > 0:
            self._take_out(module)

    def _is_idle(self, site: int) -> bool:
        return self._idle_since.get((self._kind, site), _BUSY) < _BUSY

    def _take_out(self, module: nn.Module) -> None:
        if (attachment := Attachment.of(module)) is not None:
            with self._lock:
                attachment.take_site_out()
                self._have_left[attachment] = id(module)

    def _move_sites(self) -> None:
        """In or out, for the latest kind. To ask each once more would slow the first step after every prompt."""
        with self._lock:
            for attachment, site in list(self._have_left.items()):
                if attachment.idle_forward is not None:
                    if not self._is_idle(site) and attachment.put_site_back():
                        self._parts_left.clear()
                elif attachment.pacing is None and self._is_idle(site):  # or else `compile` has taken it over
                    attachment.take_site_out()
