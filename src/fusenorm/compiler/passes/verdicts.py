"""The verdicts of the self-checks that the passes go by.

A worker cannot run a trial. It goes on as if each had passed, and then gives the graph up with a list of those that it
lacked. Its parent runs them, and sends the graph again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ...dispatch.selfcheck import Check, verdict_of
from ...runtime.waiting import Postponed
from ...runtime.workers import is_worker

lacking: dict[Any, tuple[Check, torch.device]] = {}  # in a worker, since its job began


def verdict(check: Check, device: torch.device) -> Any:
    try:
        with unset_fake_temporarily(), no_python_dispatcher():  # that would put Python in place of some kernels
            return verdict_of(check, device)
    except Postponed:
        if not is_worker():
            raise
    lacking[check.key, device] = check, device
    return check.assumed
