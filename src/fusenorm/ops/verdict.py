"""Whether a norm may run inside a kernel: its order must be known, and must have passed the self-check."""

from __future__ import annotations

from functools import partial

import torch

from ..runtime import selfcheck
from ..runtime.device import facts
from ..runtime.launch import Launch, compiled_for
from ..runtime.orders import NoKernelOrder
from ..runtime.threads import alongside


def require_order(launch: Launch, rows: int, device: torch.device) -> None:
    """Raise `NoKernelOrder` or `Postponed` unless `launch` gives PyTorch's bits."""
    order = launch.order
    if order is None or facts(device).interpreted:
        return
    if reason := facts(device).unknown_order:
        raise NoKernelOrder(reason)
    with alongside([partial(compiled_for, launch, device)]):  # the self-check has a kernel of its own to compile
        holds = selfcheck.order_holds(order, rows, device)
    if not holds:
        raise NoKernelOrder(f"the self-check of {order.kind} at width {order.width} failed")
