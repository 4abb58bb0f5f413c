"""A module that is compiled whole, around blocks that can be compiled too. They serve the calls that pass it by."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from ..runtime.trace import Tally
from .site import ask
from .way import Declined, Way

_PASS = Declined("")


class _Thread(threading.local):
    is_covered = False


_thread = _Thread()


def covering(way: Way, is_whole: Callable[[], bool]) -> Way:
    """The outer module's way. Until it is ready the blocks run their stock code, so that none is compiled in vain."""

    def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        before, _thread.is_covered = _thread.is_covered, is_whole()
        try:
            return ask([way], module, args, kwargs, tally)
        finally:
            _thread.is_covered = before

    return run


def stock_if_covered(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    """A block's first way."""
    return type(module).forward(module, *args, **kwargs) if _thread.is_covered else _PASS
