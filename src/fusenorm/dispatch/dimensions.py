"""Along which dimensions a call can be cut into independent parts, and where each operand has those dimensions.

An axis is a dimension of the call's first result, counted from the end as in broadcasting.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..runtime.layout import Shape


class Dimensions(NamedTuple):
    results: dict[str, Shape]  # in the order returned. One that can have a destination goes by that field's name
    free: list[int]  # the axes that can be cut. Every result spans them
    special: dict[str, tuple[int | None, ...]]  # for operands that broadcast otherwise: each dimension's axis
    offsets: tuple[tuple[str, int], ...] = ()  # (option, axis): a rank adds where its part starts to that option

    def spanned(self, field: str, shape: Sequence[int]) -> dict[int, int]:
        """For each free axis along which an operand or result is not broadcast, its dimension there."""
        axes, whole = self.special.get(field), next(iter(self.results.values()))
        found = {}
        for dim in range(len(shape)):
            axis = dim - len(shape) if axes is None else axes[dim - len(shape)]
            if axis is not None and axis in self.free and shape[dim] == whole[axis]:
                found[axis] = dim
        return found
