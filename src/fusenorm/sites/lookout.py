"""Under `compile`, sites that gain nothing leave together. A replay around one that left alone could not fuse it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled, nn

from ..runtime import waiting
from ..runtime.trace import trace
from . import slots, timing
from .attachment import Attachment
from .choosing import NO_GAIN
from .idle import CALM, FIRST_RETURN, GROWTH, NAP
from .steps import Steps


class Lookout:
    """Of a module that is the outermost site of its calls.

    The sites inside it come back for any other kind of call, and at intervals that grow. They stay once a block has
    trained, since a checkpoint's second pass must take the way of its first.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._out, self._lock = list[Attachment](), threading.Lock()
        self._verdicts: dict[Any, bool] = {}  # for a kind of call, whether nothing gains
        self._calls, self._return = 0, FIRST_RETURN
        self._calm = 0  # calls in a row that left nothing undone, and were not known to gain

    def is_idle(self) -> bool:
        """Whether the next call is likely to ask no site inside it."""
        return self._steps.stays_stock if is_grad_enabled() else bool(self._out)

    def run(self, call: Callable[[], Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_grad_enabled() or self._steps.has_begun():
            self._bring_back()
            return call()
        self._calls += 1
        if self._calls >= self._return:
            self._return, self._verdicts = self._return * GROWTH, {}
        if not (is_idle := self._verdicts.get(kind := timing.kind_of(args, kwargs))):
            self._bring_back()
        elif self._calm >= CALM:
            self._rest(module, args, kwargs)
        if is_idle is None and self._calm >= CALM:
            with trace() as calls:
                result = call()
            is_idle = self._verdicts[kind] = bool(calls) and all(each.reason == NO_GAIN for each in calls)
        else:
            result = call()
        if waiting.thread.notes:
            self._verdicts.pop(kind, None)
        self._calm = 0 if waiting.thread.notes or is_idle is False else self._calm + 1
        return result

    def _rest(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The sites inside it leave, and its own skips the next calls like this one."""
        with self._lock:
            for attachment in () if self._out else filter(None, map(Attachment.of, slots.descendants(module))):
                attachment.take_site_out()
                self._out.append(attachment)
        x = timing.first_argument(args, kwargs)
        if timing.is_told_by(x, args, kwargs) and (own := Attachment.of(module)) is not None:
            own.naps, own.nap_shape = NAP, x.shape
            self._calls += NAP - 1

    def _bring_back(self) -> None:
        if self._out:
            with self._lock:
                self._out, self._calm = [attachment for attachment in self._out if not attachment.put_site_back()], 0
