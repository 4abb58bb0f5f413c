"""What a site asks of each way of running its module."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from ..runtime.trace import Tally


class Declined(NamedTuple):
    """A way's answer to a call that it does not take. It has run nothing. With no reason, nothing is reported."""

    reason: str


PASS = Declined("")

# Takes the module, the call's arguments and the site's tally. Returns the call's result, or `Declined`.
Way = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Tally], Any]
# What Dynamo traces in a site's place. It takes the module and the call's arguments.
Traced = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class Rule(enum.Enum):
    """What an outer site asks of the sites inside it."""

    CHOOSE = enum.auto()  # each times its ways, and takes the fastest
    FIRST = enum.auto()  # the outer way is timed as a whole, so each takes its first
    LEAST_GPU_TIME = enum.auto()  # a CUDA graph will replay them, so the host's time is nothing
    STOCK = enum.auto()


class _Inner(threading.local):
    rule = Rule.CHOOSE
    is_in_step = False  # the call is not timed, so every rank compiles and checks at the same moments
    saved = 0.0  # seconds, that the ways taken have saved by their laps. The `Lookout` reads it, and begins it anew


inner = _Inner()
CHOOSE, FIRST, LEAST_GPU_TIME, STOCK = Rule  # a global is read several times as quickly as a member


@contextlib.contextmanager
def inner_sites(rule: Rule) -> Iterator[None]:
    before, inner.rule = inner.rule, rule
    try:
        yield
    finally:
        inner.rule = before
