"""What decides which kernel a convolution gets."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.backends import cudnn

from ...runtime.layout import Memory, Shape

Pads = tuple[tuple[int, int], ...]  # before and after, for each dimension from 2 on
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """Each shape has one entry for every dimension from 2 on."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    output_padding: Shape | None = None  # None unless it is transposed


class Convolution(NamedTuple):
    """A convolution as eager would call it."""

    x: Memory
    weight: Memory
    biased: bool
    geometry: Geometry


def cudnn_settings() -> tuple[Any, ...]:
    """All that a user can set, and that has a say in cuDNN's choice of a kernel."""
    flags: Any = cudnn
    deterministic = flags.deterministic, torch.are_deterministic_algorithms_enabled()
    return flags.enabled, flags.benchmark, flags.conv.fp32_precision, *deterministic
