"""Whether a kernel may stand in for PyTorch: it must pass its self-check, unless the user has waived that."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..eager.orders import NoKernelOrder
from ..runtime.device import facts
from ..runtime.launch import Launch, compiled_for
from ..runtime.threads import alongside
from .core import forget_plans
from .selfcheck import Check, verdict_of

_WAIVED = "exact=False, so the kernel was not checked against PyTorch"
_exact = True


class Allowed(NamedTuple):
    verdict: Any  # of the check
    note: str  # the reason that `trace` shows beside the "kernel" path. It is empty unless the check was waived


def configure(*, exact: bool) -> None:
    """Set, for the whole process, whether results must have eager PyTorch's bits.

    Args:
        exact: True at first. False allows the single kernel on a device where PyTorch's summation order is unknown or
            fails the self-check, such as an AMD GPU. The kernel still rounds wherever eager does, but sums in NVIDIA's
            order, so a few results may differ in their last bit.
    """
    global _exact
    if not isinstance(exact, bool):
        raise TypeError(f"configure: exact must be True or False, not {exact!r}")
    _exact = exact
    forget_plans()


def require(check: Check, device: torch.device, launches: Sequence[Launch] = ()) -> Allowed:
    """Raises `NoKernelOrder` if the check fails, and `Postponed` if it cannot run now.

    The caller's `launches` are compiled on other threads meanwhile, since the trial has a kernel of its own to compile.
    """
    if not _exact:
        return Allowed(check.assumed, _WAIVED)
    if check.sums and (reason := facts(device).unknown_order):
        raise NoKernelOrder(reason)
    with alongside([partial(compiled_for, launch, device) for launch in launches if not facts(device).interpreted]):
        if not (verdict := verdict_of(check, device)):
            raise NoKernelOrder(f"the self-check of {check.name} failed")
    return Allowed(verdict, "")
