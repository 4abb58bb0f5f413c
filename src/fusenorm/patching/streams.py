"""A block's work on its residual streams. Unlike the public operations, results take the dtypes that eager gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.operands import needs_gradient
from ..norm import Norm, promoted, result_dtype
from ..ops import add_norm_modulate, gated_add, norm_modulate
from ..ops.row.functions import norm_modulate_as
from ..reference import Modulation
from ..runtime.private import interference
from ..sites.slots import is_plain
from .norms import bypass


@dataclass(eq=False)  # Dynamo in 2.10 cannot read a property of a named tuple
class Normed:
    """`norm(x)`, deferred so that the next operation can fuse it. Each use recomputes it, and autograd saves only x."""

    x: Tensor
    norm: Norm | None = None

    @property
    def dtype(self) -> torch.dtype:
        return result_dtype(self.norm, self.x.dtype)

    def modulated(
        self, scale: Modulation | None = None, shift: Modulation | None = None, index: Tensor | None = None
    ) -> Tensor:
        if self.norm is None and scale is None and shift is None:
            return self.x
        return norm_modulate_as(promoted(self.dtype, scale, shift), self.x, self.norm, scale, shift, index)


def normed(x: Tensor, module: Any) -> Normed:
    """A module that cannot be fused is called now, so modules run in upstream's order. Offloading relies on that."""
    return _normed(x, module, bypass(module, x))


def add(h: Tensor, branch: Tensor, gate: Modulation | None = None, index: Tensor | None = None) -> Tensor:
    return gated_add(_widened(h, branch, gate), branch, gate, index=index)


def add_and_normalise(
    h: Tensor, branch: Tensor, gate: Modulation | None,
    module: Any, scale: Modulation | None = None, shift: Modulation | None = None, index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Add a branch's result to the stream, then normalise and modulate. Returns the next branch's input, and h."""
    h = _widened(h, branch, gate)
    norm = bypass(module, h)
    if norm is not None and promoted(result_dtype(norm, h.dtype), scale, shift) == h.dtype:
        return add_norm_modulate(h, branch, norm, gate=gate, scale=scale, shift=shift, index=index)
    h = gated_add(h, branch, gate, index=index)
    return _normed(h, module, norm).modulated(scale, shift, index), h


def add_normed(h: Tensor, branch: Normed, gate: Tensor | None = None, index: Tensor | None = None) -> Tensor:
    """`add`, for a branch that ends in a norm. The gate is that norm's scale, and the stream its shift."""
    x = branch.x
    alike = h.dtype == x.dtype == promoted(branch.dtype, gate) and h.shape == x.shape
    if branch.norm is None or index is not None or not (alike and h.is_contiguous() and x.is_contiguous()):
        return add(h, branch.modulated(), gate, index)
    return norm_modulate(x, branch.norm, scale=gate, shift=h, scale_offset=-0.0)  # adding 0.0 would lose a zero's sign


def with_table(table: Tensor, temb: Tensor) -> Sequence[Modulation]:
    """Each row of a learned table [N, D] plus its part of temb [B, L or 1, N * D]. Per-token sums stay pairs."""
    table, temb = table.to(temb.device), temb.reshape(*temb.shape[:2], len(table), -1)
    return (table + temb).unbind(2) if temb.shape[1] == 1 else list(zip(table, temb.unbind(2), strict=True))


def clipped(h: Tensor) -> Tensor:
    return h.clip(-65504, 65504) if h.dtype == torch.float16 else h


def concatenated_unless_adjacent(first: Tensor, second: Tensor, reader: nn.Module | None = None) -> Tensor:
    """`torch.cat` along the tokens, for reading only. If both are adjacent parts of one tensor, it is a view of that.

    A `reader` with hooks gets a copy, because a hook may write to its input.
    """
    alike = first.ndim == 3 and first.dtype == second.dtype and first.shape[::2] == second.shape[::2]
    if alike and are_plain(first, second) and (reader is None or is_plain(reader)):
        (batch, length, width), total = first.shape, first.shape[1] + second.shape[1]
        strides = (total * width, width, 1)
        inside = first.storage_offset() == 0 and first.untyped_storage().nbytes() == batch * strides[0] * first.itemsize
        adjacent = second.storage_offset() == length * width and second.untyped_storage() is first.untyped_storage()
        if inside and adjacent and first.stride() == second.stride() == strides:
            return first.as_strided((batch, total, width), strides)
    return torch.cat([first, second], 1)


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether no autograd, compiler, mode or subclass observes these, so that they may be aliased or written to."""
    if torch.compiler.is_compiling():
        return False
    plain = all(t is None or type(t) in (Tensor, nn.Parameter) for t in tensors)
    return plain and not needs_gradient(*tensors) and not interference()


def _widened(h: Tensor, branch: Tensor, gate: Modulation | None) -> Tensor:
    """h in the dtype of its sum. Even a `to` that has nothing to do costs the host more than this test."""
    dtype = promoted(h.dtype, branch, gate)
    return h if dtype == h.dtype else h.to(dtype)


def _normed(x: Tensor, module: Any, norm: Norm | None) -> Normed:
    return Normed(x, norm) if norm is not None or module is None else Normed(module(x))
