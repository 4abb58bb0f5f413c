"""Runs of rows that each take one row of a table, as an index per row."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Segment(NamedTuple):
    start: int
    stop: int
    row: int


def layers_of(op: str, segments: Iterable[Sequence[int]], x: Tensor, rows: int) -> list[list[Segment]]:
    """The segments that are not empty, in layers that have no overlap and apply one after another."""
    layers: list[list[Segment]] = []
    for given in segments:
        try:
            start, stop, row = map(operator.index, given)
        except (TypeError, ValueError):
            raise TypeError(f"{op}: segments must hold three integers each, not {given!r}") from None
        if 0 <= stop <= start:
            continue
        if min(start, stop) < 0 or stop > len(x):
            raise ValueError(f"{op}: segments holds {(start, stop, row)}, which is outside x of shape {list(x.shape)}")
        if not -rows <= row < rows:
            raise ValueError(f"{op}: segments holds {(start, stop, row)}, but shift and scale have {rows} rows")
        below = [i for i, layer in enumerate(layers) if any(s.start < stop and start < s.stop for s in layer)]
        if (level := below[-1] + 1 if below else 0) == len(layers):
            layers.append([])
        layers[level].append(Segment(start, stop, row % rows))
    return layers


def index_of(layer: Sequence[Segment], x: Tensor, elsewhere: int | None) -> Tensor:
    """[1, N]. It is filled on the device, because a copy from the host would synchronise.

    `elsewhere` is the row for what the layer does not cover, and None if it covers everything.
    """
    background = layer[0].row if elsewhere is None else elsewhere
    index = torch.full((1, len(x)), background, dtype=torch.int32, device=x.device)
    for start, stop, row in layer:
        if row != background:
            index[:, start:stop].fill_(row)
    return index
