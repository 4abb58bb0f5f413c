"""The one meaning of "equal", for the self-check, the tuner, the benchmark and `fusenorm verify`.

It is stricter than `torch.equal` in that dtypes and the sign of a zero count. Any NaN matches any other.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def differing(got: Tensor | Sequence[Tensor], want: Tensor | Sequence[Tensor]) -> int:
    """How many elements differ. If a shape or a dtype differs, all of them do."""
    ours, theirs = ([t] if isinstance(t, Tensor) else t for t in (got, want))
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return max(sum(t.numel() for t in theirs), 1)
    pairs = zip(ours, theirs, strict=True)
    return sum(int((((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())).sum()) for a, b in pairs)


def same_bits(got: Tensor | Sequence[Tensor], want: Tensor | Sequence[Tensor]) -> bool:
    return differing(got, want) == 0


def checksum(t: Tensor) -> Tensor:
    """It shows a write that leaves the tensor's version as it is, as a fused optimiser's does."""
    return as_numbers(t.detach()).sum(dtype=torch.float32)


def as_numbers(t: Tensor) -> Tensor:
    """A DTensor, or one of a complex, boolean or 8-bit float dtype, in a form that `differing` can compare."""
    t = t.to_local() if hasattr(t, "to_local") else t
    if t.is_complex():
        return torch.view_as_real(t.resolve_conj())
    if t.dtype == torch.bool or (t.is_floating_point() and t.itemsize == 1):
        return t.float()
    return t
