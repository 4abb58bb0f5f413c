"""Whether a call of a model gets its sites at all.

A compiled block costs the host more than ComfyUI's own. So it can win by itself, where the GPU is behind, and yet slow
a step that the host limits. Once the blocks have chosen, a few whole calls are timed with and without them.
"""

from __future__ import annotations

from ..sites.timing import Lap, typical
from .status import NO_GAIN

# Which of the timed calls run stock. Each side gets both of a pair, such as a step's two prompts.
_ORDER = (False, True, True, False) * 2
_LOST = 256  # calls without sites, after which they are timed again


class WholeCalls:
    """Of one kind."""

    def __init__(self) -> None:
        self.text = ""  # that the node shows
        self._naps = 0  # how many of the next calls get no site
        self._laps: list[Lap] | None = []  # None once the sites have won

    def next_call(self) -> tuple[bool, bool]:
        """Whether it runs stock, and whether it is to be timed."""
        if self._laps and len(self._laps) == len(_ORDER) and all(lap.is_over() for lap in self._laps):
            self._decide(self._laps)
        if self._naps:
            self._naps -= 1
            return True, False
        if self._laps is None or len(self._laps) == len(_ORDER):
            return False, False
        return _ORDER[len(self._laps)], True

    def ran(self, lap: Lap) -> None:
        assert self._laps is not None
        self._laps.append(lap)

    def start_again(self, after_naps: int = 0) -> None:
        self._naps, self._laps = after_naps, []

    def _decide(self, laps: list[Lap]) -> None:
        fused, stock = (
            typical([lap for lap, is_stock in zip(laps, _ORDER, strict=True) if is_stock == side]).seconds()
            for side in (False, True)
        )
        self._laps = None
        if stock < fused:
            self.text = NO_GAIN
            self.start_again(_LOST)
