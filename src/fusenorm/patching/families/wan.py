"""Wan 2.1 and 2.2 in diffusers: text to video, image to video, and TI2V."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops import add_norm_modulate, gated_add, norm_modulate, norm_rope
from ...reference import Modulation
from ..fingerprints import is_known
from ..rewrite import FP32_LAYER_NORM, Rewrite, bypass, run_stock
from ..warmup import FEW, Rehearsal, warm_up

UPSTREAM = "diffusers.models.transformers.transformer_wan"
PROCESSOR = f"{UPSTREAM}.WanAttnProcessor.__call__"
TEXT_TOKENS = 512  # in I2V's context, the image's tokens come before these


def block(self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Any:
    h, table = hidden_states, self.scale_shift_table
    if torch.float64 in (h.dtype, table.dtype, temb.dtype):
        return run_stock(self, "it runs in float64", h, encoder_hidden_states, temb, rotary_emb)
    warm_up((UPSTREAM, h.shape[-1], temb.ndim), h, lambda: _rehearsal(self, h, temb, rotary_emb))
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = _modulations(table, temb)

    y, h = _join(h, None, None, self.norm1, scale, shift)
    y = self.attn1(y, None, None, rotary_emb)
    y, h = _join(h, y, gate, self.norm2)
    y = self.attn2(y, encoder_hidden_states, None, None)
    h = h.to(torch.promote_types(h.dtype, y.dtype))  # this add alone is not cast back to the stream's dtype
    y, h = _join(h, y, None, self.norm3, ffn_scale, ffn_shift)
    y = self.ffn(y)
    return gated_add(h, y, ffn_gate)


def _modulations(table: Tensor, temb: Tensor) -> Sequence[Modulation]:
    if temb.ndim == 4:  # TI2V has a row per token, so the kernels add the table as they read
        return list(zip(table.float().unbind(1), temb.unbind(2), strict=True))
    return (table.float() + temb).chunk(6, 1)


def _rehearsal(self: Any, h: Tensor, temb: Tensor, rotary_emb: Any) -> Rehearsal:
    """The block's glue on a few tokens."""
    h, angles = h[:, :FEW], rotary_emb and [table[:, :FEW] for table in rotary_emb]
    shift, scale, gate, *_ = _modulations(self.scale_shift_table, temb[:, :FEW])
    return [
        (self.norm1, partial(_join, h, None, None, self.norm1, scale, shift)),
        (self.attn1.norm_q, partial(_heads, h, self.attn1.norm_q, self.attn1.heads, angles)),
        (self.norm2, partial(_join, h, h, gate, self.norm2)),
        (self.attn2.norm_q, partial(_heads, h, self.attn2.norm_q, self.attn2.heads, None)),
        (self.norm3, partial(_join, h, h, None, self.norm3, scale, shift)),
        (None, partial(gated_add, h, h, gate)),
    ]


def _join(
    h: Tensor, branch: Tensor | None, gate: Modulation | None,
    module: Any, scale: Modulation | None = None, shift: Modulation | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Add a branch's result to the stream, and make the next branch's input. Returns that and the stream."""
    if (norm := bypass(module, h)) is not None and norm.upcast:
        if branch is None:
            return norm_modulate(h, norm, scale=scale, shift=shift), h
        return add_norm_modulate(h, branch, norm, gate=gate, scale=scale, shift=shift)
    h = h if branch is None else gated_add(h, branch, gate)
    y = module(h.float())
    return (y if scale is None else norm_modulate(y.float(), None, scale=scale, shift=shift)).to(h.dtype), h


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None, rotary_emb: Any = None,
) -> Any:  # fmt: skip
    upstream, processor = sys.modules[UPSTREAM], self.processor

    def attend(k: Tensor, v: Tensor, mask: Tensor | None, parallel: Any) -> Any:
        v = v.unflatten(2, (self.heads, -1))
        options = {"backend": processor._attention_backend, "parallel_config": parallel}
        y = upstream.dispatch_attention_fn(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=False, **options)
        return y.flatten(2).to(q.dtype)

    context, image = encoder_hidden_states, None
    if self.add_k_proj is not None and context is not None:
        boundary = context.shape[1] - TEXT_TOKENS
        image, context = context[:, :boundary], context[:, boundary:]
    q, k, v = upstream._get_qkv_projections(self, hidden_states, context)
    q = _heads(q, self.norm_q, self.heads, rotary_emb)
    k = _heads(k, self.norm_k, self.heads, rotary_emb)
    from_image = None
    if image is not None:
        image_k, image_v = upstream._get_added_kv_projections(self, image)
        from_image = attend(_heads(image_k, self.norm_added_k, self.heads, None), image_v, None, None)
    y = attend(k, v, attention_mask, processor._parallel_config if context is None else None)
    y = y if from_image is None else y + from_image
    return self.to_out[1](self.to_out[0](y))


def _heads(x: Tensor, module: Any, heads: int, rotary_emb: Any) -> Tensor:
    """Normalise a projection across its heads, and rotate it if there are tables. Returns [B, L, H, Dh]."""
    norm = bypass(module, x)
    if norm is None:
        x = module(x)
    elif rotary_emb is None:
        x = norm_modulate(x, norm)
    x = x.unflatten(2, (heads, -1))
    if rotary_emb is None:
        return x
    cos, sin = rotary_emb  # each entry is there twice
    return norm_rope(x, cos[..., 0::2], sin[..., 1::2], interleaved=True, norm=norm, across_heads=True)


def _other_processor(module: Any) -> str | None:
    cls = type(module.processor)
    if is_known(cls.__call__, PROCESSOR):
        return None
    return f"the source of its processor, {cls.__name__}, is not one that this fusenorm knows"


REWRITES = (
    Rewrite(f"{UPSTREAM}.WanTransformerBlock", block, (FP32_LAYER_NORM,)),
    Rewrite(f"{UPSTREAM}.WanAttention", attention, (PROCESSOR,), _other_processor),
)
