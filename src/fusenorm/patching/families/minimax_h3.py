"""MiniMax-H3. Each token's timestep and modality choose its row of the tables, and part of each head is rotated."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..feed_forwards import steps_of
from ..heads import DEFAULTS, Rope, attend, projected, rotated
from ..rewrite import Rewrite
from ..streams import Normed, add, add_and_normalise, normed

UPSTREAM = "diffusers.models.transformers.transformer_minimax_h3"


def block(
    self: Any, hidden_states: Tensor, temb: Tensor, adaln_indices: Tensor, rotary_emb: Any, attention_mask: Any = None
) -> Tensor:
    shift, scale, gate, ff_shift, ff_scale, ff_gate = (t[None] for t in self.adaln_proj(temb))
    index = adaln_indices[None]
    y = self.attn(normed(hidden_states, self.norm1).modulated(scale, shift, index), rotary_emb, attention_mask)
    y, h = add_and_normalise(hidden_states, y, gate, self.norm2, ff_scale, ff_shift, index)
    for step in steps_of(self.ff):
        y = step(y)
    return add(h, y, ff_gate, index)


def attention(self: Any, hidden_states: Tensor, rotary_emb: Any = None, attention_mask: Any = None) -> Tensor:
    if self.fused_projections:
        qkv = self.to_qkv(hidden_states).chunk(3, -1)
    else:
        qkv = (layer(hidden_states) for layer in (self.to_q, self.to_k, self.to_v))
    q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in qkv)
    q, k = normed(q, self.norm_q), normed(k, self.norm_k)
    rope = _rope(rotary_emb, q)
    key_rope = rope if k.dtype == q.dtype else _rope(rotary_emb, k)
    q = rotated(q, rope)
    k = rotated(k, key_rope)
    y = attend(self, q, k, v, attention_mask, **DEFAULTS)
    del q, k, v
    return projected(self, y)


def _rope(tables: Any, y: Normed) -> Rope | None:
    if tables is None:
        return None
    cos, sin = (t.to(y.dtype)[:, None] for t in tables)
    return Rope(cos, sin, interleaved=False, per_channel=True)


REWRITES = (
    Rewrite(f"{UPSTREAM}.MiniMaxH3TransformerBlock", block),
    Rewrite(
        f"{UPSTREAM}.MiniMaxH3Attention", attention, (f"{UPSTREAM}._apply_rotary_emb",),
        f"{UPSTREAM}.MiniMaxH3AttnProcessor",
    ),
)  # fmt: skip
