"""Whether a norm may run inside a kernel: its order must be known, and must have passed the self-check."""

from __future__ import annotations

from concurrent.futures import wait

import torch

from ..runtime import selfcheck
from ..runtime.device import facts
from ..runtime.launch import Launch, compile_soon
from ..runtime.orders import NoKernelOrder


def require_order(launch: Launch, rows: int, device: torch.device) -> None:
    """Raise `NoKernelOrder` or `Postponed` unless `launch` gives PyTorch's bits."""
    order = launch.order
    if order is None or facts(device).interpreted:
        return
    if reason := facts(device).unknown_order:
        raise NoKernelOrder(reason)
    compiling = compile_soon(launch, device)  # side by side with the self-check's own kernel
    try:
        holds = selfcheck.order_holds(order, rows, device)
    finally:
        wait([compiling])  # no compile outlives its call: Triton swaps the warning filters while it runs
    if not holds:
        raise NoKernelOrder(f"the self-check of {order.kind} at width {order.width} failed")
