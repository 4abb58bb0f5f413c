"""A module that is compiled whole, around blocks that can be compiled too. They serve the calls that pass it by."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..runtime.trace import Tally
from .choosing import wants_gradient
from .site import ask
from .way import PASS, Way


class _Thread(threading.local):
    is_covered = False


_thread = _Thread()


def covering(way: Way, is_whole: Callable[[], bool]) -> Way:
    """The outer module's way. Until it is ready the blocks run their stock code, so that none is compiled in vain.

    They keep a call that needs a gradient, since a user may want that of any tensor between them.
    """

    def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        if not is_whole() or (torch.is_grad_enabled() and wants_gradient(module, args, kwargs)):
            return PASS
        before, _thread.is_covered = _thread.is_covered, True
        try:
            return ask([way], module, args, kwargs, tally)
        finally:
            _thread.is_covered = before

    return run


def stock_if_covered(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    """A block's first way."""
    return type(module).forward(module, *args, **kwargs) if _thread.is_covered else PASS
