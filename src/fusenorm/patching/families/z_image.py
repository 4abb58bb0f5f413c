"""Z-Image. Each branch has a norm on either side. Where there are reference images, an index picks the modulation."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...sites.stock import run_stock
from ..feed_forwards import gated
from ..heads import ADAPTER_KEYWORDS, DEFAULTS, SHARED_ATTENTION, attend, complex_rope, rotated
from ..rewrite import Rewrite
from ..streams import add_normed, normed

UPSTREAM = "diffusers.models.transformers.transformer_z_image"


def block(
    self: Any, x: Tensor, attn_mask: Tensor | None, freqs_cis: Tensor | None, adaln_input: Any = None,
    noise_mask: Tensor | None = None, adaln_noisy: Any = None, adaln_clean: Any = None,
) -> Tensor:  # fmt: skip
    scale = gate = ff_scale = ff_gate = index = None
    if self.modulation:
        rows, index = _rows(self, adaln_input, noise_mask, adaln_noisy, adaln_clean)
        scale, gate, ff_scale, ff_gate = rows.chunk(4, 2)
        gate, ff_gate = gate.tanh(), ff_gate.tanh()
    y = normed(x, self.attention_norm1).modulated(scale, None, index)
    y = self.attention(y, attention_mask=attn_mask, freqs_cis=freqs_cis)
    x = add_normed(x, normed(y, self.attention_norm2), gate, index)
    y = normed(x, self.ffn_norm1).modulated(ff_scale, None, index)
    y = self.feed_forward(y)
    return add_normed(x, normed(y, self.ffn_norm2), ff_gate, index)


def final_layer(
    self: Any, x: Tensor, c: Any = None, noise_mask: Tensor | None = None, c_noisy: Any = None, c_clean: Any = None
) -> Any:
    if c is None and noise_mask is None:
        return run_stock(self, "it has no condition", x)
    scale, index = _rows(self, c, noise_mask, c_noisy, c_clean)
    return self.linear(normed(x, self.norm_final).modulated(scale, None, index))


def _rows(self: Any, usual: Any, noise_mask: Tensor | None, noisy: Any, clean: Any) -> tuple[Tensor, Tensor | None]:
    """The modulation as [B, 1, N], or as [B, 2, N] with the index that picks each token's row."""
    if noise_mask is None:
        return self.adaLN_modulation(usual).unsqueeze(1), None
    return torch.stack([self.adaLN_modulation(noisy), self.adaLN_modulation(clean)], 1), noise_mask != 1


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Any = None, attention_mask: Tensor | None = None,
    *, freqs_cis: Tensor | None = None,
) -> Any:  # fmt: skip
    mask, rope = attention_mask, complex_rope(freqs_cis)
    q, k, v = (layer(hidden_states).unflatten(-1, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v))
    q = rotated(normed(q, self.norm_q), rope)
    k = rotated(normed(k, self.norm_k), rope)
    y = attend(self, q, k, v, mask[:, None, None] if mask is not None and mask.ndim == 2 else mask, **DEFAULTS)
    del q, k, v
    y = self.to_out[0](y)
    return self.to_out[1](y) if len(self.to_out) > 1 else y


def feed_forward(self: Any, x: Tensor) -> Any:
    return self.w2(gated(x, self.w1, F.silu, self.w3, "silu"))


_SELECT = (f"{UPSTREAM}.select_per_token",)
REWRITES = (
    Rewrite(f"{UPSTREAM}.ZImageTransformerBlock", block, _SELECT),
    Rewrite(f"{UPSTREAM}.FinalLayer", final_layer, _SELECT),
    Rewrite(f"{UPSTREAM}.FeedForward", feed_forward, (f"{UPSTREAM}.FeedForward._forward_silu_gating",)),
    Rewrite(SHARED_ATTENTION, attention, (), f"{UPSTREAM}.ZSingleStreamAttnProcessor", ADAPTER_KEYWORDS),
)
