"""On which calls a way is compared with the stock code.

One pass is no proof: a first call hides whatever its values, its sizes or its Python state happen not to show. So a way
is compared on its first two calls, at new sizes, and then at intervals that grow until they cost nothing.
"""

from __future__ import annotations

from collections.abc import Hashable

from ..runtime.cache import remember
from ..runtime.trace import Call

CHECKING = Call("graph", "torch", "its stock code ran, to check the compiled code against")
_FIRST_PASSES = 2
_FIRST_INTERVAL, _GROWTH = 16, 8  # in calls
_NEW_SIZES = 8  # of which each is checked. After them, the 16th is, the 32nd, and so on
_MOST_ON_ZEROS = 16  # passes that do not count. A block may be given zeros for good


class Schedule:
    """With `every_size`, no new size goes unchecked."""

    def __init__(self, every_size: bool = False, first_passes: int = _FIRST_PASSES) -> None:
        self.passes, self._first_passes = 0, first_passes
        self._every_size, self._on_zeros = every_size, 0
        self._calls, self._next = 0, _FIRST_INTERVAL
        self._sizes: dict[Hashable, bool] = {}  # whether a call of those sizes may run unchecked
        self._new_sizes, self._waits_until = 0, 0

    def is_due(self, sizes: Hashable) -> bool:
        """Counts a call."""
        self._calls += 1
        if (trusted := self._sizes.get(sizes)) is None:
            self._new_sizes = n = self._new_sizes + 1
            trusted = remember(self._sizes, sizes, not self._every_size and n > _NEW_SIZES and n & (n - 1) != 0)
        return not trusted or self.passes < self._first_passes or self._calls >= self._next

    def is_trusted(self, sizes: Hashable) -> bool:
        """Whether a call that is due may run the way all the same, if it cannot be checked now."""
        return self.passes > 0 and (not self._every_size or self._sizes.get(sizes, False))

    def is_waiting(self) -> bool:
        return self._calls < self._waits_until

    def postpone(self) -> None:
        self._waits_until = self._calls + max(self._calls // 4, 2)

    def passed(self, sizes: Hashable, on_zeros: bool) -> None:
        if on_zeros and self._on_zeros < _MOST_ON_ZEROS:
            self._on_zeros += 1
            return
        self.passes += 1
        self._sizes[sizes] = True
        while self._next <= self._calls:
            self._next *= _GROWTH
