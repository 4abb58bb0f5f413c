"""WanGP's modulation and RoPE kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..dispatch.checks import check_tensors
from ..dispatch.operands import needs_gradient
from ..norm import FUSABLE, Norm, result_dtype
from ..ops.rope.by_axes import MOST_TABLES, axis_rope
from ..ops.rope.functions import general_rope
from ..patching.norms import norm_for
from ..patching.slots import is_plain
from ._segments import index_of, layers_of
from ._shapes import by_frames, require_integers, require_rank, require_writable

__all__ = ["norm_modulate", "rms_rope_", "scale_shift", "split_rope"]


def norm_modulate(
    x: Tensor, norm: Callable[[Tensor], Tensor], shift: Tensor, scale: Tensor, segments: Iterable[Sequence[int]]
) -> Tensor:
    """y = norm(x), and then y[start:stop] * (1 + scale[row]) + shift[row] for each segment, rounded as eager does.

    Args:
        x: [N, D].
        norm: Any callable. A module that `patch` would recognise is fused, unless it has hooks.
        shift: [rows, D]. It is rounded to x's dtype first.
        scale: Likewise.
        segments: (start, stop, row) each. Rows that none covers stay as normalised, and overlaps apply in order.
    """
    op = "norm_modulate"
    check_tensors(op, {"x": x, "shift": shift, "scale": scale})
    require_rank(op, "x", x, "[N, D]")
    for name, t in (("shift", shift), ("scale", scale)):
        if t.ndim != 2 or t.shape[1] != x.shape[1]:
            raise ValueError(f"{op}: {name} of shape {list(t.shape)} must be [rows, D] for x of shape {list(x.shape)}")
    if not callable(norm):
        raise TypeError(f"{op}: norm must be callable, not {type(norm).__name__}")
    rows = min(len(shift), len(scale))
    layers, fused = layers_of(op, segments, x, rows), _fusable(norm, x)
    y = norm(x) if fused is None else x
    if not layers:
        return y if fused is None else ops.norm_modulate(x, fused)

    tables = [t[None, :rows].to(x.dtype) for t in (scale, shift)]
    gaps = [sum(stop - start for start, stop, _ in layer) < len(x) for layer in layers]
    if any(gaps):  # one more row, which changes nothing: y * (1 - 0) - 0 keeps even the sign of a zero
        nothing = x.new_full((1, 1, x.shape[1]), -0.0)
        tables = [torch.cat([t, nothing], 1) for t in tables]
    for layer, gap in zip(layers, gaps, strict=True):
        index = index_of(layer, x, rows if gap else None)
        y, fused = ops.norm_modulate(y[None], fused, scale=tables[0], shift=tables[1], index=index)[0], None
    return y


def rms_rope_(x: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
    """In place: an RMSNorm of each head, then a rotation of channels j and j + P in fp32 that is rounded once.

    Args:
        x: [B, T, heads, D], at any strides.
        weight: [D].
        rope: [1 or B, T or more, 1, P, 2]: cos, then sin.
        eps: Is added to the variance.
    """
    op = "rms_rope_"
    check_tensors(op, {"x": x, "weight": weight, "rope": rope})
    require_rank(op, "x", x, "[B, T, heads, D]")
    require_rank(op, "rope", rope, "[1 or B, T or more, 1, P, 2]")
    (batch, length, _, size), (tables, tokens, heads, pairs, both) = x.shape, rope.shape
    if tables not in (1, batch) or tokens < length or heads != 1 or 2 * pairs > size or both != 2:
        raise ValueError(
            f"{op}: rope has shape {list(rope.shape)}, but x of shape {list(x.shape)} needs "
            f"[1 or {batch}, {length} or more, 1, {size // 2} or fewer, 2]"
        )
    if weight.shape != (size,):
        raise ValueError(f"{op}: weight has shape {list(weight.shape)}, but x of shape {list(x.shape)} needs [{size}]")
    require_writable(op, x)
    (cos, sin), norm = rope[:, :length].unbind(4), Norm("rms", weight, eps=eps)
    return _in_place(
        x,
        (weight, rope),
        lambda source, out: general_rope(source, cos, sin, norm, out, interleaved=False, widened=True),
    )


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor, in_place: bool) -> Tensor:
    """x * (1 + scale) + shift, rounded as eager does, in x's dtype.

    Args:
        x: [B, L, D].
        scale: [B, F, D], where F divides L. Token t takes row t // (L / F).
        shift: Likewise.
        in_place: Write to x, and return it.
    """
    op, tables = "scale_shift", {"scale": scale, "shift": shift}
    check_tensors(op, {"x": x, **tables})
    for name, t in {"x": x, **tables}.items():
        require_rank(op, name, t, "[B, L, D]" if name == "x" else "[B, F, D]")
    framed, a, b = by_frames(op, x, tables, lambda t: t[:, :, None])
    if not in_place:
        return ops.norm_modulate(framed, None, scale=a, shift=b).flatten(1, 2)
    require_writable(op, x)
    _in_place(framed, (a, b), lambda source, out: ops.norm_modulate(source, None, scale=a, shift=b, out=out))
    return x


def split_rope(x: Tensor, cache: Any, layout: Any, head_start: int = 0, dim_head: int | None = None) -> Tensor:
    """In place: LTX-2's RoPE on split halves, from one compact table per axis. Returns x.

    Args:
        x: [B, T, W], whose tokens are row-major over the grid.
        cache: Has `num_attention_heads`, `pad_size`, and `rope_axes`, which is the grid axis of each table.
        layout: Has one to three `grid_sizes`, and `axis_cos` and `axis_sin`: tables of [size of that axis, width].
        head_start: The number of x's first head.
        dim_head: The size of a head. By default it is W // num_attention_heads.
    """
    op = "split_rope"
    sizes = require_integers(op, "layout.grid_sizes", layout.grid_sizes)
    axes = require_integers(op, "cache.rope_axes", cache.rope_axes)
    named = {f"layout.{kind}[{a}]": t for kind in ("axis_cos", "axis_sin") for a, t in enumerate(getattr(layout, kind))}
    check_tensors(op, {"x": x, **named})
    require_rank(op, "x", x, "[B, T, W]")
    size, pad, count = dim_head or x.shape[2] // max(cache.num_attention_heads, 1), int(cache.pad_size), len(axes)
    if not 1 <= len(sizes) <= 3 or math.prod(sizes) != x.shape[1]:
        raise ValueError(
            f"{op}: layout.grid_sizes {sizes} must be 1 to 3 sizes that hold the tokens of x {list(x.shape)}"
        )
    if size < 2 or size % 2 or x.shape[2] % size:
        raise ValueError(f"{op}: dim_head is {size}, but it must be even and divide the width of x {list(x.shape)}")
    if head_start < 0 or pad < 0:
        raise ValueError(f"{op}: head_start ({head_start}) and cache.pad_size ({pad}) must not be negative")
    if not 1 <= count <= MOST_TABLES or not all(-len(sizes) <= axis < len(sizes) for axis in axes):
        raise ValueError(f"{op}: cache.rope_axes {axes} must be 1 to {MOST_TABLES} axes of the grid {sizes}")
    if len(layout.axis_cos) != count or len(layout.axis_sin) != count:
        raise ValueError(f"{op}: layout.axis_cos and layout.axis_sin must have a table for each of rope_axes {axes}")

    rotated, views = (head_start * size + x.shape[2]) // 2 - pad, []  # pairs, from head 0 on
    for i, (name, t) in enumerate(named.items()):
        axis, width = axes[i % count] % len(sizes), len(range(i % count, rotated, count))
        if t.ndim != 2 or len(t) != sizes[axis] or t.shape[1] < width:
            raise ValueError(
                f"{op}: {name} has shape {list(t.shape)}, but x of shape {list(x.shape)} needs "
                f"[{sizes[axis]}, {width} or more]"
            )
        if t.dtype != layout.axis_cos[0].dtype:
            raise TypeError(f"{op}: {name} is {t.dtype}, but layout.axis_cos[0] is {layout.axis_cos[0].dtype}")
        views.append(t.view(len(t), *(1,) * (len(sizes) - axis), t.shape[1]))
    tables = list(zip(views[:count], views[count:], strict=True))
    grid = x.view(len(x), *(1,) * (3 - len(sizes)), *sizes, x.shape[2] // size, size)
    options = {"first_head": head_start, "pad": pad, "pad_every": count}
    require_writable(op, x)
    _in_place(grid, views, lambda source, out: axis_rope(source, tables, **options, out=out))
    return x


def _in_place(x: Tensor, others: Sequence[Tensor], operation: Callable[[Tensor, Tensor | None], Tensor]) -> Tensor:
    """`out=` is refused where a gradient is needed. There autograd gets a copy of x to save, and sees the write."""
    if needs_gradient(x, *others):
        return x.copy_(operation(x.clone(), None))
    return operation(x, x)


def _fusable(norm: object, x: Tensor) -> Norm | None:
    """The `Norm` to fuse in place of the call, if there is one whose result has x's dtype."""
    if torch.compiler.is_compiling():
        return None
    if isinstance(norm, nn.Module):
        norm = norm_for(norm, x) if is_plain(norm) else None
    return norm if isinstance(norm, Norm) and type(norm) in FUSABLE and result_dtype(norm, x.dtype) == x.dtype else None
