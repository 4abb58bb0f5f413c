"""The transformer blocks of the UNets of SD and SDXL, and diffusers' default attention.

These UNets wait for the host and not for the GPU, so each function here has to cost less Python than upstream's.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...recognition.modules import is_pytorchs
from ...sites.slots import is_plain, members
from ...sites.stock import run_stock
from ..heads import ADAPTER_KEYWORDS, SHARED_ATTENTION
from ..rewrite import OptionalRewrite
from ..streams import add_and_normalise, normed


def block(
    self: Any, hidden_states: Tensor, attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None, encoder_attention_mask: Tensor | None = None, timestep: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None, class_labels: Any = None, added_cond_kwargs: Any = None,
) -> Any:  # fmt: skip
    h, text, options = hidden_states, encoder_hidden_states, cross_attention_kwargs or {}
    if reason := _other_block(self) or _other_call(self, h, options):
        others = encoder_attention_mask, timestep, cross_attention_kwargs, class_labels, added_cond_kwargs
        return run_stock(self, reason, h, attention_mask, text, *others)

    # Each branch is the first operand of its add, as upstream. So the sum has its strides, even where h is transposed.
    y = normed(h, self.norm1).modulated()
    context = text if self.only_cross_attention else None
    y = self.attn1(y, encoder_hidden_states=context, attention_mask=attention_mask, **options)
    if (cross_attention := self.attn2) is not None:
        y, h = add_and_normalise(y, h, None, self.norm2)
        y = cross_attention(y, encoder_hidden_states=text, attention_mask=encoder_attention_mask, **options)
    y, h = add_and_normalise(y, h, None, self.norm3)
    return self.ff(y) + h  # PyTorch's add is as fast as a kernel of ours, and cheaper to launch


def _other_block(self: Any) -> str | None:
    if self.norm_type != "layer_norm":
        return f"its norm_type is {self.norm_type}"
    return None if self.pos_embed is None else "it has positional embeddings"


def _other_call(self: Any, h: Tensor, options: dict[str, Any]) -> str | None:
    if "gligen" in options or "scale" in options:
        return "its cross_attention_kwargs have gligen or scale"
    if self._chunk_size is not None:
        return "its feed-forward runs in chunks"
    return None if h.ndim == 3 else _NOT_TOKENS


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, temb: Tensor | None = None,
) -> Any:  # fmt: skip
    x, mask, heads = hidden_states, attention_mask, self.heads
    context = x if encoder_hidden_states is None else encoder_hidden_states
    if reason := _other_attention(self) or (x.ndim != 3 and _NOT_TOKENS):
        return run_stock(self, reason, x, encoder_hidden_states, mask, temb=temb)
    batch, length, _ = context.shape
    if mask is not None:
        mask = self.prepare_attention_mask(mask, length, batch)
        mask = mask.view(batch, heads, -1, mask.shape[-1])

    to_q, to_k, to_v, to_out = members(self, _PROJECTIONS)
    q, k, v = to_q(x), to_k(context), to_v(context)
    size = k.shape[-1] // heads
    q, k, v = [t.view(batch, -1, heads, size).transpose(1, 2) for t in (q, k, v)]
    y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=False)
    y = y.transpose(1, 2).reshape(batch, -1, heads * size)
    linear, dropout, *_ = to_out
    y = linear(y if y.dtype == q.dtype else y.to(q.dtype))
    if self.rescale_output_factor == 1 and _is_idle(dropout) and is_plain(linear) and y.is_contiguous():
        return y  # dividing by 1 would only copy it, and no hook has kept it
    return dropout(y) / self.rescale_output_factor


def _other_attention(self: Any) -> str | None:
    if self.group_norm is not None or self.spatial_norm is not None or self.residual_connection:
        return "it has a group norm, a spatial norm or a residual connection"
    if self.norm_q is not None or self.norm_k is not None or self.norm_cross is not None:
        return "it normalises q, k or the context"
    return None


def _is_idle(dropout: Any) -> bool:
    return is_pytorchs(dropout, nn.Dropout) and (not dropout.training or dropout.p == 0) and is_plain(dropout)


_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out")
_NOT_TOKENS = "its input is not [B, L, D]"

REWRITES = (
    OptionalRewrite("diffusers.models.attention.BasicTransformerBlock", block, unfit=_other_block),
    OptionalRewrite(
        SHARED_ATTENTION, attention, processor="diffusers.models.attention_processor.AttnProcessor2_0",
        ignored=ADAPTER_KEYWORDS, unfit=_other_attention, leaf=True, when="it saves the host work, and runs no kernel",
    ),
)  # fmt: skip
