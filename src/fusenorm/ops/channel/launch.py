"""From the shapes and strides of a channel norm to its order and its launch."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from ...eager.orders import NoKernelOrder, mean_factor
from ...eager.reductions import channel_order
from ...eager.strides import elementwise
from ...kernels.powers import ceil_power, floor_power
from ...kernels.spec import Order, Piece
from ...reference import ChannelKind
from ...runtime.launch import Kernel, Launch
from ...runtime.layout import Memory
from ..pointwise.launch import Pixels, epilogue_of
from .operands import ChannelOperands, ChannelOptions
from .spec import ChannelTiling

_KERNEL = Kernel.beside(__name__, "channel_norm_kernel")
_MOST_CHANNELS = 4096  # a program holds them all
_MOST_STEPS = 64  # of one chain, since each is unrolled


def summed_dtype(kind: ChannelKind, dtype: torch.dtype) -> torch.dtype:
    """Of the tensor that PyTorch reduces."""
    return dtype if kind in ("rms_divided", "l2_rounded") else torch.float32


def vector_of(kind: ChannelKind, dtype: torch.dtype) -> int:
    """How many neighbouring channels one of PyTorch's lanes takes at once."""
    return 16 // summed_dtype(kind, dtype).itemsize


def order_for(options: ChannelOptions, x: Memory) -> tuple[Order, int]:
    """`channel_order` of the tensor that eager reduces: x itself for an L2 norm with no cast, or else a new one."""
    if x.shape[1] > _MOST_CHANNELS:
        raise NoKernelOrder(f"there are more than {_MOST_CHANNELS} channels")
    if options.strides is not None:
        x = Memory(x.shape, options.strides, x.dtype)
    if not options.kind.startswith("l2") or x.dtype != summed_dtype(options.kind, x.dtype):
        if 0 in (stride for n, stride in zip(x.shape, x.strides, strict=True) if n > 1):
            raise NoKernelOrder("the order of PyTorch's sum over a broadcast tensor is not known")
        x = elementwise(x)._replace(dtype=summed_dtype(options.kind, x.dtype))
    order, runs = channel_order(x, vector_of(options.kind, x.dtype))
    if runs * order.width > _MOST_STEPS * order.step:
        raise NoKernelOrder(f"PyTorch sums these channels in chains of more than {_MOST_STEPS}")
    return order, runs


def channel_launch(options: ChannelOptions, memory: Mapping[str, Memory], order: Order, runs: int, silu: str) -> Launch:
    """`memory` describes each of `ChannelOperands` that is present."""
    shape = memory["x"].shape
    pixels = Pixels.of(memory, shape)
    tiling = channel_tiling(order, runs, memory["x"].dtype.itemsize)
    (grid, programs), (epilogue, numbers) = pixels.grid(tiling), epilogue_of(options.steps, silu)
    views = tuple(pixels.view(field, shape[1]) for field in ChannelOperands._fields)
    factor = mean_factor(math.prod(shape) // shape[1], shape[1])
    arguments = (
        grid,
        float(options.eps),
        factor,
        numbers,
        options.kind,
        _divides_quickly(options, memory["x"].dtype),
        epilogue,
        tiling,
    )
    return Launch(_KERNEL, views, arguments, programs, tiling.warps, order)


def _divides_quickly(options: ChannelOptions, dtype: torch.dtype) -> bool:
    """Whether eps keeps the divisor in the range of the kernel's quick division. In fp16 it may round to zero."""
    dtypes = {"l2": (torch.bfloat16, torch.float16), "rms": ()}.get(options.kind, (torch.bfloat16,))
    return dtype in dtypes and 2**-40 <= options.eps <= 1


def channel_tiling(order: Order, runs: int, itemsize: int) -> ChannelTiling:
    """Pieces of one size, so that all have the same layout. A thread loads 16 bytes of each."""
    width = order.width
    size = min(max(math.gcd(width, 256 // itemsize * floor_power(-(-width // 512))), order.step, 16), ceil_power(width))
    pieces = tuple(Piece(start, size, start + size > width) for start in range(0, width, size))
    warps = 8
    rows = max(warps * 32 * 16 // itemsize // size, 1)
    return ChannelTiling(order, runs, pieces, rows, warps)
