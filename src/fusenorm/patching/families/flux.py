"""Flux.1. Its first norms are AdaLayerNorm modules, which are patched as leaves."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..activations import activated
from ..feed_forwards import feed_forward
from ..heads import ADAPTER_KEYWORDS, attend, concatenated_then_rotated, diffusers_rope, helpers, projected, rotated
from ..rewrite import Rewrite
from ..streams import add, clipped, concatenated_unless_adjacent, normed

UPSTREAM = "diffusers.models.transformers.transformer_flux"


def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    y, *tables = self.norm1(hidden_states, emb=temb)
    text_y, *text_tables = self.norm1_context(encoder_hidden_states, emb=temb)
    y, text_y, *adapter = self.attn(
        hidden_states=y, encoder_hidden_states=text_y, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}
    )
    image = feed_forward(hidden_states, y, [t[:, None] for t in tables], self.norm2, self.ff)
    if adapter:
        image = image + adapter[0]
    text_tables = [t[:, None] for t in text_tables]
    return clipped(feed_forward(encoder_hidden_states, text_y, text_tables, self.norm2_context, self.ff_context)), image


def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    h, boundary = (
        concatenated_unless_adjacent(encoder_hidden_states, hidden_states, self.norm),
        encoder_hidden_states.shape[1],
    )
    y, gate = self.norm(h, emb=temb)
    mlp = activated(self.proj_mlp(y), self.act_mlp)
    y = self.attn(hidden_states=y, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    y = mlp.after(y)
    del mlp
    y = self.proj_out(y)
    h = clipped(add(h, y, gate[:, None]))
    return h[:, :boundary], h[:, boundary:]


def attention(
    by_heads: bool, contiguous: bool, self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None, image_rotary_emb: Any = None,
) -> Any:  # fmt: skip
    """Models that derive from Flux differ in how they count heads, and in whether the output layers get views."""
    shape = (self.heads, -1) if by_heads else (-1, self.head_dim)
    y = attend_jointly(self, shape, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
    if encoder_hidden_states is None:
        return y
    text, image = y.tensor_split([encoder_hidden_states.shape[1]], 1)
    if contiguous:
        text, image = text.contiguous(), image.contiguous()
    return projected(self, image), self.to_add_out(text)


def attend_jointly(
    self: Any, shape: tuple[int, int], x: Tensor, text: Tensor | None, mask: Tensor | None, angles: Any
) -> Tensor:
    """Attention over the text's tokens, if the module has layers for them, and then x's. `shape` is a token's."""
    q, k, v, *of_text = helpers(self)._get_qkv_projections(self, x, text)
    q, k, v = (t.unflatten(-1, shape) for t in (q, k, v))
    q, k, rope = normed(q, self.norm_q), normed(k, self.norm_k), diffusers_rope(angles, v)
    if self.added_kv_proj_dim is None:
        q = rotated(q, rope)
        k = rotated(k, rope)
    else:
        text_q, text_k, text_v = (t.unflatten(-1, shape) for t in of_text)
        q = concatenated_then_rotated(normed(text_q, self.norm_added_q), q, rope)
        k = concatenated_then_rotated(normed(text_k, self.norm_added_k), k, rope)
        v = torch.cat([text_v, v], 1)
    return attend(self, q, k, v, mask)


def _attention(file: str, prefix: str, by_heads: bool, contiguous: bool) -> Rewrite:
    return Rewrite(
        f"{file}.{prefix}Attention", partial(attention, by_heads, contiguous), (f"{file}.apply_rotary_emb",),
        f"{file}.{prefix}AttnProcessor", ADAPTER_KEYWORDS,
    )  # fmt: skip


_FILE = "diffusers.models.transformers.transformer"
REWRITES = (
    Rewrite(f"{UPSTREAM}.FluxTransformerBlock", double_block),
    Rewrite(f"{UPSTREAM}.FluxSingleTransformerBlock", single_block),
    _attention(UPSTREAM, "Flux", by_heads=False, contiguous=True),
    _attention(f"{_FILE}_bria_fibo", "BriaFibo", by_heads=True, contiguous=True),
    _attention(f"{_FILE}_longcat_image", "LongCatImage", by_heads=True, contiguous=False),
)
