"""Qwen-Image 2.1. One stream holds a prefix of text and reference images, and then the image to make.

An index gives the prefix the modulation of timestep zero. So its keys and values never change, and can be cached.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..feed_forwards import gated
from ..heads import attend, complex_rope, concatenated, projected, rotated
from ..rewrite import OptionalRewrite, Rewrite
from ..streams import Normed, add, add_and_normalise, clipped, normed

UPSTREAM = "diffusers.models.transformers.transformer_qwenimage21"
BLOCK = f"{UPSTREAM}.QwenImage21TransformerBlock"


def block(
    self: Any, hidden_states: Tensor, modulation: Tensor, rotary_emb: Any = None, attention_mask: Any = None,
    target_token_mask: Tensor | None = None, layer_cache: Any = None, kv_cache_mode: str | None = None,
    cache_write_slice: slice | None = None, segments: Any = None, key_valid: Tensor | None = None,
) -> Tensor:  # fmt: skip
    rows, index = _rows(modulation, target_token_mask)
    scale, gate, ff_scale, ff_gate = rows.chunk(4, -1)
    y = normed(hidden_states, self.img_norm1).modulated(scale, None, index)
    y = self.attn(
        hidden_states=y, attention_mask=attention_mask, rotary_emb=rotary_emb, layer_cache=layer_cache,
        kv_cache_mode=kv_cache_mode, cache_write_slice=cache_write_slice, segments=segments, key_valid=key_valid,
    )  # fmt: skip
    y, h = add_and_normalise(hidden_states, y, gate.tanh(), self.img_norm2, ff_scale, None, index)
    y = self.img_mlp(y)
    return clipped(add(h, y, ff_gate.tanh(), index))


def last_norm(
    self: Any, hidden_states: Tensor, conditioning_embedding: Tensor, target_token_mask: Tensor | None = None
) -> Tensor:
    scale, index = _rows(self.linear(self.silu(conditioning_embedding).to(hidden_states.dtype)), target_token_mask)
    return normed(hidden_states, self.norm).modulated(scale, None, index)


def _rows(modulation: Tensor, is_target: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """[B, 1, N], or [B, 2, N] with the index that picks each token's row. The prefix's row is the last one given."""
    if is_target is None:
        return modulation.unsqueeze(1), None
    own = modulation[:-1]
    return torch.stack([modulation[-1:].expand_as(own), own], 1), is_target.view(1, -1)


def attention(
    self: Any, hidden_states: Tensor, *, attention_mask: Any = None, rotary_emb: Tensor | None = None,
    layer_cache: Any = None, kv_cache_mode: str | None = None, cache_write_slice: slice | None = None,
    segments: Any = None, key_valid: Tensor | None = None,
) -> Tensor:  # fmt: skip
    shape, rope = (-1, self.inner_dim // self.heads), complex_rope(rotary_emb)
    q, k, v = (layer(hidden_states).unflatten(-1, shape) for layer in (self.to_q, self.to_k, self.to_v))
    q = rotated(_normed_as(v.dtype, q, self.norm_q), rope)
    k = _normed_as(v.dtype, k, self.norm_k)
    if layer_cache is not None and kv_cache_mode == "cached":
        prefix_k, prefix_v = layer_cache.get()
        k = concatenated([Normed(prefix_k), k], [None, rope])
        v = torch.cat([prefix_v, v], 1)
    else:
        k = rotated(k, rope)
    if layer_cache is not None and kv_cache_mode == "extract" and cache_write_slice is not None:
        layer_cache.store(k[:, cache_write_slice].clone(), v[:, cache_write_slice].clone())
    if segments is None:
        parts = [attend(self, q, k, v, attention_mask, dropout_p=0.0)]
    else:
        parts = _by_segments(self, q, k, v, segments, None if key_valid is None else key_valid[:, None, None])
    del q, k, v
    return projected(self, parts[0] if segments is None else torch.cat(parts, 1))


def _normed_as(dtype: torch.dtype, x: Tensor, module: Any) -> Normed:
    y = normed(x, module)
    return y if y.dtype == dtype else Normed(y.modulated().to(dtype))


def _by_segments(self: Any, q: Tensor, k: Tensor, v: Tensor, segments: Any, valid: Tensor | None) -> list[Tensor]:
    """Each segment of the prefix, and then the rest, attends to the keys up to its own end. Text does so causally."""
    parts = []
    rest: Any = segments[-1][1] if segments else 0, None, False
    for start, end, is_text in (*segments, rest):
        mask = None if valid is None else valid[..., :end]
        if is_text:
            causal = q.new_ones((end - start, end), dtype=torch.bool).tril(start)[None, None]
            mask = causal if mask is None else causal & mask
        parts.append(attend(self, q[:, start:end], k[:, :end], v[:, :end], mask, dropout_p=0.0, backend=None))
    return parts


def feed_forward(self: Any, hidden_states: Tensor) -> Any:
    return self.out(gated(hidden_states, self.gate_layer, self.activation_fn, self.proj))


_SELECT = f"{UPSTREAM}._select_modulation_rows"
REWRITES = (
    Rewrite(BLOCK, block, (f"{BLOCK}._modulate", _SELECT)),
    Rewrite(f"{UPSTREAM}.QwenImage21AdaLayerNormContinuous", last_norm, (_SELECT,)),
    Rewrite(f"{UPSTREAM}.QwenImage21SwiGLUFeedForward", feed_forward),
    OptionalRewrite(  # its other processor, for flex attention, is made to be compiled
        f"{UPSTREAM}.QwenImage21Attention", attention,
        (f"{UPSTREAM}._qwenimage21_prepare_qkv", f"{UPSTREAM}.apply_rotary_emb_qwen"),
        f"{UPSTREAM}.QwenImage21AttnProcessor",
    ),
)  # fmt: skip
