"""LTX-Video. Its QK norms run across heads, and each head has RoPE tables of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..feed_forwards import steps_of
from ..heads import DEFAULTS, Rope, attend, projected, rotated
from ..rewrite import Rewrite
from ..streams import add, add_and_normalise, normed, with_table

UPSTREAM = "diffusers.models.transformers.transformer_ltx"


def block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    image_rotary_emb: Any = None, encoder_attention_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    h, first = hidden_states, normed(hidden_states, self.norm1)
    shift, scale, gate, ff_shift, ff_scale, ff_gate = with_table(self.scale_shift_table, temb)
    y = self.attn1(
        hidden_states=first.modulated(scale, shift), encoder_hidden_states=None, image_rotary_emb=image_rotary_emb
    )
    h = add(h, y, gate)
    y = self.attn2(
        h, encoder_hidden_states=encoder_hidden_states, image_rotary_emb=None, attention_mask=encoder_attention_mask
    )
    y, h = add_and_normalise(h, y, None, self.norm2, ff_scale, ff_shift)
    for step in steps_of(self.ff):
        y = step(y)
    return add(h, y, ff_gate)


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None, image_rotary_emb: Any = None,
) -> Tensor:  # fmt: skip
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    mask, rope = per_head(self, attention_mask, context), interleaved(image_rotary_emb, self.heads)
    q, k, v = self.to_q(hidden_states), self.to_k(context), self.to_v(context).unflatten(2, (self.heads, -1))
    q = rotated(normed(q, self.norm_q), rope, self.heads)
    k = rotated(normed(k, self.norm_k), rope, self.heads)
    y = attend(self, q, k, v, mask, **DEFAULTS)
    del q, k, v
    return projected(self, y)


def per_head(self: Any, mask: Tensor | None, context: Tensor) -> Tensor | None:
    if mask is None:
        return None
    prepared: Tensor = self.prepare_attention_mask(mask, context.shape[1], context.shape[0])
    return prepared.view(context.shape[0], self.heads, -1, prepared.shape[-1])


def interleaved(tables: Sequence[Tensor] | None, heads: int) -> Rope | None:
    """From cos and sin of [B, L, H * Dh]."""
    if tables is None:
        return None
    cos, sin = (t.unflatten(-1, (heads, -1)) for t in tables)
    return Rope(cos, sin, widened=True, per_channel=True)


def tables(
    self: Any, hidden_states: Tensor, num_frames: int | None = None, height: int | None = None,
    width: int | None = None, rope_interpolation_scale: Any = None, video_coords: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Repeat and pad the small positions and rates. Upstream does so to the tables, which are the stream's size."""
    device, pad = hidden_states.device, self.dim % 6
    if video_coords is None:
        sizes = hidden_states.shape[0], num_frames, height, width
        grid = self._prepare_video_coords(*sizes, rope_interpolation_scale=rope_interpolation_scale, device=device)
    else:
        bases = self.base_num_frames, self.base_height, self.base_width
        grid = torch.stack([video_coords[:, axis] / base for axis, base in enumerate(bases)], -1)
    exponents = torch.linspace(0.0, 1.0, self.dim // 6, dtype=torch.float32, device=device)
    rates = F.pad(self.theta**exponents * math.pi / 2.0, (int(pad > 0), 0))
    positions = (grid * 2 - 1).repeat_interleave(2, -1)
    angles = (positions[:, :, None] * rates[:, None]).flatten(2)[..., -self.dim :]
    cos, sin = angles.cos(), angles.sin()
    cos[..., :pad], sin[..., :pad] = 1.0, 0.0
    return cos, sin


REWRITES = (
    Rewrite(f"{UPSTREAM}.LTXVideoRotaryPosEmbed", tables),
    Rewrite(f"{UPSTREAM}.LTXVideoTransformerBlock", block),
    Rewrite(
        f"{UPSTREAM}.LTXAttention", attention, (f"{UPSTREAM}.apply_rotary_emb",), f"{UPSTREAM}.LTXVideoAttnProcessor"
    ),
)
