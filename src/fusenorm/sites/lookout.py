"""Under `compile`, sites that gain nothing leave together. A replay around one that left alone could not fuse it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import is_grad_enabled, nn

from ..runtime import waiting
from ..runtime.private import interception
from ..runtime.trace import trace
from . import slots, timing
from .attachment import Attachment
from .choosing import NO_GAIN, stock_throughout
from .idle import CALM, FIRST_RETURN, GROWTH, NAP
from .outcomes import Choice
from .pacing import leaves_of
from .steps import Steps
from .way import inner

# The most that asking costs the host: for one site whose code it has not cached, and for all as a share of its time.
_SITE_S, _SITES_SHARE = 1e-4, 0.05
_TOO_LITTLE = "its parts' ways save less than it costs to ask them all"


class Lookout:
    """Of one `compile`. It sees the calls of each outermost site, which rests unless the ways inside it pay.

    All come back for any call that is not known to be idle, and at intervals that grow. Once a block has trained,
    they leave only while the steps stay stock, since a checkpoint's second pass must take the way of its first.
    """

    def __init__(self, steps: Steps, choices: list[Choice]) -> None:
        self.choosers = WeakSet[Any]()  # each counts calls until its `review`, but hears of none while sites are out
        self._steps, self._choices, self._lock = steps, choices, threading.Lock()
        self._resting, self._out = WeakSet[Attachment](), WeakSet[Attachment]()
        self._verdicts: dict[Any, bool] = {}  # for a site and a kind of call, whether it is idle
        self._saved: dict[Any, float] = {}  # the most in one such call so far, since some may skip the blocks
        self._calls, self._return = 0, FIRST_RETURN
        self._calm = 0  # calls in a row that left nothing undone, and were not known to gain
        self._may_nap = True  # no site has had to stay, which would then be the outermost

    def is_idle(self) -> bool:
        """Whether the next call is likely to ask no site inside it."""
        return self._steps.stays_stock if is_grad_enabled() else bool(self._resting)

    def run(
        self, call: Callable[[], Any], site: Attachment, module: nn.Module, args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:  # fmt: skip
        grad_enabled, steps, calls = is_grad_enabled(), self._steps, site.calls_since_counted()
        if grad_enabled and self._resting:
            steps.stayed_stock(calls)
        if ((grad_enabled or steps.has_begun()) and not steps.stays_stock) or interception():
            self._bring_back()
            return call()
        self._calls += calls
        if self._calls >= self._return:
            self._return, self._verdicts, self._saved = self._return * GROWTH, {}, {}
            for chooser in self.choosers if self._resting else ():
                chooser.review()
        kind = timing.kind_of(tuple([x for value in (*args, *kwargs.values()) for x in leaves_of(value)]), {})
        key = id(site), grad_enabled, torch.is_autocast_enabled(), *kwargs, kind
        if not (is_idle := kind[0] is not None and self._verdicts.get(key)):
            self._bring_back()
        elif self._calm >= CALM:
            self._rest(site, module, args, kwargs)
        if is_idle:
            result = stock_throughout(module, args, kwargs, site.tally)
        elif is_idle is None:
            result = self._weighed(call, key, module, args, kwargs)
            is_idle = self._verdicts.get(key)
        else:
            result = call()
        if waiting.thread.notes:
            self._verdicts.pop(key, None)
            self._saved.pop(key, None)
        self._calm = 0 if waiting.thread.notes or is_idle is False else self._calm + 1
        return result

    def _weighed(
        self, call: Callable[[], Any], key: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call whose kind has no verdict. It gets one if the calls before it were calm."""
        is_due, inner.saved, began = self._calm >= CALM, 0.0, timing.now()
        with trace() if is_due else contextlib.nullcontext(()) as seen:
            result = call()
        saved = self._saved[key] = max(inner.saved, self._saved.get(key, 0))
        if is_due and saved:
            asking = min(_SITES_SHARE * (timing.now() - began), _SITE_S * (1 + len(_leaving(module))))
            self._verdicts[key] = saved < asking
            choice = Choice(type(module).__name__, timing.described(args, kwargs), "stock", reason=_TOO_LITTLE)
            with contextlib.suppress(ValueError):
                self._choices.remove(choice)  # an earlier verdict's
            self._choices += [choice] * (saved < asking)
        elif is_due:
            was_seen = is_grad_enabled() or bool(seen)  # a block that follows the steps records no call
            self._verdicts[key] = was_seen and all(each.reason == NO_GAIN for each in seen)
        return result

    def _rest(self, site: Attachment, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The sites inside it leave, and its own skips the next calls like this one."""
        with self._lock:
            for part in () if site in self._resting else _leaving(module):
                part.take_site_out()
                self._out.add(part)
                self._may_nap &= part.idle_forward is not None
            self._resting.add(site)
            if self._may_nap and timing.is_told_by(timing.first_argument(args, kwargs), args, kwargs):
                site.nap(NAP, args, kwargs)

    def _bring_back(self) -> None:
        if self._resting:
            with self._lock:
                for site in self._resting:
                    site.naps = 0
                self._out = WeakSet(part for part in self._out if not part.put_site_back())
                self._resting, self._calm, self._may_nap = WeakSet(), 0, True


def _leaving(module: nn.Module) -> list[Attachment]:
    """In training, the last block of each class stays. It asks nothing in a step, but brings the others back for
    inference that passes the outermost `forward` by, as PEFT's `generate` does.
    """
    parts = [(type(part), own) for part in slots.descendants(module) if (own := Attachment.of(part))]
    staying = {cls: own for cls, own in parts if own.follows and is_grad_enabled()}
    return [own for cls, own in parts if own is not staying.get(cls)]
