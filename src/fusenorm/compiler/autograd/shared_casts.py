"""Autocast casts a weight once for its whole region, so the gradients of all its readers are added in 16 bits.

Any code in the region may become such a reader, on any step. So compiled code does not cast these weights. It is given
autocast's own casts in their place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_DIMENSIONS = 8  # more than a weight has


def may_be_cast_once(t: Tensor) -> bool:
    kind = t.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and torch.is_autocast_cache_enabled() and t.dtype == torch.float32


def with_casts(inputs: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """The inputs, real or fake, with autocast's cast for each weight at these positions. Those are on one device."""
    given = list(inputs)
    for i, cast in zip(positions, casts_of([given[i] for i in positions]), strict=True):
        given[i] = cast
    return given


def casts_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """PyTorch has no call that gives them. But a product with an empty factor launches nothing, and saves the cast."""
    if not weights:
        return []
    device, saved = weights[0].device, list[Tensor]()
    dtype = torch.get_autocast_dtype(device.type)
    factor = torch.empty(0, *[1] * (_DIMENSIONS - 1), device=device, dtype=dtype, requires_grad=True)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        for weight in weights:
            torch.linalg.vecdot(weight, factor)
    return [t for t in saved if t.ndim < _DIMENSIONS]
