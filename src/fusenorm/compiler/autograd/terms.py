"""Handing autograd each term of an input's gradient by itself.

Autograd adds the gradients of a tensor's readers one at a time, the latest reader's first. If a later block gave g,
and this one has the terms a and b, eager computes (g + a) + b. One node would give g + (a + b). So the graph gets a
further input for each term. It is called with the same tensor for all of them, and autograd adds as it does in eager.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.edges import nodes_behind


class _Split(torch.autograd.Function):
    """Its first argument as it is. `divert` collects the terms of the gradient, and the others get one each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *places: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.terms, ctx.places = {}, len(places)
        return torch.ops.aten.alias(x)

    @staticmethod
    def backward(ctx: Any, rest: Tensor | None) -> Any:
        terms = list(ctx.terms.values())
        ctx.terms.clear()
        if len(terms) > ctx.places:
            raise RuntimeError(f"a gradient has {len(terms)} terms, where {ctx.places} were counted")
        return rest, *terms, *[None] * (ctx.places - len(terms))


def split(x: Tensor, *places: Tensor) -> Any:
    """A graph calls it ahead of all else."""
    return _Split.apply(x, *places)  # type: ignore[no-untyped-call]


def divert(results: Sequence[Any], splits: Sequence[Tensor]) -> None:
    """A graph calls it last. Each node that reads one of the `splits` then gives its term to that, unadded."""
    ends: set[Any] = {x.grad_fn for x in splits} - {None}
    for node in nodes_behind(results) if ends else ():
        if own := {i: end.terms for i, (end, _) in enumerate(node.next_functions) if end in ends}:
            node.register_hook(functools.partial(_take, own))


def _take(terms: dict[int, dict[Any, Tensor]], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
    for i, collected in terms.items():
        if gradients[i] is not None:
            collected[id(terms), i] = gradients[i]
    return tuple(None if i in terms else g for i, g in enumerate(gradients))
