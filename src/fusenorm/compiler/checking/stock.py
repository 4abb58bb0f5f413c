"""Finding a graph's outputs among the tensors that the user's Python returned or stored.

A translation builds its frame's result from the outputs, and then makes the frame's assignments. It cannot be run a
second time, so the two sides are paired by their values. What is left over on both sides is a difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...sites.objects import reachable
from .trial import Found, Place, aliases, same


def tensors_in(root: Any) -> dict[int, Tensor]:
    """By their ids."""
    return {id(t): t for t in reachable(root, modules=True) if isinstance(t, Tensor)}


def with_stock_results(traced: Found, inputs: Sequence[Any], results: Sequence[Tensor]) -> Found:
    """The outcome of the traced graph, with the Python's tensors in place of the outputs that they stand for."""
    outputs = {place.number: y for place, y in traced.items() if place.kind == "output"}
    count, unpaired = len(outputs), {i: y for i, y in outputs.items() if isinstance(y, Tensor)}
    given, paired, others = {count + i: t for i, t in enumerate(inputs)}, dict[int, Tensor](), []
    for t in results:
        shared = {place.other for place in aliases({0: t} | given, 1)}
        equal = (i for i, y in unpaired.items() if _inputs_behind(i, traced, count) == shared and same(t.detach(), y))
        if (i := next(equal, None)) is None:
            others.append(t)
        else:
            paired[i] = t
            del unpaired[i]
    for t in others:
        is_input = any(t is each for each in inputs)  # which Dynamo hands on by itself, unless it takes it for a copy
        alike = (i for i, y in unpaired.items() if (same(t.detach(), y) if is_input else y.shape == t.shape))
        if (i := next(alike, None)) is not None:
            paired[i] = t
            del unpaired[i]
    known = paired | given
    want = {p: v for p, v in traced.items() if not (p.kind == "alias" and {p.number, p.other} <= known.keys())}
    return want | {Place("output", i): t.detach() for i, t in paired.items()} | aliases(known, count)


def _inputs_behind(output: int, found: Found, count: int) -> set[int]:
    return {place.other for place in found if place[:2] == ("alias", output) and place.other >= count}
