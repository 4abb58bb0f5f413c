"""How the kernel divides a convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

STRIP = 64  # pixels in a line, which are the rows of one matrix instruction
PITCH = 72  # pixels in a line of a halo. It needs two more than a strip, and the copy engine moves eight at least
GROUPS = 2  # of four warps that multiply
TAPS = 9  # in one frame
BLOCKS = (64, 32)  # the channels that cuDNN's kernels take at a time

_NARROW, _WIDE = ((8,), (16,), (32,)), ((64,), (64, 32), (128,), (128, 64))
_MOST_SUMS = 384  # for each pixel of a strip, in the registers of one group
_MOST_STRIPS, _MOST_HALOS, _MOST_TAPS = 4, 3, 2 * TAPS
_FEWEST_HALOS, _FEWEST_TAPS = 2, 3
_SHARED_BYTES = 222 * 1024  # the barriers and the store need 5 KiB more
_SHARED_RATE, _CACHE_RATE = 128, 24  # the bytes that a multiprocessor can read in one cycle


class Sizes(NamedTuple):
    """`lines` and `pixels` are the result's height and width, or the other way round if its strips are upright."""

    tiles: Any
    filters: Any
    frames: Any
    lines: Any
    pixels: Any
    channels: Any
    depth: Any  # of a filter, in frames
    earlier: Any  # how many of the input's frames come before x's
    padding: tuple[Any, ...]  # before the first frame, line and pixel
    steps: tuple[Any, ...]  # in a halo, to the next tap in height and in width


@dataclass(frozen=True)
class Tiling:
    """Only `block` changes a result."""

    block: int
    filters: tuple[int, ...]  # of a tile, in parts that are powers of two
    strips: int  # of each group
    halos: int  # buffers
    taps: int  # likewise

    @property
    def width(self) -> int:
        return sum(self.filters)

    @property
    def parts(self) -> int:
        return len(self.filters)

    def tiles(self, filters: int, frames: int, lines: int, pixels: int) -> int:
        return frames * math.prod(map(_covering, (filters, lines, pixels), (self.width, GROUPS * self.strips, STRIP)))

    def cycles(self) -> float:
        """For one tap and 16 channels of a tile: the most that the tensor cores, shared memory or the cache need."""
        strips = GROUPS * self.strips
        loaded = 32 * (self.width + (strips + 2) * PITCH / TAPS)
        read = 32 * strips * (self.parts * STRIP + self.width)
        return max(strips * self.width / 2, (read + loaded) / _SHARED_RATE, loaded / _CACHE_RATE)


def tilings(block: int, filters: int) -> Iterator[Tiling]:
    """Those that fit the registers and shared memory."""
    for parts in [parts for parts in _NARROW if filters <= parts[0]][:1] or _WIDE:
        tap = 2 * block * sum(parts)
        for strips in range(min(_MOST_SUMS // sum(parts), _MOST_STRIPS), 0, -1):
            halo = 2 * block * (GROUPS * strips + 2) * PITCH
            halos = max(min((_SHARED_BYTES - TAPS * tap) // halo, _MOST_HALOS), _FEWEST_HALOS)
            if (taps := min((_SHARED_BYTES - halos * halo) // tap, _MOST_TAPS)) >= _FEWEST_TAPS:
                yield Tiling(block, parts, strips, halos, taps)


def quickest(block: int, filters: int, frames: int, height: int, width: int, processors: int) -> tuple[Tiling, bool]:
    """The tiling, and whether its strips run down the columns."""

    def cycles(choice: tuple[Tiling, bool]) -> float:
        tiling, is_upright = choice
        tiles = tiling.tiles(filters, frames, *((width, height) if is_upright else (height, width)))
        return _covering(tiles, processors) * tiling.cycles()

    return min(((tiling, is_upright) for tiling in tilings(block, filters) for is_upright in (False, True)), key=cycles)


def _covering(size: int, piece: int) -> int:
    return -(-size // piece)
