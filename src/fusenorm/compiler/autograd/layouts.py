"""How an incoming gradient lies in memory, in terms that hold for any size.

A compiled backward copies it into the layout that it was traced with. Eager takes it as it comes, and that decides the
order of its sums and the kernels of its products.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inductor import base_of
from .backward_node import Source

_ALIGNMENT = 16  # PyTorch's kernels tell no larger multiples apart


class Layout(NamedTuple):
    order: tuple[int, ...]  # the dimensions that have more than one element and a stride, the outermost first
    gaps: tuple[int, ...]  # the elements that are skipped at the end of each, and last, after each element
    expanded: tuple[int, ...]  # the dimensions whose stride is 0


Layouts = tuple[tuple[Source, Layout], ...]  # of those of a call's gradients that do not lie as their results do


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
    """None if no slice of a dense tensor has it."""
    long = [d for d, n in enumerate(shape) if n > 1]
    order = sorted((d for d in long if strides[d]), key=lambda d: -strides[d])
    gaps, steps = [0], [*((strides[d], shape[d]) for d in order), (1, 1)]
    for (outer, _), (inner, size) in itertools.pairwise(steps):
        if outer % inner or (gap := outer // inner - size) < 0:
            return None
        gaps.append(gap and (gap % _ALIGNMENT or _ALIGNMENT))
    return Layout(tuple(order), tuple(gaps), tuple(d for d in long if not strides[d]))


def usual_layout(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
    """That of a dense tensor which is ordered as this one is."""
    return layout_of(shape, torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride())


def expect(layouts: Layouts, outputs: Sequence[Any]) -> None:
    """A graph calls it last. The outputs' gradients are then laid out so before they are used."""
    for (number, is_base), layout in layouts:
        if (y := base_of(outputs[number]) if is_base else outputs[number]).requires_grad:
            y.register_hook(functools.partial(_laid_out, Layout(*layout)))


def _laid_out(layout: Layout, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    order, gaps, expanded = layout
    values = functools.reduce(lambda t, d: t.narrow(d, 0, 1), expanded, gradient)
    others = [d for d in range(values.ndim) if d not in order]
    values = values.permute(whole := [*others, *order]).unsqueeze(-1)
    padded = torch.constant_pad_nd(values, [n for gap in reversed(gaps) for n in (0, gap)]) if any(gaps) else values
    values = padded.clone(memory_format=torch.contiguous_format)[tuple(map(slice, values.shape))][..., 0]
    return values.permute([whole.index(d) for d in range(values.ndim)]).expand(gradient.shape)
