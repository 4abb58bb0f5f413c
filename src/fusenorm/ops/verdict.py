"""Whether a kernel may stand in for PyTorch: its arithmetic must be known, and must have passed the self-check.

Each `require_` function raises `NoKernelOrder` or `Postponed` if not. It returns the reason that `trace()` shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..reference import Arithmetic
from ..runtime import selfcheck
from ..runtime.device import facts
from ..runtime.launch import Launch, compiled_for
from ..runtime.orders import NoKernelOrder
from ..runtime.threads import alongside
from .dispatch import forget_plans

_WAIVED = "exact=False, so the kernel was not checked against PyTorch"
_exact = True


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


def require_order(launch: Launch, rows: int, device: torch.device) -> str:
    if (order := launch.order) is None:
        return ""
    holds = partial(selfcheck.order_holds, order, rows, device)
    return _require(f"{order.kind} at width {order.width}", holds, [launch], device)


def require_weight_norm(launches: Sequence[Launch], last: bool, backward: bool, device: torch.device) -> str:
    holds = partial(selfcheck.weight_norm_holds, last, backward, device)
    return _require(selfcheck.weight_norm_name(last, backward), holds, launches, device)


def require_arithmetic(arithmetic: Arithmetic, device: torch.device) -> str:
    if arithmetic == "separate":
        return ""
    if _exact and not selfcheck.arithmetic_holds(arithmetic, device):
        raise NoKernelOrder(f"the self-check of {arithmetic} RoPE failed")
    return "" if _exact else _WAIVED


def _require(name: str, holds: Callable[[], bool], launches: Sequence[Launch], device: torch.device) -> str:
    if not _exact:
        return _WAIVED
    if reason := facts(device).unknown_order:
        raise NoKernelOrder(reason)
    if not facts(device).interpreted:
        # The self-check has a kernel of its own to compile.
        with alongside([partial(compiled_for, launch, device) for launch in launches]):
            if not holds():
                raise NoKernelOrder(f"the self-check of {name} failed")
    return ""
