"""The variants of a convolution, and how each is called."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...runtime.layout import Memory, allocate, channels_last
from ...runtime.trace import Call, record
from ..pointwise.functions import pointwise
from .hopper import run_kernel
from .operands import FORMATS, Geometry, Pads

_OWN_KERNEL = Call("convolution", "kernel")
_LARGE_WEIGHT, _MANY_TAPS = 2**22, 16


class Variant(NamedTuple):
    """A channels-last call that computes the same sums as eager's."""

    pads: Pads  # the zeros that are written into the input
    geometry: Geometry  # its padding stands for the others
    last_frame: str = ""  # "2-D" or "3-D": every frame but the last is zeros, and a convolution of that rank skips them
    as_volume: bool = False  # a 2-D one is made as a 3-D one of one frame, for which cuDNN may choose another kernel
    block: int = 0  # if set, fusenorm's kernel runs, and takes so many channels at a time
    padding: Pads = ()  # of that kernel, which needs no zeros written


def run_cudnn(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, padding, dilation, groups, output_padding = geometry
    if output_padding is None:
        return (F.conv2d if x.ndim == 4 else F.conv3d)(x, weight, bias, stride, padding, dilation, groups)
    transposed = F.conv_transpose2d if x.ndim == 4 else F.conv_transpose3d
    return transposed(x, weight, bias, stride, padding, output_padding, groups, dilation)


def run_variant(variant: Variant, x: Tensor, weight: Tensor, earlier: Tensor | None = None) -> Tensor:
    """With a `block`, the input's first frames may be a tensor of their own."""
    if variant.block:
        record(_OWN_KERNEL)
        return run_kernel(variant.block, earlier, x, _channels_last(weight), variant.padding)
    if variant.last_frame == "3-D":
        weight = weight[:, :, -1:]
    if flat := variant.last_frame == "2-D":
        x, weight = x.select(2, -1), weight.select(2, -1)
    weight = _channels_last(weight)
    if variant.as_volume:
        return run_cudnn(x.unsqueeze(2), weight.unsqueeze(2), None, variant.geometry).squeeze(2)
    y = run_cudnn(x, weight, None, variant.geometry)
    return y.unsqueeze(2) if flat else y


def _channels_last(weight: Tensor) -> Tensor:
    """PyTorch's transposing copy is slow. fusenorm's takes longer to launch, and needs many taps to fill its tiles."""
    is_large = weight.numel() >= _LARGE_WEIGHT and weight.numel() >= _MANY_TAPS * weight.shape[0] * weight.shape[1]
    if not is_large or weight.is_contiguous(memory_format=FORMATS[weight.ndim]):
        return weight.contiguous(memory_format=FORMATS[weight.ndim])
    out = allocate(Memory(weight.shape, channels_last(weight.shape), weight.dtype), weight.device)
    return pointwise((weight, None, None, None), out, traced=False)


def per_channel(bias: Tensor | None, y: Tensor) -> Tensor | None:
    return None if bias is None else bias.view(-1, *(1,) * (y.ndim - 2))
