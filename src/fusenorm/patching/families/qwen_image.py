"""Qwen-Image. In the edit model, an index gives the reference images' tokens the modulation of timestep zero."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...sites.stock import run_stock
from ..feed_forwards import feed_forward
from ..heads import ADAPTER_KEYWORDS, DEFAULTS, SHARED_ATTENTION, attend, complex_rope, concatenated
from ..rewrite import Rewrite
from ..streams import clipped, normed

UPSTREAM = "diffusers.models.transformers.transformer_qwenimage"
BLOCK = f"{UPSTREAM}.QwenImageTransformerBlock"


def block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, encoder_hidden_states_mask: Tensor | None,
    temb: Tensor, image_rotary_emb: Any = None, joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    index, rows = None if modulate_index is None else modulate_index.bool(), self.img_mod(temb)
    rows = rows[:, None] if index is None else rows.unflatten(0, (2, -1)).transpose(0, 1)
    text_rows = self.txt_mod(temb.chunk(2)[0] if self.zero_cond_t else temb)[:, None]
    (shift, scale, *tables), (text_shift, text_scale, *text_tables) = rows.chunk(6, -1), text_rows.chunk(6, -1)

    y = normed(hidden_states, self.img_norm1).modulated(scale, shift, index)
    text_y = normed(encoder_hidden_states, self.txt_norm1).modulated(text_scale, text_shift)
    y, text_y = self.attn(
        hidden_states=y, encoder_hidden_states=text_y, encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {},
    )  # fmt: skip
    image = feed_forward(hidden_states, y, tables, self.img_norm2, self.img_mlp, index)
    text = feed_forward(encoder_hidden_states, text_y, text_tables, self.txt_norm2, self.txt_mlp)
    return clipped(text), clipped(image)


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, encoder_hidden_states_mask: Tensor | None = None, image_rotary_emb: Any = None,
) -> Any:  # fmt: skip
    image, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    if text is None or attention_mask is not None:
        others = {"encoder_hidden_states_mask": mask, "image_rotary_emb": image_rotary_emb}
        return run_stock(self, "it has no text, or a mask of its own", image, text, attention_mask, **others)
    if mask is not None:
        mask = torch.cat([mask, image.new_ones(image.shape[:2], dtype=torch.bool)], 1)[:, None, None]

    shape = (-1, self.inner_dim // self.heads)
    q, k, v = (layer(image).unflatten(-1, shape) for layer in (self.to_q, self.to_k, self.to_v))
    of_text = (self.add_q_proj, self.add_k_proj, self.add_v_proj)
    text_q, text_k, text_v = (layer(text).unflatten(-1, shape) for layer in of_text)
    q, k = normed(q, self.norm_q), normed(k, self.norm_k)
    ropes = [None, None] if image_rotary_emb is None else [complex_rope(z) for z in reversed(image_rotary_emb)]
    q = concatenated([normed(text_q, self.norm_added_q), q], ropes)
    k = concatenated([normed(text_k, self.norm_added_k), k], ropes)
    v = torch.cat([text_v, v], 1)
    text_y, y = attend(self, q, k, v, mask, **DEFAULTS).tensor_split([text.shape[1]], 1)
    del q, k, v
    y = self.to_out[0](y.contiguous())
    return self.to_out[1](y) if len(self.to_out) > 1 else y, self.to_add_out(text_y.contiguous())


REWRITES = (
    Rewrite(BLOCK, block, (f"{BLOCK}._modulate",)),
    Rewrite(
        SHARED_ATTENTION, attention, (f"{UPSTREAM}.apply_rotary_emb_qwen",),
        f"{UPSTREAM}.QwenDoubleStreamAttnProcessor2_0", ADAPTER_KEYWORDS,
    ),
)  # fmt: skip
