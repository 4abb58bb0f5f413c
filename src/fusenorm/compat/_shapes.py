"""Shape checks and views that the adapters share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..dispatch.overlap import Footprint, overlaps_itself


def require_rank(op: str, name: str, t: Tensor, layout: str) -> None:
    """`layout` names the dimensions, as in "[B, L, C]"."""
    if t.ndim != layout.count(",") + 1:
        raise ValueError(f"{op}: {name} must be {layout}, but its shape is {list(t.shape)}")


def require_integers(op: str, name: str, values: Any) -> list[int]:
    try:
        return [int(value) for value in values]
    except (TypeError, ValueError):
        raise TypeError(f"{op}: {name} must be a sequence of integers, not {values!r}") from None


def require_writable(op: str, x: Tensor, name: str = "x") -> None:
    if not torch.compiler.is_compiling() and not x.is_contiguous() and overlaps_itself(Footprint.of(x)):
        raise ValueError(f"{op}: {name} overlaps itself: shape {list(x.shape)}, strides {list(x.stride())}")


def by_frames(op: str, x: Tensor, given: Mapping[str, Tensor], arrange: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """x [B, L, C] viewed as [B, F, L / F, C], followed by tables that broadcast to that.

    Once arranged, a table is [B or 1, F, 1, C] with a row per frame, or else expands to x's shape.
    """
    (batch, length, width), tables, frames = x.shape, {name: arrange(t) for name, t in given.items()}, 1
    for name, t in tables.items():
        framed = t.ndim == 4 and t.shape[2] == 1 and (length % t.shape[1] if t.shape[1] else length) == 0
        target = (batch, t.shape[1], 1, width) if framed else (batch, length, width)
        if t.ndim > len(target) or any(n != 1 and n != m for n, m in zip(t.shape[::-1], target[::-1], strict=False)):
            hint = ": the number of frames must divide the length" if t.ndim == 4 and not framed else ""
            raise ValueError(
                f"{op}: {name} of shape {list(given[name].shape)} does not fit x of shape {list(x.shape)}{hint}"
            )
        if framed and t.shape[1] != 1 and t.shape[1] != frames:  # torch.compile cannot take the lcm of symbols
            frames = t.shape[1] if frames == 1 else math.lcm(frames, t.shape[1])

    def view(t: Tensor) -> Tensor:
        if t.ndim == 4:
            return t if t.shape[1] == 1 or t.shape[1] == frames else t.repeat_interleave(frames // t.shape[1], 1)
        if t.ndim < 2:
            return t
        return torch.unflatten(t, -2, (frames, length // max(frames, 1)) if t.shape[-2] == length else (1, 1))

    return [view(t) for t in (x, *tables.values())]
