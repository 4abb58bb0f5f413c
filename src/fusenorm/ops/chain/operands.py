"""The operands and options of a chain, and the layouts of its results."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...dispatch.operands import Roles
from ...dispatch.samples import Cut, Layouts, resized
from ...runtime.layout import Memory
from .program import Chain, Frame, chain_of, dtype_named

MOST_OPERANDS = 24
ROLES = Roles(leaders=("x0",), masks=True)
_FIELDS = [f"x{i}" for i in range(MOST_OPERANDS)]
ChainOperands = collections.namedtuple("ChainOperands", _FIELDS, defaults=[None] * MOST_OPERANDS)  # type: ignore[misc]


class ChainOptions(NamedTuple):
    op: str
    text: str


class Extents(NamedTuple):
    """A chain at the sizes of one call."""

    sizes: list[list[int]]  # of each loop's axes
    results: list[Memory]
    starts: list[dict[int, int]]  # for each loop: where its part of each result begins, along `Result.along`


def check_chain(options: ChainOptions, operands: Any) -> None:
    """There is nothing to check: the compiler wrote the text for these operands."""


def extents_of(chain: Chain, tensors: Sequence[Tensor | Memory | None]) -> Extents:
    """It reads no address, and the sizes may be symbolic."""
    shapes = [t.shape for t in tensors if t is not None]
    sizes, whole = [loop.resolved(shapes) for loop in chain.loops], dict[int, list[int]]()
    starts: list[dict[int, int]] = [{} for _ in chain.loops]
    for loop, own, start in zip(chain.loops, sizes, starts, strict=True):
        for _, result, frame in loop.stores:
            shape, along = shape_of(frame, own), chain.results[result].along
            if along is not None and result in whole:
                start[result] = whole[result][along]
                shape[along] += start[result]
            whole[result] = shape
    results = []
    for i, (dtype, order, _) in enumerate(chain.results):
        strides = {d: math.prod(whole[i][e] for e in order[place + 1 :]) for place, d in enumerate(order)}
        results.append(Memory(tuple(whole[i]), tuple(strides[d] for d in sorted(order)), dtype_named(dtype)))
    return Extents(sizes, results, starts)


def shrunk_chain(options: ChainOptions, layouts: Layouts, cut: Cut) -> tuple[ChainOptions, Layouts]:
    """For `Operation.shrunk`. A dimension of an operand can be the product of several axes, so the axes are cut."""
    chain, loops, shapes = chain_of(options.text), [], dict[str, list[int]]()
    for loop, sizes in zip(chain.loops, extents_of(chain, list(layouts.values())).sizes, strict=True):
        sizes = [*map(cut, sizes[: loop.leading]), *loop.inner]
        loops.append(loop._replace(sizes=tuple(sizes)))
        for _, slot, frame in loop.loads():
            if shapes.setdefault(_FIELDS[slot], shape_of(frame, sizes)) != shape_of(frame, sizes):
                return options, layouts
    smaller = {field: resized(m, shapes[field]) for field, m in layouts.items()}
    return options._replace(text=chain._replace(loops=tuple(loops)).text), smaller


def shape_of(frame: Frame, sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis] for axis in axes) for axes in frame]


def strides_by_axis(frame: Frame, strides: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """0 for each axis that the tensor is broadcast along."""
    steps = [0] * len(sizes)
    for axes, stride in zip(frame, strides, strict=True):
        for axis in reversed(axes):
            steps[axis], stride = stride, stride * sizes[axis]
    return steps


def allocated(results: Sequence[Memory], like: Tensor) -> list[Tensor]:
    return [like.new_empty_strided(m.shape, m.strides, dtype=m.dtype) for m in results]
