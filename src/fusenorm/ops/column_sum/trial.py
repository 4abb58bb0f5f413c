"""The self-check of a column sum. Its order follows the sizes and the GPU, so it runs the call's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...dispatch.selfcheck import Check, Random
from ...eager.equality import same_bits
from ...runtime.autocast import autocast_to
from ...runtime.layout import Memory
from .launch import order_on, prepared
from .operands import ColumnOperands, ColumnOptions


def in_pytorch(options: ColumnOptions, operands: ColumnOperands) -> Tensor:
    x, y, scale, mean = operands
    with autocast_to(x.device.type, None):
        if y is not None and scale is not None:
            y = ((y.float() if mean is None else y.float() - mean) * scale).to(options.scaled)
        terms = (x if y is None else x.float() * y).to(options.dtype).contiguous()
        return terms.sum([*range(options.first, options.end)], keepdim=True)


def columns_check(options: ColumnOptions, operands: Sequence[Memory], device: torch.device) -> Check:
    groups, rows, width = options.extents(operands[0].shape)
    key = options, groups, width, order_on(device, options, operands[0])
    return Check(key, f"sum over {rows} rows of {width}", functools.partial(_try, options, operands))


def _try(options: ColumnOptions, layouts: Sequence[Memory], random: Random) -> bool:
    """In every other column the second half of the rows cancels the first, which leaves only the order's errors."""
    groups, rows, _ = options.extents(layouts[0].shape)
    given, half = [random(*m.shape).mul_(3).sinh_().clamp_(-20, 20).to(m.dtype) for m in layouts], rows // 2
    for i, t in enumerate(given):
        cancelling = t.view(groups, rows, -1)[..., ::2]
        cancelling[:, half : 2 * half] = cancelling[:, :half] * (1 if i else -1)
    got = prepared(options, [*map(Memory.of, given)], random.device)(given[0], [t.data_ptr() for t in given])
    return same_bits(got, in_pytorch(options, ColumnOperands(*given)))
