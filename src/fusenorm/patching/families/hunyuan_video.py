"""HunyuanVideo. With token replacement, the first frame's tokens have a modulation of their own, chosen by an index."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..activations import activated
from ..heads import (
    ADAPTER_KEYWORDS,
    DEFAULTS,
    SHARED_ATTENTION,
    attend,
    concatenated,
    cut,
    diffusers_rope,
    projected,
    rotated,
)
from ..leaves.adaln import tables as adaln_tables
from ..rewrite import Rewrite
from ..slots import is_plain
from ..streams import add, add_and_normalise, concatenated_unless_adjacent, normed

UPSTREAM = "diffusers.models.transformers.transformer_hunyuan_video"


def _choice(tables: Sequence[Tensor], x: Tensor, first: int | None) -> tuple[Sequence[Tensor], Tensor]:
    """Stack each usual table with the first frame's as [B, 2, D], and make the index that picks between them."""
    both = torch.stack(list(tables), 1).unflatten(1, (2, -1)).unbind(2)
    index = x.new_zeros((1, x.shape[1]), dtype=torch.bool)
    index[:, :first].fill_(True)
    return both, index


def replacing_norm(
    count: int, self: Any, hidden_states: Tensor, emb: Tensor, token_replace_emb: Tensor, first_frame_num_tokens: int
) -> tuple[Tensor, ...]:
    usual, first = adaln_tables(self, emb, count), adaln_tables(self, token_replace_emb, count)
    (shift, scale), index = _choice([*usual[:2], *first[:2]], hidden_states, first_frame_num_tokens)
    return normed(hidden_states, self.norm).modulated(scale, shift, index).contiguous(), *usual[2:], *first[2:]


def double_block(
    replacing: bool, self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    attention_mask: Tensor | None = None, freqs_cis: Any = None, token_replace_emb: Any = None, num_tokens: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    h, text, index = hidden_states, encoder_hidden_states, None
    if replacing:
        h = h.contiguous()  # as upstream's result is
        y, *given = self.norm1(h if is_plain(self.norm1) else hidden_states, temb, token_replace_emb, num_tokens)
        (gate, shift, scale, ff_gate), index = _choice(given, h, num_tokens)
    else:
        y, *given = self.norm1(h, emb=temb)
        gate, shift, scale, ff_gate = (t[:, None] for t in given)
    text_y, *given = self.norm1_context(text, emb=temb)
    text_gate, text_shift, text_scale, text_ff_gate = (t[:, None] for t in given)
    y, text_y = self.attn(
        hidden_states=y, encoder_hidden_states=text_y, attention_mask=attention_mask, image_rotary_emb=freqs_cis
    )
    y, h = add_and_normalise(h, y, gate, self.norm2, scale, shift, index)
    text_y, text = add_and_normalise(text, text_y, text_gate, self.norm2_context, text_scale, text_shift)
    return add(h, self.ff(y), ff_gate, index), add(text, self.ff_context(text_y), text_ff_gate)


def single_block(
    replacing: bool, self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    attention_mask: Tensor | None = None, image_rotary_emb: Any = None,
    token_replace_emb: Any = None, num_tokens: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    h = concatenated_unless_adjacent(hidden_states, encoder_hidden_states, self.norm)
    boundary, index = -encoder_hidden_states.shape[1], None
    if replacing:
        y, *gates = self.norm(h, temb, token_replace_emb, num_tokens)
        (gate,), index = _choice(gates, h, num_tokens)
    else:
        y, gate = self.norm(h, emb=temb)
        gate = gate[:, None]
    mlp = activated(self.proj_mlp(y), self.act_mlp)
    y = self.attn(
        hidden_states=y[:, :boundary], encoder_hidden_states=y[:, boundary:],
        attention_mask=attention_mask, image_rotary_emb=image_rotary_emb,
    )  # fmt: skip
    y = mlp.after(concatenated_unless_adjacent(*y))
    h = add(h, self.proj_out(y), gate, index)
    return h[:, :boundary], h[:, boundary:]


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, image_rotary_emb: Any = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Only the video's tokens are rotated. A single block has no layers of its own for the text."""
    x, text, boundary = hidden_states, encoder_hidden_states, hidden_states.shape[1]
    if text is not None and self.add_q_proj is None:
        x = concatenated_unless_adjacent(x, text)
    q, k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v))
    q, k, rope = normed(q, self.norm_q), normed(k, self.norm_k), diffusers_rope(image_rotary_emb, v)
    if text is None:
        return attend(self, rotated(q, rope), rotated(k, rope), v, attention_mask, **DEFAULTS), None
    if self.add_q_proj is None:
        q, k = (concatenated(cut(y, boundary), [rope, None]) for y in (q, k))
    else:
        of_text = (self.add_q_proj, self.add_k_proj, self.add_v_proj)
        text_q, text_k, text_v = (layer(text).unflatten(2, (self.heads, -1)) for layer in of_text)
        q = concatenated([q, normed(text_q, self.norm_added_q)], [rope, None])
        k = concatenated([k, normed(text_k, self.norm_added_k)], [rope, None])
        v = torch.cat([v, text_v], 1)
    y, text_y = attend(self, q, k, v, attention_mask, **DEFAULTS).tensor_split([boundary], 1)
    y = y if getattr(self, "to_out", None) is None else projected(self, y)
    return y, text_y if getattr(self, "to_add_out", None) is None else self.to_add_out(text_y)


REWRITES = (
    Rewrite(f"{UPSTREAM}.HunyuanVideoTransformerBlock", partial(double_block, False)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoSingleTransformerBlock", partial(single_block, False)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceTransformerBlock", partial(double_block, True)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceSingleTransformerBlock", partial(single_block, True)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceAdaLayerNormZero", partial(replacing_norm, 6)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceAdaLayerNormZeroSingle", partial(replacing_norm, 3)),
    Rewrite(
        SHARED_ATTENTION, attention, ("diffusers.models.embeddings.apply_rotary_emb",),
        f"{UPSTREAM}.HunyuanVideoAttnProcessor2_0", ADAPTER_KEYWORDS,
    ),
)  # fmt: skip
