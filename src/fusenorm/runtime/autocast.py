"""Switching autocast for fusenorm's own work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def autocast_to(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """None turns it off. Unlike `torch.autocast`, it leaves no mark in a traced graph, and keeps the cached casts.

    All threads share those, and whether two readers of a weight share its cast decides how their gradients are added.
    """
    was_enabled, old = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    torch.set_autocast_enabled(device_type, dtype is not None)
    torch.set_autocast_dtype(device_type, dtype or old)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, was_enabled)
        torch.set_autocast_dtype(device_type, old)
