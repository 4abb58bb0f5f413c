"""HunyuanVideo, its version 1.5 and HunyuanImage.

With token replacement, the first frame's tokens have a modulation of their own, chosen by an index.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sites.slots import is_plain
from ...sites.stock import run_stock
from ..activations import activated
from ..feed_forwards import steps_of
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
from ..masks import among
from ..rewrite import Rewrite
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
    for step in steps_of(self.ff):
        y = step(y)
    return add(h, y, ff_gate, index), add(text, self.ff_context(text_y), text_ff_gate)


def image_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    attention_mask: Tensor | None = None, image_rotary_emb: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """HunyuanImage has another name for one parameter."""
    return double_block(False, self, hidden_states, encoder_hidden_states, temb, attention_mask, image_rotary_emb)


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
    del mlp
    y = self.proj_out(y)
    h = add(h, y, gate, index)
    return h[:, :boundary], h[:, boundary:]


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, image_rotary_emb: Any = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, v = _heads(self, hidden_states, encoder_hidden_states, image_rotary_emb)
    y = attend(self, q, k, v, attention_mask, **DEFAULTS)
    del q, k, v
    return (y, None) if encoder_hidden_states is None else _outputs(self, y, hidden_states.shape[1])


def attention_15(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, image_rotary_emb: Any = None,
) -> Any:  # fmt: skip
    """Its mask is that of the last tokens, as [B, L]. Those that are masked attend to nothing."""
    x, text, mask = hidden_states, encoder_hidden_states, attention_mask
    if text is None or mask is None or mask.ndim != 2 or len(mask) != len(x) or self.add_q_proj is None:
        return run_stock(self, "it has no text with a mask", x, text, mask, image_rotary_emb=image_rotary_emb)
    q, k, v = _heads(self, x, text, image_rotary_emb)
    y = attend(self, q, k, v, among(self, mask, q, k, v), **DEFAULTS)
    del q, k, v
    return _outputs(self, y, x.shape[1])


def _heads(self: Any, x: Tensor, text: Tensor | None, angles: Any) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v. Only the video's tokens are rotated. A single block has no layers of its own for the text."""
    boundary = x.shape[1]
    if text is not None and self.add_q_proj is None:
        x = concatenated_unless_adjacent(x, text)
    q, k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v))
    q, k, rope = normed(q, self.norm_q), normed(k, self.norm_k), diffusers_rope(angles, v)
    if text is None:
        return rotated(q, rope), rotated(k, rope), v
    if self.add_q_proj is None:
        q = concatenated(cut(q, boundary), [rope, None])
        return q, concatenated(cut(k, boundary), [rope, None]), v
    of_text = (self.add_q_proj, self.add_k_proj, self.add_v_proj)
    text_q, text_k, text_v = (layer(text).unflatten(2, (self.heads, -1)) for layer in of_text)
    q = concatenated([q, normed(text_q, self.norm_added_q)], [rope, None])
    k = concatenated([k, normed(text_k, self.norm_added_k)], [rope, None])
    return q, k, torch.cat([v, text_v], 1)


def _outputs(self: Any, y: Tensor, boundary: int) -> tuple[Tensor, Tensor]:
    y, text_y = y.tensor_split([boundary], 1)
    y = y if getattr(self, "to_out", None) is None else projected(self, y)
    return y, text_y if getattr(self, "to_add_out", None) is None else self.to_add_out(text_y)


_ROPE = ("diffusers.models.embeddings.apply_rotary_emb",)
REWRITES = (
    Rewrite(f"{UPSTREAM}.HunyuanVideoTransformerBlock", partial(double_block, False)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoSingleTransformerBlock", partial(single_block, False)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceTransformerBlock", partial(double_block, True)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceSingleTransformerBlock", partial(single_block, True)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceAdaLayerNormZero", partial(replacing_norm, 6)),
    Rewrite(f"{UPSTREAM}.HunyuanVideoTokenReplaceAdaLayerNormZeroSingle", partial(replacing_norm, 3)),
    Rewrite("diffusers.models.transformers.transformer_hunyuanimage.HunyuanImageTransformerBlock", image_block),
    Rewrite(SHARED_ATTENTION, attention, _ROPE, f"{UPSTREAM}.HunyuanVideoAttnProcessor2_0", ADAPTER_KEYWORDS),
    Rewrite(SHARED_ATTENTION, attention_15, _ROPE, f"{UPSTREAM}15.HunyuanVideo15AttnProcessor2_0", ADAPTER_KEYWORDS),
)
