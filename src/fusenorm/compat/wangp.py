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
from ..ops.pointwise.functions import pointwise
from ..ops.rope.by_axes import MOST_TABLES, axis_rope
from ..ops.rope.functions import general_rope
from ..ops.row.functions import norm_modulate_as
from ..patching.norms import norm_for
from ..sites.slots import is_plain
from ._segments import index_of, layers_of
from ._shapes import by_frames, require_integers, require_rank, require_writable

__all__ = ["mean_square_scale_", "norm_modulate", "rms_rope_", "scale_shift", "split_rope", "square_div_"]


def norm_modulate(
    x: Tensor, norm: Callable[[Tensor], Tensor], shift: Tensor, scale: Tensor, segments: Iterable[Sequence[int]],
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """y = norm(x), and then y[start:stop] * (1 + scale[row]) + shift[row] for each segment, rounded as eager does.

    Args:
        x: [N, D].
        norm: Any callable. A module that `patch` would recognise is fused, unless it has hooks.
        shift: [rows, D]. It is rounded to the result's dtype first.
        scale: Likewise.
        segments: (start, stop, row) each. Rows that none covers stay as normalised, and overlaps apply in order.
        dtype: y is cast to it before the modulation. By default it is x's.
    """
    op = "norm_modulate"
    check_tensors(op, {"x": x, "shift": shift, "scale": scale})
    require_rank(op, "x", x, "[N, D]")
    for name, t in (("shift", shift), ("scale", scale)):
        if t.ndim != 2 or t.shape[1] != x.shape[1]:
            raise ValueError(f"{op}: {name} of shape {list(t.shape)} must be [rows, D] for x of shape {list(x.shape)}")
    if not callable(norm):
        raise TypeError(f"{op}: norm must be callable, not {type(norm).__name__}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"{op}: dtype must be a floating-point dtype or None, not {dtype!r}")
    rows = min(len(shift), len(scale))
    layers, fused = layers_of(op, segments, x, rows), _fusable(norm, x)
    y = norm(x) if fused is None else x
    result, wide = dtype or y.dtype, dtype or x.dtype
    if not layers or (dtype is not None and torch.promote_types(y.dtype, dtype) != dtype):  # the cast itself rounds
        y, fused = y.to(result) if fused is None else norm_modulate_as(result, x, fused), None

    tables = [t[None, :rows].to(wide) for t in (scale, shift)]
    gaps = [sum(stop - start for start, stop, _ in layer) < len(x) for layer in layers]
    if any(gaps):  # one more row, which changes nothing: y * (1 - 0) - 0 keeps even the sign of a zero
        nothing = x.new_full((1, 1, x.shape[1]), -0.0, dtype=wide)
        tables = [torch.cat([t, nothing], 1) for t in tables]
    for layer, gap in zip(layers, gaps, strict=True):
        index = index_of(layer, x, rows if gap else None)
        y, fused = norm_modulate_as(result, y[None], fused, tables[0], tables[1], index)[0], None
    return y


def rms_rope_(
    x: Tensor, weight: Tensor, rope: Tensor | None, eps: float, *, interleaved: bool = False, rope_first: bool = False
) -> Tensor:
    """In place: an RMSNorm of each head, then a rotation of its first 2P channels in fp32 that is rounded once.

    Args:
        x: [B, T, heads, D], at any strides.
        weight: [D] or [heads, D].
        rope: [1 or B, T or more, 1 or heads, P, 2]: cos, then sin. With None there is only the norm.
        eps: Is added to the variance.
        interleaved: Pair j is channels (2j, 2j + 1). If False, it is (j, j + P).
        rope_first: Rotate, and then normalise. Only the result is rounded.
    """
    op, others = "rms_rope_", {"weight": weight} | ({} if rope is None else {"rope": rope})
    check_tensors(op, {"x": x, **others})
    require_rank(op, "x", x, "[B, T, heads, D]")
    batch, length, heads, size = x.shape
    if rope is not None:
        require_rank(op, "rope", rope, "[1 or B, T or more, 1 or heads, P, 2]")
        tables, tokens, own_heads, pairs, both = rope.shape
        if tables not in (1, batch) or tokens < length or own_heads not in (1, heads) or 2 * pairs > size or both != 2:
            raise ValueError(
                f"{op}: rope has shape {list(rope.shape)}, but x of shape {list(x.shape)} needs "
                f"[1 or {batch}, {length} or more, 1 or {heads}, {size // 2} or fewer, 2]"
            )
    if weight.shape not in ((size,), (heads, size)):
        raise ValueError(
            f"{op}: weight has shape {list(weight.shape)}, but x of shape {list(x.shape)} needs "
            f"[{size}] or [{heads}, {size}]"
        )
    require_writable(op, x)
    per_head = weight.ndim == 2
    norm = Norm("rms", eps=eps, upcast=True) if per_head else Norm("rms", weight, eps=eps)

    def normalise(source: Tensor, out: Tensor | None) -> Tensor:
        if not per_head:
            return norm_modulate_as(x.dtype, source, norm, out=out)
        direct = out if source.dtype == x.dtype else None
        y = ops.norm_modulate(source, norm, scale=weight, scale_offset=-0.0, out=direct)
        return y if out is direct or out is None else out.copy_(y)

    def rotate(source: Tensor, out: Tensor | None, fused: Norm | None = None) -> Tensor:
        assert rope is not None
        cos, sin = rope[:, :length].unbind(4)
        return general_rope(source, cos, sin, fused, out, interleaved=interleaved, widened=True)

    def operation(source: Tensor, out: Tensor | None) -> Tensor:
        if rope is None:
            return normalise(source, out)
        if rope_first:
            return normalise(rotate(source.to(torch.promote_types(x.dtype, torch.float32)), None), out)
        return rotate(normalise(source, out), out) if per_head else rotate(source, out, norm)

    return _in_place(x, list(others.values()), operation)


def mean_square_scale_(rows: Tensor, squares: Tensor, eps: float, weight: Tensor) -> Tensor:
    """In place: rows * rsqrt(squares + eps) * weight, rounded after each product. Returns rows.

    Args:
        rows: [B, T, C], at any strides.
        squares: [B, T, 1], each token's mean square.
        eps: Is added to them.
        weight: [C].
    """
    op = "mean_square_scale_"
    check_tensors(op, {"rows": rows, "squares": squares, "weight": weight}, "rows")
    require_rank(op, "rows", rows, "[B, T, C]")
    for name, t, shape in (("squares", squares, (*rows.shape[:2], 1)), ("weight", weight, rows.shape[2:])):
        if t.shape != shape:
            raise ValueError(
                f"{op}: {name} has shape {list(t.shape)}, but rows of shape {list(rows.shape)} needs {list(shape)}"
            )
    require_writable(op, rows, "rows")
    factors = (squares + eps).rsqrt()
    if needs_gradient(rows, squares, weight):
        return rows.mul_(factors).mul_(weight)
    channels = rows.mT  # as a channels-last feature map
    pointwise((channels, None, None, None), channels, ("mul", "mul"), (factors.mT, weight[:, None]))
    return rows


def square_div_(x: Tensor, count: float) -> Tensor:
    """In place: x * x / count. x has one value per token, so this runs in PyTorch."""
    check_tensors("square_div_", {"x": x})
    require_writable("square_div_", x)
    if not isinstance(count, (int, float)):
        raise TypeError(f"square_div_: count must be a number, not {type(count).__name__}")
    return x.square_().div_(count)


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


def split_rope(
    x: Tensor, cache: Any, layout: Any, head_start: int = 0, dim_head: int | None = None,
    token0: int = 0, counter: Tensor | None = None, step: int = 0,
) -> Tensor:  # fmt: skip
    """In place: LTX-2's RoPE on split halves, from one compact table per axis. Returns x.

    Args:
        x: [B, T, W], whose tokens are all or a run of the grid's, in row-major order.
        cache: Has `num_attention_heads`, `pad_size`, and `rope_axes`, which is the grid axis of each table.
        layout: Has one to three `grid_sizes`, and `axis_cos` and `axis_sin`: tables of [size of that axis, width].
        head_start: The number of x's first head.
        dim_head: The size of a head. By default it is W // num_attention_heads.
        token0: The number of x's first token.
        counter: One integer on x's device, which a CUDA graph may change. `counter * step` is added to `token0`.
        step: See `counter`.
    """
    op = "split_rope"
    sizes = require_integers(op, "layout.grid_sizes", layout.grid_sizes)
    axes = require_integers(op, "cache.rope_axes", cache.rope_axes)
    named = {f"layout.{kind}[{a}]": t for kind in ("axis_cos", "axis_sin") for a, t in enumerate(getattr(layout, kind))}
    check_tensors(op, {"x": x, **named} | ({} if counter is None else {"counter": counter}), integers=["counter"])
    require_rank(op, "x", x, "[B, T, W]")
    size, pad, count = dim_head or x.shape[2] // max(cache.num_attention_heads, 1), int(cache.pad_size), len(axes)
    if not 1 <= len(sizes) <= 3 or not 0 <= token0 <= math.prod(sizes) - x.shape[1]:
        raise ValueError(
            f"{op}: layout.grid_sizes {sizes} must be 1 to 3 sizes that hold the tokens of x {list(x.shape)}, "
            f"from token0={token0} on"
        )
    if counter is not None and counter.numel() != 1:
        raise ValueError(f"{op}: counter must have one element, but its shape is {list(counter.shape)}")
    if size < 2 or size % 2 or x.shape[2] % size:
        raise ValueError(f"{op}: dim_head is {size}, but it must be even and divide the width of x {list(x.shape)}")
    if head_start < 0 or pad < 0:
        raise ValueError(f"{op}: head_start ({head_start}) and cache.pad_size ({pad}) must not be negative")
    if not 1 <= count <= MOST_TABLES or not all(-len(sizes) <= axis < len(sizes) for axis in axes):
        raise ValueError(f"{op}: cache.rope_axes {axes} must be 1 to {MOST_TABLES} axes of the grid {sizes}")
    if len(layout.axis_cos) != count or len(layout.axis_sin) != count:
        raise ValueError(f"{op}: layout.axis_cos and layout.axis_sin must have a table for each of rope_axes {axes}")

    tokens = None
    if counter is not None or x.shape[1] != math.prod(sizes):
        tokens = torch.arange(token0, token0 + x.shape[1], device=x.device)
        tokens = tokens if counter is None else tokens + counter.reshape(()).long() * step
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
        if tokens is None:
            views.append(t.view(len(t), *(1,) * (len(sizes) - axis), t.shape[1]))
        else:  # part of a grid is no grid, so each token gets its own rows
            views.append(t[tokens // math.prod(sizes[axis + 1 :]) % sizes[axis], None, :width])
    sizes = sizes if tokens is None else [len(tokens)]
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
