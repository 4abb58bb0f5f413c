"""The rope kernel's compile-time options."""

from __future__ import annotations

from dataclasses import dataclass

# The imaginary part of (a + ib)(cos + i sin) is a*sin + b*cos. PyTorch's compiler fuses either product into the add.
COMPLEX_FORMS = ("complex, a*sin fused", "complex, b*cos fused")


@dataclass(frozen=True)
class Axes:
    """Compact RoPE tables, one per axis of a grid. A token's pairs, counted across its heads, use them round-robin."""

    count: int
    pad: int  # this many pairs come first, and are not rotated
    pad_every: int = 0  # if set, nor are the first `pad` pairs of each head whose number is a multiple of this


@dataclass(frozen=True)
class Rotation:
    heads: int
    head_size: int
    pairs: int
    interleaved: bool
    arithmetic: str  # "separate", "addcmul", or one of `COMPLEX_FORMS`
    across_heads: bool
    shared_tables: bool  # all heads read the same cos and sin
    widened: bool = False  # compute in fp32, whatever the dtypes
    axes: Axes | None = None
    per_channel: bool = False  # the tables have an entry for each channel of a pair, and not one for both
    narrowed: bool = False  # the tables are first rounded to x's dtype
