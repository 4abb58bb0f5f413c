"""The self-check of the order in which PyTorch sums over the channels."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

import torch

from ...dispatch.exactness import require
from ...dispatch.selfcheck import Check, Random
from ...eager.equality import same_bits
from ...eager.orders import NoKernelOrder, mean_factor
from ...eager.reductions import channel_order
from ...kernels.spec import Order
from ...reference import ChannelKind
from ...runtime.launch import Kernel, Launch, launcher_of
from ...runtime.layout import Memory
from ..pointwise.launch import Pixels
from .launch import channel_tiling, summed_dtype, vector_of

_KERNEL = Kernel.beside(__name__, "channel_sum_kernel")
_PIXELS = [n + odd for n in (1024, 64, 32, 16, 8, 4, 2, 1) for odd in (0, 2, 1)]
_LEAST_SUMS = 64


def require_order(
    order: Order, kind: ChannelKind, dtype: torch.dtype, device: torch.device, launches: Sequence[Launch]
) -> str:
    """`require` it. Returns the note for `trace`."""
    summed, norm = summed_dtype(kind, dtype), kind.startswith("l2")
    name = f"{'vector_norm' if norm else 'mean'} over {order.width} channels of {summed}"
    trial = partial(_try_order, order, norm, _example(order, summed, vector_of(kind, dtype)))
    return require(Check((name, order), name, trial), device, launches).note


def _example(order: Order, dtype: torch.dtype, vector: int) -> Memory:
    """A small layout that PyTorch should sum in this order."""
    for pixels in _PIXELS:
        for strides in ((pixels, 1), (1, order.width), (2, 2 * order.width)):
            m = Memory((1, order.width, pixels), (2 * order.width * pixels, *strides), dtype)
            with contextlib.suppress(NoKernelOrder):
                if channel_order(m, vector) == (order, 1):
                    return m
    raise NoKernelOrder("the self-check has no input that PyTorch sums in the same order")


def _try_order(order: Order, norm: bool, m: Memory, random: Random) -> bool:
    """A mean gets values and their negatives, so that it is nothing but the rounding errors of its order."""
    _, channels, pixels = m.shape
    values = random(-(-_LEAST_SUMS // pixels), pixels, channels)
    if not norm:
        values = (values * (3 * random(*values.shape)).exp2()).clamp(-1e4, 1e4)
        values[..., channels // 2 : channels // 2 * 2] = -values[..., : channels // 2].roll(3, -1)
    x = values.to(m.dtype).mT
    memory = {"x": Memory.of(x), "out": Memory.of(totals := values.new_empty((len(x), 1, pixels)))}
    rows, tiling = Pixels.of(memory, tuple(x.shape)), channel_tiling(order, 1, x.itemsize)
    (grid, programs), views = rows.grid(tiling), (rows.view("x", channels), rows.view("out", 1))
    launch = Launch(_KERNEL, views, (grid, "fused square" if norm else "value", tiling), programs, tiling.warps)
    launcher_of(launch, x.device, [0, 1])([x.data_ptr(), totals.data_ptr()])

    seen = [x.new_empty_strided(m.shape, m.strides).copy_(part) for part in x.split(1)]
    if norm:
        norms = [torch.linalg.vector_norm(t, 2, 1, True) for t in seen]
        return same_bits(totals.sqrt().to(m.dtype), torch.cat(norms))
    return same_bits((totals * mean_factor(pixels, channels)).to(m.dtype), torch.cat([t.mean(1, True) for t in seen]))
