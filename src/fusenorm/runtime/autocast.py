"""Switching autocast for fusenorm's own work, and asking whether it keeps its casts of weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

# PyTorch 2.10 keeps one in inference mode too. One that it makes with gradients off then passes none on to its weight.
KEEPS_CASTS_IN_ANY_MODE = torch.__version__.startswith("2.10.")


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


def is_any_on() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def may_keep_casts() -> bool:
    """Of the fp32 weights that need a gradient, until its outermost region ends."""
    return KEEPS_CASTS_IN_ANY_MODE or not torch.is_inference_mode_enabled()


def keeps_casts() -> bool:
    return is_any_on() and torch.is_autocast_cache_enabled() and may_keep_casts()


def is_in_a_region() -> bool:
    """One that is not enabled counts too, since it keeps the casts of the regions inside it."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 or is_any_on()


@contextlib.contextmanager
def as_in_a_region() -> Iterator[None]:
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.autocast_decrement_nesting()
