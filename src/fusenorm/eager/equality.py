"""The one meaning of "equal", for the self-check, the tuner, the benchmark and `fusenorm verify`.

It is stricter than `torch.equal` in that dtypes and the sign of a zero count. Any NaN matches any other.
"""

from __future__ import annotations

from collections.abc import Sequence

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
