"""Krea 2. Its attention has fewer keys than queries, and a gate of its own. Its text passes through plainer blocks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import activated
from ..feed_forwards import gated
from ..heads import diffusers_rope, dispatched, repeated, rotated
from ..rewrite import Rewrite
from ..streams import add, add_and_normalise, normed

UPSTREAM = "diffusers.models.transformers.transformer_krea2"


def block(self: Any, hidden_states: Tensor, temb: Tensor, image_rotary_emb: Any, attention_mask: Any = None) -> Tensor:
    scale, shift, gate, ff_scale, ff_shift, ff_gate = (temb.unflatten(-1, (6, -1)) + self.scale_shift_table).unbind(-2)
    y = normed(hidden_states, self.norm1).modulated(scale, shift)
    y = self.attn(y, attention_mask=attention_mask, image_rotary_emb=image_rotary_emb)
    y, h = add_and_normalise(hidden_states, y, gate, self.norm2, ff_scale, ff_shift)
    y = self.ff(y)
    return add(h, y, ff_gate)


def text_block(self: Any, hidden_states: Tensor, attention_mask: Any = None) -> Tensor:
    y = self.attn(normed(hidden_states, self.norm1).modulated(), attention_mask=attention_mask)
    y, h = add_and_normalise(hidden_states, y, None, self.norm2)
    y = self.ff(y)
    return add(h, y)


def final_layer(self: Any, hidden_states: Tensor, temb: Tensor) -> Any:
    scale, shift = (temb + self.scale_shift_table).chunk(2, 1)
    return self.linear(normed(hidden_states, self.norm).modulated(scale, shift))


def attention(self: Any, hidden_states: Tensor, attention_mask: Any = None, image_rotary_emb: Any = None) -> Any:
    q = self.to_q(hidden_states).unflatten(-1, (self.num_heads, self.head_dim))
    k, v = (layer(hidden_states).unflatten(-1, (self.num_kv_heads, self.head_dim)) for layer in (self.to_k, self.to_v))
    gate, rope = self.to_gate(hidden_states), diffusers_rope(image_rotary_emb, v)
    q = rotated(normed(q, self.norm_q), rope)
    k = rotated(normed(k, self.norm_k), rope)
    k, v = (repeated(t, self.num_heads // self.num_kv_heads) for t in (k, v))
    y = dispatched(self, q, k, v, attention_mask)
    del q, k, v
    return self.to_out[0](activated(gate, torch.sigmoid, y, "sigmoid").computed())


def feed_forward(self: Any, hidden_states: Tensor) -> Any:
    return self.down(gated(hidden_states, self.gate, F.silu, self.up, "silu"))


REWRITES = (
    Rewrite(f"{UPSTREAM}.Krea2TransformerBlock", block),
    Rewrite(f"{UPSTREAM}.Krea2TextFusionBlock", text_block),
    Rewrite(f"{UPSTREAM}.Krea2FinalLayer", final_layer),
    Rewrite(f"{UPSTREAM}.Krea2SwiGLU", feed_forward),
    Rewrite(
        f"{UPSTREAM}.Krea2Attention", attention, (f"{UPSTREAM}.apply_rotary_emb",), f"{UPSTREAM}.Krea2AttnProcessor"
    ),
)
