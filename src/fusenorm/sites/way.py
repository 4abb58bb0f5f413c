"""What a site asks of each way of running its module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ..runtime.trace import Tally


class Declined(NamedTuple):
    """A way's answer to a call that it does not take. It has run nothing."""

    reason: str


# Takes the module, the call's arguments and the site's tally. Returns the call's result, or `Declined`.
Way = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Tally], Any]
# What Dynamo traces in a site's place. It takes the module and the call's arguments.
Traced = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
