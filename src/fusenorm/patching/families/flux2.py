"""Flux.2. The model makes the modulation once, and a single block has one wide product for q, k, v and its MLP."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...sites.slots import is_plain
from ..activations import Activated, activated
from ..feed_forwards import feed_forward
from ..fingerprints import home_of
from ..heads import attend, diffusers_rope, projected, rotated
from ..rewrite import Rewrite
from ..streams import add, clipped, normed
from .flux import attend_jointly

UPSTREAM = "diffusers.models.transformers.transformer_flux2"


def _tables(block: Any, modulation: Tensor, sets: int) -> list[Tensor]:
    return [t for one in home_of(type(block), "forward").Flux2Modulation.split(modulation, sets) for t in one]


def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb_mod_img: Tensor, temb_mod_txt: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shift, scale, *tables = _tables(self, temb_mod_img, 2)
    text_shift, text_scale, *text_tables = _tables(self, temb_mod_txt, 2)
    y = normed(hidden_states, self.norm1).modulated(scale, shift)
    text_y = normed(encoder_hidden_states, self.norm1_context).modulated(text_scale, text_shift)
    y, text_y = self.attn(
        hidden_states=y, encoder_hidden_states=text_y, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}
    )
    image = feed_forward(hidden_states, y, tables, self.norm2, self.ff)
    return clipped(feed_forward(encoder_hidden_states, text_y, text_tables, self.norm2_context, self.ff_context)), image


def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None, temb_mod: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False, text_seq_len: int | None = None,
) -> Any:  # fmt: skip
    h, boundary, (shift, scale, gate) = hidden_states, text_seq_len, _tables(self, temb_mod, 1)
    if encoder_hidden_states is not None:
        h, boundary = torch.cat([encoder_hidden_states, h], 1), encoder_hidden_states.shape[1]
    y = normed(h, self.norm).modulated(scale, shift)
    y = self.attn(hidden_states=y, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    h = clipped(add(h, y, gate))
    return (h[:, :boundary], h[:, boundary:]) if split_hidden_states else h


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None, image_rotary_emb: Any = None,
) -> Any:  # fmt: skip
    shape = (-1, self.head_dim)
    y = attend_jointly(self, shape, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
    if encoder_hidden_states is None:
        return projected(self, y)
    text, image = y.tensor_split([encoder_hidden_states.shape[1]], 1)
    text = self.to_add_out(text)
    return projected(self, image), text


def parallel_attention(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, image_rotary_emb: Any = None
) -> Any:
    wide, qkv = self.to_qkv_mlp_proj(hidden_states), 3 * self.inner_dim
    boundary = wide.shape[-1] * qkv // (qkv + self.mlp_hidden_dim * self.mlp_mult_factor)  # it may be a shard
    q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in wide[..., :boundary].chunk(3, -1))
    rope = diffusers_rope(image_rotary_emb, v)
    q, k = rotated(normed(q, self.norm_q), rope), rotated(normed(k, self.norm_k), rope)
    y = attend(self, q, k, v, attention_mask)
    act, mlp = self.mlp_act_fn, wide[..., boundary:]
    del q, k, v, wide
    fused = not torch.compiler.is_compiling() and is_plain(act) and not _SWIGLU.obstacle(act)
    y = (_gated(act, mlp) if fused else Activated(act(mlp))).after(y)
    del mlp
    return self.to_out(y)


def swiglu(self: Any, x: Tensor) -> Tensor:
    return _gated(self, x).computed()


def _gated(self: Any, x: Tensor) -> Activated:
    gate, value = x.tensor_split([x.shape[-1] // 2], -1)
    return activated(gate, self.gate_fn, value)


_ROPE = (f"{UPSTREAM}.apply_rotary_emb",)
_SWIGLU = Rewrite(f"{UPSTREAM}.Flux2SwiGLU", swiglu)
REWRITES = (
    _SWIGLU,
    Rewrite(f"{UPSTREAM}.Flux2TransformerBlock", double_block),
    Rewrite(f"{UPSTREAM}.Flux2SingleTransformerBlock", single_block),
    Rewrite(f"{UPSTREAM}.Flux2Attention", attention, _ROPE, f"{UPSTREAM}.Flux2AttnProcessor"),
    Rewrite(
        f"{UPSTREAM}.Flux2ParallelSelfAttention",
        parallel_attention,
        _ROPE,
        f"{UPSTREAM}.Flux2ParallelSelfAttnProcessor",
    ),
)
