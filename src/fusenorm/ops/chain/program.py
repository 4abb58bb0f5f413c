"""What a chain computes. Its text is the operator's first argument, and so a part of Inductor's cached code.

A `Loop` runs over axes: the leading ones number the rows, and the inner ones make up a row. A `Frame` places a tensor
on them: for each of its dimensions, the axes that it is the product of. A tensor is broadcast along all other axes.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.cache import MOST_ENTRIES

Frame = tuple[tuple[int, ...], ...]

NORMS = {"layer_norm": "layer", "rms_norm": "rms"}  # with the name of each one's order
SOFTMAXES = dict.fromkeys(("softmax", "log_softmax", "safe_softmax"), "softmax")
NORM_BACKWARDS = dict.fromkeys(("layer_norm_backward", "rms_norm_backward"), "rms")
BACKWARDS = NORM_BACKWARDS | {"softmax_backward": "softmax"}
ROWWISE = NORMS | SOFTMAXES | BACKWARDS  # each gives a whole row
ORDERS = ROWWISE | {"mean": "rms_unfused", "sum": "rms_unfused"}
REDUCTIONS = (*ORDERS, "amax")


class Step(NamedTuple):
    """One value. `args` are the numbers of earlier steps.

    | op | args | detail |
    |---|---|---|
    | one of `ENTRIES` | its operands | the number of its form, unless that is 0 |
    | "load" | | the operand's number, and its `Frame` |
    | "number" | | the number, as `float.hex` writes it |
    | "layer_norm", "rms_norm" | x, then any weight, then any bias | eps |
    | "layer_norm_backward", for x's gradient | the result's gradient, x, the two statistics, then any weight | |
    | "rms_norm_backward" | likewise, with no mean | |
    | "softmax_backward" | the result's gradient, and the result | |
    | "statistic" | a norm | 0 for its mean, 1 for its reciprocal standard deviation |
    | "mean", "sum", "amax", "softmax", "log_softmax" | x | |
    | "safe_softmax", which gives zeros for a row of -inf | x | |
    | "side" | x | 0 or 1, the index along the loop's `side` axis |
    | "join" | both sides | |
    """

    op: str
    args: tuple[int, ...]
    dtype_name: str
    detail: Any = None

    @property
    def dtype(self) -> torch.dtype:
        return dtype_named(self.dtype_name)


class Store(NamedTuple):
    step: int
    result: int
    frame: Frame


class Loop(NamedTuple):
    sizes: tuple[int | None, ...]  # of the axes. None where the operands' shapes tell
    leading: int  # how many axes come before the inner ones
    side: int | None  # an inner axis of size 2 that tells the two channels of a rotated pair apart
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]

    @property
    def inner(self) -> tuple[int, ...]:
        return self.sizes[self.leading :]  # type: ignore[return-value]

    def loads(self) -> list[tuple[int, int, Frame]]:
        """The number of each load among the steps, its operand's, and its frame."""
        return [(i, step.detail[0], step.detail[1]) for i, step in enumerate(self.steps) if step.op == "load"]

    def sums(self) -> dict[int, Step]:
        """The steps that sum in one of PyTorch's orders, by their numbers."""
        return {i: step for i, step in enumerate(self.steps) if step.op in ORDERS}

    def resolved(self, shapes: Sequence[Sequence[Any]]) -> list[Any]:
        """The sizes of all axes, given the operands' shapes. One that they do not tell stays None."""
        sizes: list[Any] = list(self.sizes)
        dimensions = [pair for _, slot, frame in self.loads() for pair in zip(frame, shapes[slot], strict=True)]
        for axes, extent in sorted(dimensions, key=lambda pair: len(pair[0])):
            if len(unknown := [axis for axis in axes if sizes[axis] is None]) == 1:
                sizes[unknown[0]] = extent // math.prod(sizes[axis] for axis in axes if axis != unknown[0])
        return sizes


class Result(NamedTuple):
    dtype_name: str
    order: tuple[int, ...]  # its dimensions in memory, from the slowest on
    along: int | None = None  # several loops write it, one after the other along this dimension


class Chain(NamedTuple):
    loops: tuple[Loop, ...]
    results: tuple[Result, ...]

    @property
    def text(self) -> str:
        return repr(_plain(self))


@functools.lru_cache(maxsize=MOST_ENTRIES)
def chain_of(text: str) -> Chain:
    loops, results = ast.literal_eval(text)
    parsed = [
        Loop(sizes, leading, side, tuple(map(Step._make, steps)), tuple(map(Store._make, stores)))
        for sizes, leading, side, steps, stores in loops
    ]
    return Chain(tuple(parsed), tuple(map(Result._make, results)))


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value
