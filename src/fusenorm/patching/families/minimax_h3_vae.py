"""The decoder of MiniMax-H3's VAE, a transformer. Its norms compute in fp32, and their results go on in 16 bits.

As diffusers loads it, the gates and the norms' weights are fp32 too, and so is the stream from the first add on.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...norm import Kind, ModuleRMSNorm, Norm, RoundedNorm
from ...ops.row.functions import norm_modulate_as
from ..fingerprints import home_of
from ..heads import Rope, attend, rotated
from ..norms import bypass
from ..rewrite import OptionalRewrite
from ..streams import Normed, add

UPSTREAM = "diffusers.models.autoencoders.autoencoder_kl_minimax_h3"


def block(self: Any, hidden_states: Tensor, rotary_emb: Any = None) -> Tensor:
    h, dtype = hidden_states, home_of(type(self), "forward").get_parameter_dtype(self.attn.to_q)
    h = add(h, self.attn(_branch_input(h, self.norm1, dtype), rotary_emb), self.scale1)
    return add(h, self.ff(_branch_input(h, self.norm2, dtype)), self.scale2)


def attention(self: Any, hidden_states: Tensor, rotary_emb: Any = None) -> Any:
    q, k, v = [layer(hidden_states).unflatten(2, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v)]
    q, k = _normed_heads(q, self.norm_q), _normed_heads(k, self.norm_k)
    rope = None
    if rotary_emb is not None:  # the host limits this decoder, so the kernel casts the tables where it can
        cos, sin = rotary_emb if (alike := q.x.dtype == k.x.dtype) else (t.to(q.x.dtype) for t in rotary_emb)
        rope = Rope(cos, sin, interleaved=False, per_channel=True, narrowed=alike)
    return self.to_out[0](attend(self, rotated(q, rope), rotated(k, rope), v, None))


def _branch_input(h: Tensor, module: Any, dtype: torch.dtype) -> Any:
    """`module(h.float()).to(dtype)`"""
    norm = _in_fp32(module, h, Norm)
    return module(h.float()).to(dtype) if norm is None else norm_modulate_as(dtype, h, norm)


def _normed_heads(x: Tensor, module: Any) -> Normed:
    """`module(x.float()).to(x.dtype)`"""
    norm = _in_fp32(module, x, RoundedNorm)
    return Normed(module(x.float()).to(x.dtype) if norm is None else x, norm)


def _in_fp32(module: Any, x: Tensor, cls: type[Norm]) -> Norm | None:
    """The norm that stands for `module(x.float())`, and widens x itself. None if the module has to be called."""
    if type(found := bypass(module, x, torch.float32)) is not ModuleRMSNorm:
        return None
    # Given a weight of another dtype than its input, nn.RMSNorm runs the written-out formula.
    kind: Kind = "rms" if found.weight is None or found.weight.dtype == torch.float32 else "rms_unfused"
    return cls(kind, found.weight, None, found.eps, upcast=True)


REWRITES = (
    OptionalRewrite(f"{UPSTREAM}.MiniMaxH3VideoTransformerBlock", block),
    OptionalRewrite(
        f"{UPSTREAM}.MiniMaxH3VideoAttention", attention, processor=f"{UPSTREAM}.MiniMaxH3VideoAttnProcessor"
    ),
)
