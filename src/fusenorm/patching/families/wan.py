"""Wan 2.1 and 2.2 in diffusers: text to video, image to video, TI2V and VACE."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...norm import Norm
from ...ops import add_norm_modulate, gated_add, norm_modulate
from ...reference import Modulation
from ...sites.stock import run_stock
from ..feed_forwards import steps_of
from ..heads import DEFAULTS, Rope, attend, helpers, projected, rotated
from ..norms import bypass
from ..rewrite import Rewrite
from ..streams import normed
from ..warmup import FEW, Rehearsal, warm_up

UPSTREAM = "diffusers.models.transformers.transformer_wan"
TEXT_TOKENS = 512  # in I2V's context, the image's tokens come before these


def block(self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Any:
    h, table = hidden_states, self.scale_shift_table
    if table.dtype == torch.float64:
        return run_stock(self, "it runs in float64", h, encoder_hidden_states, temb, rotary_emb)
    warm_up((UPSTREAM, h.shape[-1], temb.ndim), h, lambda: _rehearsal(self, h, temb, rotary_emb))
    return _branches(self, h, None, encoder_hidden_states, _modulations(table, temb), rotary_emb)


def vace_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, control_hidden_states: Tensor,
    temb: Tensor, rotary_emb: Any,
) -> Any:  # fmt: skip
    """It works on the control stream, to which the first block adds the main one. Returns a hint, and that stream."""
    h, main, table = control_hidden_states, None, self.scale_shift_table
    if table.dtype == torch.float64:
        return run_stock(self, "it runs in float64", hidden_states, encoder_hidden_states, h, temb, rotary_emb)
    if self.proj_in is not None:
        h, main = self.proj_in(h), hidden_states
    tables = (table.to(temb.device) + temb.float()).chunk(6, 1)
    h = _branches(self, h, main, encoder_hidden_states, tables, rotary_emb)
    return None if self.proj_out is None else self.proj_out(h), h


def _branches(
    self: Any, h: Tensor, y: Tensor | None, context: Tensor, tables: Sequence[Modulation], rotary_emb: Any
) -> Tensor:
    """The stream after the block's three branches. If there is a y, it is added first."""
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = tables
    y, h = _join(h if y is None else _promoted(h, y), y, None, self.norm1, scale, shift)
    y = self.attn1(y, None, None, rotary_emb)
    y, h = _join(h, y, gate, self.norm2)
    y = self.attn2(y, context, None, None)
    y, h = _join(_promoted(h, y), y, None, self.norm3, ffn_scale, ffn_shift)
    for step in steps_of(self.ffn):
        y = step(y)
    return gated_add(h, y, ffn_gate)


def _promoted(h: Tensor, y: Tensor) -> Tensor:
    """An add with no gate is not cast back to the stream's dtype."""
    return h if h.dtype == y.dtype else h.to(torch.promote_types(h.dtype, y.dtype))


def _modulations(table: Tensor, temb: Tensor) -> Sequence[Modulation]:
    if temb.ndim == 4:  # TI2V has a row per token, so the kernels add the table as they read
        return list(zip(table.float().unbind(1), temb.unbind(2), strict=True))
    return (table.float() + temb).chunk(6, 1)


def _rehearsal(self: Any, h: Tensor, temb: Tensor, rotary_emb: Any) -> Rehearsal:
    """The block's fused calls on a few tokens, for `warm_up` to compile their kernels."""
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
    if (found := bypass(module, h, torch.float32)) is not None and found.kind == "layer" and not found.unit_offset:
        norm = Norm("layer", found.weight, found.bias, found.eps, upcast=True)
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
    upstream = helpers(self)

    def attend_to(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, parallel: bool) -> Tensor:
        options = DEFAULTS if parallel else DEFAULTS | {"parallel_config": None}
        return attend(self, q, k, v.unflatten(2, (self.heads, -1)), mask, **options)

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
        from_image = attend_to(q, _heads(image_k, self.norm_added_k, self.heads, None), image_v, None, False)
    y = attend_to(q, k, v, attention_mask, context is None)
    del q, k, v
    y = y if from_image is None else y + from_image
    return projected(self, y)


def _heads(x: Tensor, module: Any, heads: int, rotary_emb: Any) -> Tensor:
    """Upstream's tables hold each entry twice, so every other one is read."""
    rope = None if rotary_emb is None else Rope(rotary_emb[0][..., 0::2], rotary_emb[1][..., 1::2])
    return rotated(normed(x, module), rope, heads)


REWRITES = (
    Rewrite(f"{UPSTREAM}.WanTransformerBlock", block),
    Rewrite(f"{UPSTREAM}_vace.WanVACETransformerBlock", vace_block),
    Rewrite(f"{UPSTREAM}.WanAttention", attention, processor=f"{UPSTREAM}.WanAttnProcessor"),
)
