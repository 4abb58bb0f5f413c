"""Convolutions of deferred values, whose pending padding and bias cost no pass of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.convolution import launch
from ...ops.convolution.launch import Variant, per_channel
from ...ops.convolution.operands import Convolution, Geometry, cudnn_settings
from ...ops.convolution.plan import AS_EAGER, choice_for
from ...runtime.layout import Memory, channels_last, layout_of
from ...runtime.trace import record
from .layouts import NotDeferred, outcome_of
from .values import Concatenated, Padded, Value


def convolve(
    x: Value, weight: Tensor, bias: Tensor | None, convolution: Convolution, settings: tuple[Any, ...]
) -> tuple[Value, Memory]:
    """Returns the result, and its layout in eager. `settings` are `cudnn_settings()`."""
    seen, _, _, geometry = convolution
    zeros = x.work if type(x.work) is Padded and x.work.mode == "constant" else None
    inner, pads = (zeros.source, zeros.pads) if zeros else (x, ((0, 0),) * len(geometry.stride))
    if (choice := choice_for(x.device, convolution, pads, settings)) is None or choice.variant is None:
        record(AS_EAGER)
        y = launch.run_cudnn(x.laid_out(seen.strides, seen.address), weight, bias, geometry)
        return Value.of(y, private=True), layout_of(y)
    if (written := choice.variant.pads) != pads:
        shape = (*inner.shape[:2], *[n + sum(pad) for n, pad in zip(inner.shape[2:], written, strict=True)])
        x = inner if shape == inner.shape else inner.then(Padded(inner, written, "constant"), shape)
    parts = _in_time(x) if choice.variant.block else (x,)
    *earlier, last = [part.laid_out(channels_last(part.shape)) for part in parts]
    y = launch.run_variant(choice.variant, last, weight, *earlier)
    return Value.of(y, per_channel(bias, y), private=True), choice.result


def _in_time(x: Value) -> Sequence[Value]:
    """Cached frames and new ones, where x joins two such. fusenorm's kernel reads each where it is."""
    work = x.work
    if type(work) is Concatenated and (len(x.shape), work.dim, len(work.parts)) == (5, 2, 2):
        return [part for part in work.parts if part.shape[2]]
    return (x,)


class Planned(NamedTuple):
    """`convolve` for a 2-D convolution with no pending padding, with its choices made ahead of the call."""

    x: Memory  # the layout that its input must have
    geometry: Geometry
    variant: Variant | None  # None for eager's own call
    result: Memory  # eager's layout

    @staticmethod
    def of(device: torch.device, convolution: Convolution, bias: Memory | None) -> Planned:
        """Raises `NotDeferred` if PyTorch refuses these operands, or if the trial cannot run now."""
        seen, weight, _, geometry = convolution
        if (choice := choice_for(device, convolution, ((0, 0), (0, 0)), cudnn_settings())) is None:
            raise NotDeferred
        result = outcome_of(device, F.conv2d, seen, weight, bias, *geometry[:3]).layout
        if choice.variant is None:
            return Planned(seen, geometry, None, result)
        return Planned(
            Memory(seen.shape, channels_last(seen.shape), seen.dtype), geometry, choice.variant, choice.result
        )

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The result, and the bias that is still to be added to it."""
        if self.variant is None:
            record(AS_EAGER)
            return launch.run_cudnn(x, weight, bias, self.geometry), None
        y = launch.run_variant(self.variant, x, weight)
        return y, bias if bias is None else bias.view(-1, 1, 1)
