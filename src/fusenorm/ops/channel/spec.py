"""The compile-time options of the channel norm's kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ...kernels.spec import Order, Piece


@dataclass(frozen=True)
class ChannelTiling:
    """A program holds all channels of `rows` pixels.

    PyTorch may sum the channels in several equal runs, each in `order`, and add up those sums from left to right.
    """

    order: Order
    runs: int
    pieces: tuple[Piece, ...]  # of one run
    rows: int
    warps: int
