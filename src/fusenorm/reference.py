"""fusenorm's public operations in plain PyTorch. This is the specification.

A kernel is right when its result has the same bits as the function here gives on the same device.
Every multiply and add rounds to the promoted dtype of its operands, as in eager PyTorch. With
`rounding="once"` the same formula runs on fp32 copies and only the results are rounded.
"""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .eager import aten
from .norm import Norm

__all__ = [
    "Arithmetic", "ChannelKind", "Modulation", "Norm", "Rounding",
    "add_norm_modulate", "channel_norm", "gated_add", "group_norm", "norm_modulate", "norm_rope", "weight_norm",
]  # fmt: skip

Rounding = Literal["eager", "once"]
Arithmetic = Literal["separate", "complex", "addcmul"]
ChannelKind = Literal["l2", "l2_rounded", "rms", "rms_divided"]
Modulation = Tensor | tuple[Tensor, Tensor]  # a pair stands for its sum: (learned table, timestep embedding)


def gated_add(
    residual: Tensor, x: Tensor, gate: Modulation | None = None, *,
    index: Tensor | None = None, rounding: Rounding = "eager", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """residual + gate * x"""
    if rounding == "once":
        return _into(out, gated_add(residual.float(), x.float(), _fp32(gate), index=index).to(residual.dtype))
    return _into(out, (residual + (x if gate is None else x * rows_of(gate, index))).to(residual.dtype))


def norm_modulate(
    x: Tensor, norm: Norm | None, *, scale: Modulation | None = None, shift: Modulation | None = None,
    index: Tensor | None = None, scale_offset: float = 1.0, rounding: Rounding = "eager", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """norm(x) * (scale_offset + scale) + shift"""
    return _into(out, modulated(x, norm, scale, shift, index, scale_offset, rounding).to(x.dtype))


def modulated(
    x: Tensor, norm: Norm | None, scale: Modulation | None, shift: Modulation | None,
    index: Tensor | None, scale_offset: float, rounding: Rounding,
) -> Tensor:  # fmt: skip
    """`norm_modulate` before its final cast."""
    if rounding == "once":
        x, scale, shift = _fp32(x), _fp32(scale), _fp32(shift)
    y = x if norm is None else norm(x)
    y = y if scale is None else y * (scale_offset + rows_of(scale, index))
    return y if shift is None else y + rows_of(shift, index)


def add_norm_modulate(
    residual: Tensor, x: Tensor, norm: Norm | None, *,
    gate: Modulation | None = None, scale: Modulation | None = None, shift: Modulation | None = None,
    index: Tensor | None = None, rounding: Rounding = "eager",
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """h = residual + gate * x; returns (norm(h) * (1 + scale) + shift, h)."""
    stream = residual.float() if rounding == "once" else residual
    h = gated_add(stream, x, gate, index=index, rounding=rounding)
    y = norm_modulate(h, norm, scale=scale, shift=shift, index=index, rounding=rounding)
    return _into(out, y.to(residual.dtype)), _into(residual_out, h.to(residual.dtype))


def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, norm: Norm | None = None, across_heads: bool = False,
    arithmetic: Arithmetic = "separate", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Normalise, then rotate the first 2P channels of each head.

    x is [B, L, H, Dh]. cos and sin hold one entry per pair and broadcast to [B, L, H, P], 2P <= Dh.
    """
    if norm is not None:
        x = norm(x.flatten(2) if across_heads else x).to(x.dtype).reshape(x.shape)
    p = cos.shape[-1]
    first, second = (slice(0, 2 * p, 2), slice(1, 2 * p, 2)) if interleaved else (slice(0, p), slice(p, 2 * p))
    a, b = x[..., first], x[..., second]
    if arithmetic == "complex":
        z = torch.complex(a.float(), b.float()) * torch.complex(cos, sin)
        u, v = z.real, z.imag
    elif arithmetic == "addcmul":
        u, v = (a * cos).addcmul(-sin, b), (b * cos).addcmul(sin, a)
    else:
        u, v = a * cos - b * sin, b * cos + a * sin
    y = x.clone(memory_format=torch.contiguous_format)
    y[..., first], y[..., second] = u, v
    return _into(out, y)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """g * v / |v|, the norm taken over every dimension but `dim`. As in PyTorch, dim=-1 means all of them."""
    return aten.weight_norm(v, g, dim)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    *, activation: str | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """activation(F.group_norm(input, ...))"""
    y = F.group_norm(input, num_groups, weight, bias, eps)
    return _into(out, F.silu(y) if activation == "silu" else y)


def channel_norm(
    x: Tensor, kind: ChannelKind, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-12,
    *, factor: float | None = None, activation: str | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """activation(norm(x) * factor * weight + bias), with the norm over dimension 1. Each step rounds to x's dtype."""
    statistic = channel_statistic(x, kind, eps)
    y = (x * statistic if kind == "rms" else x / statistic).to(x.dtype)
    y = y if factor is None else y * factor
    y = y if weight is None else (y * per_channel(weight, x)).to(x.dtype)
    y = y if bias is None else (y + per_channel(bias, x)).to(x.dtype)
    return _into(out, F.silu(y) if activation == "silu" else y)


def channel_statistic(x: Tensor, kind: ChannelKind, eps: float) -> Tensor:
    """For each pixel, what "rms" multiplies by and the other kinds divide by."""
    if kind == "rms_divided":
        return ((x * x).mean(1, keepdim=True) + eps).sqrt()
    wide = x if kind == "l2_rounded" else x.to(torch.promote_types(x.dtype, torch.float32))
    if kind == "rms":
        return (wide.pow(2).mean(1, keepdim=True) + eps).rsqrt()
    norms: Tensor = torch.linalg.vector_norm(wide, 2, 1, keepdim=True)
    return norms.clamp_min(eps)


def per_channel(t: Tensor, x: Tensor) -> Tensor:
    """[C] in the shape that broadcasts along dimension 1 of x."""
    return t[(slice(None), *[None] * (x.ndim - 2))]


def rows_of(m: Modulation, index: Tensor | None) -> Tensor:
    """Without an index, m broadcasts. With one, m is [B or 1, K, D] and token l takes row index[b, l]."""
    m = m[0] + m[1] if isinstance(m, tuple) else m
    if index is None:
        return m
    batch = len(index) if len(m) == 1 else len(m)
    return m.expand(batch, -1, -1).gather(1, index.long()[..., None].expand(batch, -1, m.shape[-1]))


def _fp32(t: Modulation | None) -> Any:
    if isinstance(t, tuple):
        return t[0].float(), t[1].float()
    return None if t is None else t.float()


def _into(out: Tensor | None, value: Tensor) -> Tensor:
    return value if out is None else out.copy_(value)
