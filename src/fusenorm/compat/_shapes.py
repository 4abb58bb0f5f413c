"""Shape checks and views that the adapters share."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor


def require_rank(op: str, name: str, t: Tensor, layout: str) -> None:
    """`layout` names the dimensions, as in "[B, L, C]"."""
    if t.ndim != layout.count(",") + 1:
        raise ValueError(f"{op}: {name} must be {layout}, but its shape is {list(t.shape)}")


def by_frames(op: str, x: Tensor, tables: Mapping[str, Tensor]) -> list[Tensor]:
    """x [B, L, C] viewed as [B, F, L / F, C], followed by tables that broadcast to that.

    A table is [B or 1, F, 1, C] with a row per frame, or else expands to x's shape.
    """
    batch, length, width = x.shape
    for name, t in tables.items():
        framed = t.ndim == 4 and t.shape[2] == 1 and t.shape[1] > 0 and length % t.shape[1] == 0
        target = (batch, t.shape[1], 1, width) if framed else (batch, length, width)
        if t.ndim > len(target) or any(n not in (1, m) for n, m in zip(t.shape[::-1], target[::-1], strict=False)):
            hint = ": the number of frames must divide the length" if t.ndim == 4 and not framed else ""
            raise ValueError(f"{op}: {name} of shape {list(t.shape)} does not fit x of shape {list(x.shape)}{hint}")
    frames = math.lcm(*(t.shape[1] for t in tables.values() if t.ndim == 4))

    def view(t: Tensor) -> Tensor:
        if t.ndim == 4:
            return t if t.shape[1] in (1, frames) else t.repeat_interleave(frames // t.shape[1], 1)
        if t.ndim < 2:
            return t
        return torch.unflatten(t, -2, (frames, length // frames) if t.shape[-2] == length else (1, 1))

    return [view(t) for t in (x, *tables.values())]
