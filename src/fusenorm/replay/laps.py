"""The timed calls by which a replay is tried, and then kept or given up."""

from __future__ import annotations

from typing import NamedTuple

from ..sites.timing import Lap, are_enough, typical

# Of a call's time, from which a replay is tried. A way that shortens the GPU's work can double the share, and may
# then win only inside a replay.
_HOST_SHARE = 0.4
_FIRST = 2  # laps of each side, ahead of a recording
_WIDE_GAIN = 2  # for the host, that no drift of its speed explains
# Laps flatter a replay's cost to the host by about this, since the stock code's pay for the sites inside it. GPT-2's
# blocks win theirs by 1.43x, and the model is 1.13x.
_FLATTERY = 1.25


class Verdict(NamedTuple):
    speed_up: float  # over the stock code, as measured
    gain: float  # that can be relied on, over the inner sites' ways too
    saving: float  # seconds that can be relied on, against the stock code


class Laps:
    """Of one kind of call. Two run as they are, and if the host limits them, two of the stock code follow."""

    def __init__(self) -> None:
        self._plain, self._stock = list[Lap](), list[Lap]()
        self.forget_replays()

    def forget_replays(self) -> None:
        self._replayed, self._between = list[Lap](), list[Lap]()  # the stock code's come between the replay's

    def is_stocks_turn(self) -> bool:
        return len(self._plain) >= _FIRST and all(lap.is_over() for lap in self._plain)

    def ran(self, lap: Lap, is_stock: bool) -> None:
        if self._replayed:
            self._between.append(lap)
        elif len(laps := self._stock if is_stock else self._plain) < _FIRST:
            laps.append(lap)

    def quickest(self) -> Lap | None:
        """Of the first ones, once the GPU has got that far."""
        is_known = self.is_stocks_turn() and all(lap.is_over() for lap in self._stock)
        return min(self._plain + self._stock, key=lambda lap: lap.whole) if is_known else None

    def has_the_first(self) -> bool:
        return len(self._stock) >= _FIRST

    def lack_a_replay(self) -> bool:
        return not are_enough(self._replayed)

    def replayed(self, lap: Lap) -> None:
        self._replayed.append(lap)

    def lack_the_stock_code(self) -> bool:
        """Unless the replay wins widely, the two take turns."""
        if not self._stock or len(self._between) >= len(self._replayed):
            return False
        return _WIDE_GAIN * min(lap.host for lap in self._replayed) > min(lap.host for lap in self._stock)

    def verdict(self) -> Verdict | None:
        """None until the GPU has got that far."""
        if not self._stock or not all(lap.is_over() for lap in self._replayed + self._between):
            return None
        stock, replayed = typical(self._between or self._stock).seconds(), typical(self._replayed)
        cost = max(replayed.seconds(), _FLATTERY * replayed.host)
        left_by_the_ways = min(typical(self._plain).seconds() / typical(self._stock).seconds(), 1)
        return Verdict(stock / replayed.seconds(), stock * left_by_the_ways / cost, stock - cost)


def is_limited_by_the_host(lap: Lap) -> bool:
    return lap.kept_up and lap.host >= _HOST_SHARE * lap.whole
