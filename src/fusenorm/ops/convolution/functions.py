"""`convolve_channels_last`, which compiled graphs call."""

from __future__ import annotations

from torch import Tensor

from ...runtime.layout import Memory, allocate, channels_last, layout_of
from ...runtime.trace import record
from ..pointwise.functions import pointwise
from . import launch
from .operands import Convolution, Geometry, cudnn_settings
from .plan import AS_EAGER, choice_for


def convolve_channels_last(
    x: Tensor, weight: Tensor, last_weight: Tensor, bias: Tensor | None, geometry: Geometry, seen: Memory
) -> tuple[Tensor, Tensor | None]:
    """The channels-last result, and the bias if that is still to be added.

    `last_weight` is the weight made channels-last, and `seen` is x's layout in eager.
    """
    convolution = Convolution(seen, layout_of(weight), bias is not None, geometry)
    choice = choice_for(x.device, convolution, ((0, 0),) * len(geometry.stride), cudnn_settings())
    if choice is None or choice.variant is None:
        record(AS_EAGER)
        return _channels_last(launch.run_cudnn(_laid_out(x, seen), weight, bias, geometry)), None
    y = launch.run_variant(choice.variant, _channels_last(x), last_weight)
    return _channels_last(y), launch.per_channel(bias, y)


def _channels_last(t: Tensor) -> Tensor:
    return _laid_out(t, Memory(t.shape, channels_last(t.shape), t.dtype))


def _laid_out(t: Tensor, m: Memory) -> Tensor:
    if (own := layout_of(t)) == m:
        return t
    if own.address == m.address and own.broadcast(t.ndim) == m.broadcast(t.ndim):
        return t.as_strided(m.shape, m.strides)
    return pointwise((t, None, None, None), allocate(m, t.device))
