"""Timing whole passes with and without the ways whose own laps leave a doubt.

Where the host is the limit, a lap misses what a way does to the code around it. In Qwen3's decode the attention wins
its laps by 1.1x. Fused alone it makes a step 5% longer, and together with the norms 6% shorter.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import cycle

from ..runtime import waiting
from . import timing

_ORDER = True, False, False, True  # which timed passes fuse. Each side gets both of a step's two prompts
_MARGIN = 1.02  # by which the fused pass of a pair must win
_LEAD = 4  # a trial ends once one side has won so many pairs more than the other
_MOST_PASSES = 32  # or else after these, timed or not
_MOST_CALLS = 2048  # of such ways in one pass. With more, the first site is not one that every pass calls
_LEAST_SHARE = 0.01  # of a pass, that the laps must promise to save. Less would be lost in the noise


class Passes:
    """Of one kind. A pass lasts from one call of the model's first site to the next."""

    def __init__(self) -> None:
        self.is_open = False  # a trial is under way
        self.fuses: bool | None = None  # whether this pass takes the ways. None leaves that to each one's laps
        self._entrants: set[Hashable] = set()
        self._seconds, self._count = list[float](), 0
        self._began: float | None = None  # if the running pass is to count
        self._stalls, self._calls, self._promised = 0, 0, 0.0

    def enter(self, winner: Hashable, saving: float) -> bool:
        """On each call that has a doubtful winner. Returns whether that is a new one, which starts the trial again."""
        if is_new := winner not in self._entrants:
            self._entrants.add(winner)
            self.is_open, self._seconds, self._count, self._began = True, [], 0, None
        if self.is_open:
            self._calls, self._promised = self._calls + 1, self._promised + saving
            waiting.note(waiting.TIMED)
            if self._calls > _MOST_CALLS:
                self.is_open, self.fuses = False, None
        return is_new

    def disturb(self) -> None:
        self._began = None

    def begin(self) -> None:
        self.fuses, self._count = _ORDER[len(self._seconds) % len(_ORDER)], self._count + 1
        self._began, self._stalls, self._calls, self._promised = timing.now(), waiting.thread.stalls, 0, 0.0

    def end(self) -> None:
        seconds, is_negligible = self._seconds, False
        if self._began is not None and self._stalls == waiting.thread.stalls:
            seconds.append(timing.now() - self._began)
            is_negligible = len(seconds) > 1 and self._promised < _LEAST_SHARE * min(seconds)
        fused, stock = ([s for s, fuses in zip(seconds, cycle(_ORDER)) if fuses == side] for side in (True, False))
        lead = sum(1 if theirs > _MARGIN * ours else -1 for ours, theirs in zip(fused, stock, strict=False))
        if is_negligible or abs(lead) >= _LEAD or self._count >= _MOST_PASSES:
            self.is_open, self.fuses = False, None if is_negligible or not stock else lead > 0
