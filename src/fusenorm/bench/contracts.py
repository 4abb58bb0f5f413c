"""What the functions of `fusenorm.compat` compute, in eager PyTorch. The benchmark and the tests compare with these.

They share no code with the adapters, and check nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..eager import aten


def fused_residual_norm_mod(
    residual: Tensor, x: Tensor, gate: Tensor | float, shift: Tensor | None, scale: Tensor | None, norm: nn.LayerNorm
) -> tuple[Tensor, Tensor]:
    chain = torch.float32 if isinstance(gate, Tensor) and gate.dtype == torch.float32 else residual.dtype
    h = (residual + x * gate).to(chain)
    y = _layer_norm(h, norm.weight, norm.bias, norm.eps).to(chain)
    if scale is not None and shift is not None:
        y = y * (1 + (scale.float() if chain != residual.dtype else scale)) + shift
    return y.to(residual.dtype), h.to(residual.dtype)


def fuse_scale_shift_kernel(x: Tensor, scale: Tensor, shift: Tensor, scale_constant: float = 1.0) -> Tensor:
    def per_token(t: Tensor) -> Tensor:
        if t.ndim == 4:
            return t.expand(-1, -1, x.shape[1] // t.shape[1], -1).flatten(1, 2)
        return t[:, None] if t.ndim == 2 and len(t) == len(x) else t

    return (x * (scale_constant + per_token(scale)) + per_token(shift)).to(x.dtype)


def fuse_layernorm_scale_shift_gate_select01_kernel(
    x: Tensor, weight: Tensor | None, bias: Tensor | None,
    scale0: Tensor, shift0: Tensor, gate0: Tensor, scale1: Tensor, shift1: Tensor, gate1: Tensor,
    index: Tensor, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    pairs = (scale0, scale1), (shift0, shift1), (gate0, gate1)
    scale, shift, gate = (torch.where(index[..., None] == 0, a[:, None].float(), b[:, None].float()) for a, b in pairs)
    return (_layer_norm(x, weight, bias, eps) * (1 + scale) + shift).to(x.dtype), gate.to(x.dtype).expand_as(x)


def fuse_residual_layernorm_scale_shift_gate_select01_kernel(
    x: Tensor, residual: Tensor, residual_gate: Tensor, **others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    s = residual.float() + residual_gate.float() * x.float()
    out, gate = fuse_layernorm_scale_shift_gate_select01_kernel(s, **others)
    return out.to(x.dtype), s.to(x.dtype), gate.to(x.dtype)


def run(hidden_states: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    s = hidden_states.bfloat16().float() + residual.bfloat16().float()
    return (s * torch.rsqrt(s.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.bfloat16().float()).bfloat16()


def norm_modulate(
    x: Tensor, norm: Callable[[Tensor], Tensor], shift: Tensor, scale: Tensor, segments: Sequence[Sequence[int]]
) -> Tensor:
    y = norm(x).clone()
    for start, stop, row in segments:
        y[start:stop] = y[start:stop] * (1 + scale[row].to(x.dtype)) + shift[row].to(x.dtype)
    return y


def rms_rope_(x: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
    y = F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype).float()
    cos, sin = rope[:, : x.shape[1]].float().unbind(-1)
    a, b, rest = y.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1))


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor, in_place: bool) -> Tensor:
    y = (x.reshape(len(x), scale.shape[1], -1, x.shape[2]) * (1 + scale[:, :, None]) + shift[:, :, None]).flatten(1, 2)
    return x.copy_(y) if in_place else y.to(x.dtype)


def split_rope(x: Tensor, cache: Any, layout: Any, head_start: int = 0, dim_head: int | None = None) -> Tensor:
    half, count = (dim_head or x.shape[2] // cache.num_attention_heads) // 2, len(layout.axis_cos)
    u, v = x.reshape(*x.shape[:2], -1, 2, half).unbind(3)
    token, slot = torch.arange(x.shape[1], device=x.device), torch.arange(half, device=x.device)
    head = head_start + torch.arange(u.shape[2], device=x.device)[:, None]
    number = head * half + slot - cache.pad_size
    cos = sin = layout.axis_cos[0].new_zeros(())
    for a, axis in enumerate(cache.rope_axes):
        row = token // math.prod(layout.grid_sizes[axis + 1 :]) % layout.grid_sizes[axis]
        at = row[:, None, None], (number // count).clamp(0, layout.axis_cos[a].shape[1] - 1)
        cos = torch.where(number % count == a, layout.axis_cos[a][at], cos)
        sin = torch.where(number % count == a, layout.axis_sin[a][at], sin)
    kept = (number < 0) | ((head % count == 0) & (slot < cache.pad_size))
    halves = torch.where(kept, u, (u * cos).addcmul(-sin, v)), torch.where(kept, v, (v * cos).addcmul(sin, u))
    return x.copy_(torch.stack(halves, 3).flatten(2))


def weight_norm_interface(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    return aten.weight_norm_interface(v, g, dim)


def weight_norm_interface_backward(
    w_grad: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    return aten.weight_norm_backward(w_grad, saved_v, saved_g, saved_norms, dim)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """In fp32."""
    if weight is None:
        y = F.layer_norm(x.float(), x.shape[-1:], None, None, eps)
        return y if bias is None else y + bias
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), None if bias is None else bias.float(), eps)
